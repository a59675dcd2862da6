#include "gpu/convert/dequantize_runs.hpp"
#include "gpu/operations.hpp"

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

  NYBBLE_DEVICE void operator()() const {
    const QuantizedView& q = reader.w.quantized;
    auto* table = &at<float>(shared_memory());
    reader.elements.fill(table, q);
    TileIndex tile = TileIndex::of(block_index(), q, kTiles);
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
                    out.store(row * q.cols + col, values,
                              static_cast<int>(lesser<int64_t>(q.cols - col, kRun)));
                  });
    }
  }
};

}  // namespace

void dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream) {
  visit_format(w.quantized.format, [&]<class F>(F) {
    if (try_dequantize_runs<F>(w, out, dtype, stream)) return;
    const Output rows{out, dtype, is_aligned(out, sizeof(Chunk)) && w.quantized.cols % kRun == 0};
    launch(DequantizeTiles<F>{TileReader<F>(w, dtype), rows},
           {tile_count(w.quantized, DequantizeTiles<F>::kTiles), ElementTable<F>::kBytes}, stream);
  });
}

}  // namespace nybble::gpu
