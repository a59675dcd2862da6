#include "gpu/convert/dequantize_runs.hpp"
#include "gpu/operations.hpp"
#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

/// For everything else: a block decodes a few tiles of one panel.
template <class F>
struct DequantizeTiles {
  static constexpr int kThreads = kTileRuns;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kTiles = 8;

  TileReader<F> reader;
  Output out;
  uint32_t first_block;  ///< Among those of the whole weight, as is the next.
  int64_t first_row;

  NYBBLE_DEVICE void operator()() const {
    const QuantizedView& q = reader.w.quantized;
    auto* table = &at<float>(shared_memory());
    reader.elements.fill(table, q);
    TileIndex tile = TileIndex::of(first_block + block_index(), q, kTiles);
    const int count = static_cast<int>(lesser<int64_t>(ceil_div(q.cols, kTileCols) - tile.k_tile, kTiles));
    if (reader.w.tiles != nullptr && thread_index() < kWaveSize) {
      const TileLayout& layout = reader.layout;
      wave_prefetch(reader.w.tiles + tile.code_offset(layout), count * layout.code_tile_bytes);
      const int scale_bytes = (count >> layout.scale_shift) * layout.scale_tile_bytes();
      if (scale_bytes > 0) wave_prefetch(reader.w.tiles + tile.scale_offset(layout, 0, 0), scale_bytes);
    }
    sync_block();
    NYBBLE_NO_UNROLL
    for (int i = 0; i < count; ++i, ++tile.k_tile) {
      reader.read(tile, RunPair::of(static_cast<int>(thread_index())), table,
                  [&](int /*side*/, int64_t row, int64_t col, const float (&values)[kRun]) {
                    out.store((row - first_row) * q.cols + col, values,
                              static_cast<int>(lesser<int64_t>(q.cols - col, kRun)));
                  });
    }
  }
};

/// `panels` of them, from the one that `start` begins with.
template <class F>
void dequantize_panels(const PackedView& w, RowRange start, int64_t panels, void* out, DType dtype,
                       const Stream& stream) {
  static_assert(RowRange::kMultiple % kPanelRows == 0);
  const QuantizedView& q = w.quantized;
  const int64_t across = ceil_div(q.cols, kTileCols * DequantizeTiles<F>::kTiles);
  const int64_t first_panel = start.matrix * ceil_div(q.rows, kPanelRows) + start.begin / kPanelRows;
  const Output rows{out, dtype, is_aligned(out, sizeof(Chunk)) && q.cols % kRun == 0};
  launch(DequantizeTiles<F>{TileReader<F>(w, dtype), rows, static_cast<uint32_t>(first_panel * across),
                            start.matrix * q.rows + start.begin},
         {panels * across, ElementTable<F>::kBytes}, stream);
}

}  // namespace

void dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream) {
  const QuantizedView& q = w.quantized;
  visit_format(q.format, [&]<class F>(F) {
    if (!try_dequantize_runs<F>(w, out, dtype, stream))
      dequantize_panels<F>(w, {}, q.matrices * ceil_div(q.rows, kPanelRows), out, dtype, stream);
  });
}

void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype, const Stream& stream) {
  visit_format(w.quantized.format, [&]<class F>(F) {
    dequantize_panels<F>(w, range, ceil_div(range.end - range.begin, kPanelRows), out, dtype, stream);
  });
}

}  // namespace nybble::gpu
