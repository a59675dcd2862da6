#pragma once

// The main loop of pipeline.hpp for a code book that has one scale for each row of a tile.
//
// Looking entries up leaves no time to scale them too. So each tile is summed by itself, and then added under
// its scale. While one warpgroup adds, another has the tensor cores.

#include "gpu/linear/wgmma/pipeline.hpp"

namespace nybble::gpu {

/// `Decode` gives an entry as the sum of `kTerms` operands.
template <int kWidth, class Pipeline, class Decode>
class BookLoop {
 public:
  NYBBLE_DEVICE BookLoop(const Pipeline& pipeline, const Decode& decoder, int warp)
      : pipeline_(pipeline),
        decoder_(decoder),
        row_(pipeline.row_of(warp, lane_index() / 4)),
        named_chunk_(pipeline.named_chunk_of(warp)),
        scales_at_(pipeline.scales_at(row_ / kPanelRows) +
                   Decode::scale_offset(pipeline.p, row_ % kPanelRows, 0)) {}

  NYBBLE_DEVICE void run(const typename Decode::RowState& rows, TileRange<int> tiles, Ring& ring,
                         float* sums) {
    read(ring, tiles.begin, 0);
    Batch early = look_up(0, kFirstTerm);
    NYBBLE_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += Pipeline::kStageTiles) {
      const int stage = ring.index;
      NYBBLE_UNROLL
      for (int tile = 0; tile < Pipeline::kStageTiles; ++tile) {
        const int k_tile = first + tile;
        if (tile > 0 && k_tile >= tiles.end) break;
        const uint32_t x = wgmma_start(pipeline_.stage_at(stage) + pipeline_.x_at) +
                           tile * Pipeline::kBoxBytes / kWgmmaStartUnit;
        float tile_sums[kPart / 2];
        start<kPart, false>(early, x, tile_sums);
        const Batch late = look_up(kBatch, kFirstTerm);
        start<kPart, true>(late, x + kBatch * kWgmmaStep, tile_sums);
        NYBBLE_UNROLL
        for (int i = 0; i < 2 * kFirstTerm; ++i) {
          wgmma_wait<1>();
          start<kPart, true>(look_up(i % 2 * kBatch, kFirstTerm - 1 - i / 2), x + i % 2 * kBatch * kWgmmaStep,
                             tile_sums);
        }
        float scale[2];
        decoder_.values(staged_, rows, k_tile, 0, scale);
        if constexpr (kParts == 2) {
          const uint32_t rest = x + kPart * kBoxRowBytes / kWgmmaStartUnit;
          add<kPart>(sums, tile_sums, scale);
          start<kPart, false>(early, rest, tile_sums);
          start<kPart, true>(late, rest + kBatch * kWgmmaStep, tile_sums);
        }
        if (k_tile + 1 < tiles.end) {
          if (tile + 1 == Pipeline::kStageTiles) ring.advance(pipeline_.stages);
          read(ring, k_tile + 1, (tile + 1) % Pipeline::kStageTiles);
        }
        wgmma_wait<1>();
        early = look_up(0, kFirstTerm);  // After the last tile, it goes unused.
        add<kPart>(sums + (kParts - 1) * kPart / 2, tile_sums, scale);
      }
      pipeline_.release(stage);
    }
    ring.advance(pipeline_.stages);
  }

 private:
  static constexpr int kBatch = kTileSteps / 2;
  using Batch = std::array<Chunk, kBatch>;

  /// The smallest goes first, while the sums can still feel it.
  static constexpr int kFirstTerm = Decode::kTerms - 1;
  /// Tokens go in two parts if a second set of all their sums would not fit the registers. The compiler
  /// shares the parts' registers only if they are equal.
  static constexpr int kParts = kWidth <= 128 || Decode::kTerms > 1 ? 1 : 2;
  static constexpr int kPart = round_up(kWidth / kParts, 16);

  /// `tile` is its place in the ring's stage.
  NYBBLE_DEVICE void read(const Ring& ring, int k_tile, int tile) {
    const Problem& p = pipeline_.p;
    if (tile == 0) pipeline_.await(ring);
    const uint8_t* stage = pipeline_.stage_at(ring.index);
    codes_ = load_matrices(stage + tile * Pipeline::kCodeTileBytes + named_chunk_);
    const int scale_tile = Decode::scale_tile(p, k_tile) - Decode::scale_tile(p, k_tile - tile);
    staged_ = decoder_.read_step(stage + scales_at_ + scale_tile * Decode::scale_tile_bytes(p), row_, 0);
  }

  [[nodiscard]] NYBBLE_DEVICE Batch look_up(int step, int term) const {
    return {decoder_.term(codes_.word[step], term), decoder_.term(codes_.word[step + 1], term)};
  }

  template <int kTokens, bool kAdds>
  static NYBBLE_DEVICE void start(const Batch& a, uint32_t x, float* tile_sums) {
    using T = typename Pipeline::Narrow;
    wgmma_fence();
    wgmma<T, kTokens, false, kAdds>(tile_sums, a[0], x);
    wgmma<T, kTokens>(tile_sums, a[1], x + kWgmmaStep);
    wgmma_commit();
  }

  template <int kTokens>
  static NYBBLE_DEVICE void add(float* sums, float* tile_sums, const float (&scale)[2]) {
    finish_wgmmas<kTokens / 2>(tile_sums);
    add_scaled<kTokens / 2>(sums, tile_sums, scale);
    pin<kTokens / 2>(sums);
  }

  const Pipeline& pipeline_;
  const Decode& decoder_;
  int row_;
  int named_chunk_;
  int scales_at_;  ///< Within a stage.
  Chunk codes_;
  typename Decode::Staged staged_;
};

}  // namespace nybble::gpu
