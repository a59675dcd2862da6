#pragma once

// A main loop of pipeline.hpp that sums each of a tile's blocks by itself, and then adds it under its scale.
// While one warpgroup adds, another has the tensor cores.
//
// It serves code books, whose look-ups leave no time to scale the entries too. It also serves fp8 in short
// blocks, where changing the scale of running sums would empty the tensor cores twice in each tile.

#include "gpu/linear/decoders/staged_strip.hpp"
#include "gpu/linear/wgmma/pipeline.hpp"

namespace nybble::gpu {

/// A row of a tile has `kBlocks` scales, one or two. `Decode` gives a weight before its scale as the sum of
/// `kTerms` operands, each from `term`, and the scales from `values`.
template <int kWidth, int kBlocks, class Pipeline, class Decode>
class ApartLoop {
 public:
  NYBBLE_DEVICE ApartLoop(const Pipeline& pipeline, const Decode& decoder, int warp)
      : pipeline_(pipeline),
        decoder_(decoder),
        row_(pipeline.row_of(warp, lane_index() / 4)),
        named_chunk_(pipeline.named_chunk_of(warp)),
        scales_at_(pipeline.scales_at(row_ / kPanelRows)) {}

  NYBBLE_DEVICE void run(typename Decode::RowState rows, TileRange<int> tiles, Ring& ring, float* sums) {
    read(ring, tiles.begin, 0);
    Batch early = decode(0, kFirstTerm);
    NYBBLE_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += Pipeline::kStageTiles) {
      const int stage = ring.index;
      NYBBLE_UNROLL
      for (int tile = 0; tile < Pipeline::kStageTiles; ++tile) {
        const int k_tile = first + tile;
        if (tile > 0 && k_tile >= tiles.end) break;
        const uint32_t x = wgmma_start(pipeline_.stage_at(stage) + pipeline_.x_at) +
                           tile * Pipeline::kBoxBytes / kWgmmaStartUnit;
        BlockSums block_sums;
        start<0>(early, x, block_sums);
        const Batch late = decode(kBatch, kFirstTerm);
        start<kBatch>(late, x, block_sums);
        NYBBLE_UNROLL
        for (int term = kFirstTerm - 1; term >= 0; --term) {
          wgmma_wait<1>();
          start<0, true>(decode(0, term), x, block_sums);
          wgmma_wait<1>();
          start<kBatch, true>(decode(kBatch, term), x, block_sums);
        }
        Scales scales;
        NYBBLE_UNROLL
        for (int block = 0; block < kBlocks; ++block)
          decoder_.values(staged_[block], rows, k_tile, block * kBlockSteps, scales[block]);
        if constexpr (kParts == 2) {
          const uint32_t rest = x + kPart * kBoxRowBytes / kWgmmaStartUnit;
          add(sums, block_sums, scales);
          start<0>(early, rest, block_sums);
          start<kBatch>(late, rest, block_sums);
        }
        if (k_tile + 1 < tiles.end) {
          if (tile + 1 == Pipeline::kStageTiles) ring.advance(pipeline_.stages);
          read(ring, k_tile + 1, (tile + 1) % Pipeline::kStageTiles);
        }
        wgmma_wait<1>();
        early = decode(0, kFirstTerm);  // After the last tile, it goes unused.
        add(sums + (kParts - 1) * kPart / 2, block_sums, scales);
      }
      pipeline_.release(stage);
    }
    ring.advance(pipeline_.stages);
  }

 private:
  static constexpr int kBlockSteps = kTileSteps / kBlocks;
  static constexpr int kBatch = kTileSteps / 2;
  using Batch = std::array<Chunk, kBatch>;

  /// The smallest goes first, while the sums can still feel it.
  static constexpr int kFirstTerm = Decode::kTerms - 1;
  /// Tokens go in two parts if a second set of all their sums would not fit the registers. The compiler
  /// shares the parts' registers only if they are equal.
  static constexpr int kParts = kWidth <= 128 || Decode::kTerms > 1 ? 1 : 2;
  static constexpr int kPart = round_up(kWidth / kParts, 16);

  using BlockSums = float[kBlocks][kPart / 2];
  using Scales = float[kBlocks][2];

  /// `tile` is its place in the ring's stage.
  NYBBLE_DEVICE void read(const Ring& ring, int k_tile, int tile) {
    const Problem& p = pipeline_.p;
    if (tile == 0) pipeline_.await(ring);
    const uint8_t* stage = pipeline_.stage_at(ring.index);
    strip_.read_codes(stage + tile * Pipeline::kCodeTileBytes + named_chunk_, kChunkPlaneBytes);
    const int scale_tile = Decode::scale_tile(p, k_tile) - Decode::scale_tile(p, k_tile - tile);
    const uint8_t* scales = stage + scales_at_ + scale_tile * Decode::scale_tile_bytes(p);
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; step += kBlockSteps) {
      staged_[step / kBlockSteps] =
          decoder_.read_step(scales + Decode::scale_offset(p, row_ % kPanelRows, step), row_, step);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Batch decode(int step, int term) const {
    return {decoder_.term(strip_.words, step, term), decoder_.term(strip_.words, step + 1, term)};
  }

  /// A block's first step starts its sums afresh, unless it is of a later term.
  template <int kStep, bool kIsLaterTerm = false>
  static NYBBLE_DEVICE void start(const Batch& a, uint32_t x, BlockSums& block_sums) {
    using T = typename Pipeline::Narrow;
    float* sums = block_sums[kStep / kBlockSteps];
    wgmma_fence();
    wgmma<T, kPart, false, kIsLaterTerm || kStep % kBlockSteps != 0>(sums, a[0], x + kStep * kWgmmaStep);
    wgmma<T, kPart>(sums, a[1], x + (kStep + 1) * kWgmmaStep);
    wgmma_commit();
  }

  static NYBBLE_DEVICE void add(float* sums, BlockSums& block_sums, const Scales& scales) {
    wgmma_wait<0>();
    NYBBLE_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      pin<kPart / 2>(block_sums[block]);
      add_scaled<kPart / 2>(sums, block_sums[block], scales[block]);
    }
    pin<kPart / 2>(sums);
  }

  const Pipeline& pipeline_;
  const Decode& decoder_;
  int row_;
  int named_chunk_;
  int scales_at_;  ///< Within a stage.
  StagedStrip<Decode> strip_;
  typename Decode::Staged staged_[kBlocks];
};

}  // namespace nybble::gpu
