#pragma once

// For kernels with a few tokens, whose lanes load whole chunks. A lane's chunk is 16 neighbouring columns of
// two rows: one scale for each row, and 32 neighbouring bytes of each token. mma does not mind the order of K
// as long as both operands agree.

#include "gpu/linear/decoders/interface.hpp"

namespace nybble::gpu {

/// A lane's place in a strip: the first of its two rows, and its step.
NYBBLE_DEVICE int chunk_row() { return lane_index() / 4 * 2; }
NYBBLE_DEVICE int chunk_step() { return lane_index() % 4; }

/// A lane's part of one strip of a tile.
template <WeightDecoder Decode, class T>
struct OwnChunks {
  Chunk codes[Decode::kChunks];
  typename Decode::Staged scales;

  /// `x` is the lane's step of its token in each group of eight. If `blocks_are_apart`, a lane's sums get
  /// only the block that holds its step. A scale that multiplies sums is the caller's to apply.
  template <int kGroups>
  NYBBLE_DEVICE void multiply(const Decode& decoder, const typename Decode::RowState& rows, int k_tile,
                              const Chunk (&x)[kGroups][2], float (&sums)[kGroups][4],
                              bool blocks_are_apart = false) const {
    // With so few tokens, it is cheaper to scale a tile's sums than its weights, if it has one scale for each
    // row.
    if constexpr (Decode::kHasEntries) {
      if (decoder.p.layout.blocks_per_tile == 1 || blocks_are_apart) [[likely]] {
        float tile_sums[kGroups][4] = {};
        accumulate(x, tile_sums, [&](int word) { return decoder.entries(codes, word, scales); });
        float scale[2];
        decoder.values(scales, rows, k_tile, chunk_step(), scale);
        add_scaled<kGroups * 4>(sums[0], tile_sums[0], scale);
        return;
      }
    }
    const auto scale = decoder.scale(scales, rows, k_tile, chunk_step());
    accumulate(x, sums, [&](int word) { return decoder.operand(codes, word, scale); });
  }

 private:
  template <int kGroups, class Operand>
  static NYBBLE_DEVICE void accumulate(const Chunk (&x)[kGroups][2], float (&sums)[kGroups][4],
                                       Operand&& operand) {
    NYBBLE_UNROLL
    for (int word = 0; word < 4; word += 2) {
      // Two words hold four neighbouring columns in each half of the step.
      const Chunk a = operand(word);
      const Chunk b = operand(word + 1);
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Chunk weights{{a.word[half * 2], a.word[half * 2 + 1], b.word[half * 2], b.word[half * 2 + 1]}};
        NYBBLE_UNROLL
        for (int g = 0; g < kGroups; ++g)
          mma_16x8x16<T>(sums[g], weights, x[g][half].word[word], x[g][half].word[word + 1]);
      }
    }
  }
};

}  // namespace nybble::gpu
