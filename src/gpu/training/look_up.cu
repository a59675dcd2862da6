// Decodes some rows of a packed weight, one value to a thread. A row is a few thousand values, which is
// nothing beside the multiplies that follow, so the kernel is kept small rather than quick.

#include "gpu/packed/tiles.hpp"
#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

template <class F>
struct LookUpRows {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 4;

  LookUp p;
  TileLayout layout;
  ElementTable<F> elements;
  float largest;    ///< Of the output's type.
  uint32_t across;  ///< Blocks to a row.

  NYBBLE_DEVICE void operator()() const {
    const QuantizedView& q = p.w.quantized;
    auto* table = &at<float>(shared_memory());
    elements.fill(table, q);
    sync_block();
    const uint32_t entry = block_index() / across;
    const int64_t col = int64_t{block_index() % across} * kThreads + thread_index();
    if (col >= q.cols) return;
    const int64_t row = p.index[entry];
    store_float(p.out, p.dtype, entry * q.cols + col,
                row >= 0 && row < q.rows ? value(table, row, col) : kNan);
  }

  [[nodiscard]] NYBBLE_DEVICE float value(const float* table, int64_t row, int64_t col) const {
    if constexpr (F::facts().is_tiled) {
      if (p.w.tiles != nullptr) return tiled_value(table, static_cast<int>(row), static_cast<int>(col));
    }
    const QuantizedView& q = p.w.quantized;
    return q.value<F>(table[q.code<F>(row * q.code_cols<F>() + col)], row, col, largest);
  }

  [[nodiscard]] NYBBLE_DEVICE float tiled_value(const float* table, int row, int col) const {
    const QuantizedView& q = p.w.quantized;
    const TileIndex tile{0, row / kPanelRows, col / kTileCols};
    const int in_panel = row % kPanelRows;
    const float element =
        table[load_code<F>(p.w.tiles + tile.code_offset(layout), in_panel, col % kTileCols)];
    if constexpr (F::facts().scales_sums) {
      return decoded_value(element, q.step<F>(row, col), largest);
    } else {
      const int step = col % kTileCols / 16;
      const float scale =
          load_tiled_scale<F>(p.w, layout, p.w.tiles + tile.scale_offset(layout, in_panel, step), row,
                              narrow_scale_index<F>(q, 0, row, col));
      return decoded_value(element - tile.zero<F>(p.w, layout, in_panel, step),
                           F::facts().has_global_scale ? q.global.at(row).apply(scale) : scale, largest);
    }
  }
};

}  // namespace

void look_up_rows(const LookUp& problem, const Stream& stream) {
  const QuantizedView& q = problem.w.quantized;
  visit_format_with<&FormatFacts::multiplies>(q.format, [&]<class F>(F) {
    const auto across = static_cast<uint32_t>(ceil_div(q.cols, LookUpRows<F>::kThreads));
    launch(LookUpRows<F>{problem, TileLayout(q), {}, largest_of(problem.dtype), across},
           {problem.count * across, ElementTable<F>::kBytes}, stream);
  });
}

}  // namespace nybble::gpu
