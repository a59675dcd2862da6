// The main loop of wgmma/pipeline.hpp for 16-bit activations. Weights are decoded to that type, with their
// scales, and all of K is added up in the tensor cores.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/decoders/staged_strip.hpp"
#include "gpu/linear/wgmma/launch.hpp"

namespace nybble::gpu {
namespace {

constexpr Decoding kDecoding = Decoding::NYBBLE_DECODING;

struct ExactLoop {
  template <class T>
  using DecoderFor = Decoder<kDecoding, T>;

  static NYBBLE_DEVICE float restore_of(const Rescaling& rescaling) { return rescaling.restore; }

  template <int kWidth, class Pipeline, WeightDecoder Decode>
  static NYBBLE_DEVICE void multiply(const Pipeline& pipeline, const Decode& decoder,
                                     typename Decode::RowState rows, TileRange<int> tiles, int warp,
                                     Ring& ring, float* sums) {
    // A code book has new scales in every tile, and at these widths no wgmma is long enough to hide the work
    // of finding them. So its usual block size has a loop of its own.
    if constexpr (kDecoding == Decoding::kCodeBook && kWidth <= 128) {
      if (pipeline.p.layout.block_cols == kTileCols) [[likely]]
        return run<kWidth, true>(pipeline, decoder, rows, tiles, warp, ring, sums);
    }
    run<kWidth, false>(pipeline, decoder, rows, tiles, warp, ring, sums);
  }

  /// One batch of steps is decoded while the one before is multiplied.
  template <int kWidth, bool kBlocksAreTiles, class Pipeline, class Decode>
  static NYBBLE_DEVICE void run(const Pipeline& pipeline, const Decode& decoder,
                                typename Decode::RowState rows, TileRange<int> tiles, int warp, Ring& ring,
                                float* sums) {
    constexpr int kBatch = 2;
    constexpr int kSums = kWidth / 2;
    const Problem& p = pipeline.p;
    const int row = pipeline.row_of(warp, lane_index() / 4);
    const int named_row = pipeline.row_of(warp, lane_index() % 8);
    const int named_chunk = named_row / kPanelRows * Pipeline::kPanelCodeBytes +
                            chunk_offset(named_row % kPanelRows, lane_index() / 8);
    StagedStrip<Decode> strip{};
    int previous_stage = -1;
    pin<kSums>(sums);
    NYBBLE_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += Pipeline::kStageTiles) {
      const uint8_t* stage = pipeline.stage_at(ring.index);
      pipeline.await(ring);
      NYBBLE_UNROLL
      for (int tile = 0; tile < Pipeline::kStageTiles; ++tile) {
        const int k_tile = first + tile;
        if (tile > 0 && k_tile >= tiles.end) break;
        strip.read_codes(stage + tile * Pipeline::kCodeTileBytes + named_chunk, kChunkPlaneBytes);
        const uint8_t* scales = stage + pipeline.scales_at(row / kPanelRows);
        if constexpr (kBlocksAreTiles) {
          decoder.whole_tile_scales(scales + tile * Decode::scale_tile_bytes(p), row % kPanelRows, rows,
                                    k_tile, strip.scales);
        } else if (k_tile == tiles.begin ||
                   Decode::scale_tile(p, k_tile) != Decode::scale_tile(p, k_tile - 1)) {
          // Long blocks keep their scales for several tiles.
          const int scale_tile = Decode::scale_tile(p, k_tile) - Decode::scale_tile(p, k_tile - tile);
          decoder.tile_scales(scales + scale_tile * Decode::scale_tile_bytes(p), row % kPanelRows, rows,
                              k_tile, strip.scales);
        }
        const uint32_t x = wgmma_start(stage + pipeline.x_at) + tile * Pipeline::kBoxBytes / kWgmmaStartUnit;
        NYBBLE_UNROLL
        for (int step = 0; step < kTileSteps; step += kBatch) {
          Chunk a[kBatch];
          NYBBLE_UNROLL
          for (int j = 0; j < kBatch; ++j) a[j] = strip.operand(decoder, step + j);
          if constexpr (Decode::kScalesSums) {
            if (float ratio[2]; decoder.advance(rows, k_tile, ratio, step / kBatch)) {
              finish_wgmmas<kSums>(sums);
              scale_sums<kSums>(sums, ratio);
              pin<kSums>(sums);
            }
          }
          wgmma_fence();
          NYBBLE_UNROLL
          for (int j = 0; j < kBatch; ++j)
            wgmma<typename Pipeline::Narrow, kWidth>(sums, a[j], x + (step + j) * kWgmmaStep);
          wgmma_commit();
          wgmma_wait<1>();
          if (tile == 0 && step == 0) pipeline.release(previous_stage);
        }
      }
      previous_stage = ring.index;
      ring.advance(pipeline.stages);
    }
    finish_wgmmas<kSums>(sums);
    pipeline.release(previous_stage);
    if constexpr (Decode::kScalesSums) scale_sums<kSums>(sums, rows.scale);
  }
};

template <int... kTokens>
Kernels rows_for() {
  return {wgmma_row<ExactLoop, WgmmaShape{kTokens}>()...};
}

}  // namespace

template <Decoding>
Kernels wgmma_kernels() {
  return rows_for<16, 32, 64, 128, 192, 256>();
}

template Kernels wgmma_kernels<kDecoding>();

}  // namespace nybble::gpu
