#pragma once

// For kernels that bring tiles through shared memory, and read them with ldmatrix.

#include "gpu/linear/decoders/interface.hpp"

namespace nybble::gpu {

/// A thread's part of one strip of a tile in shared memory, with K in its natural order.
template <WeightDecoder Decode>
struct StagedStrip {
  Chunk words[Decode::kChunks];
  typename Decode::Scale scales[kTileSteps];

  /// `codes` is the strip's first plane, and `row` the first of the thread's two in `scale_tile`.
  NYBBLE_DEVICE StagedStrip(const Decode& decoder, const uint8_t* codes, int plane_bytes,
                            const uint8_t* scale_tile, int row, const typename Decode::RowState& rows,
                            int k_tile) {
    NYBBLE_UNROLL
    for (int c = 0; c < Decode::kChunks; ++c) {
      words[c] =
          load_matrices(codes + c * plane_bytes + chunk_offset(lane_index() % 8 * 2, lane_index() / 8));
    }
    decoder.tile_scales(scale_tile, row, rows, k_tile, scales);
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Decode& decoder, int step) const {
    return decoder.operand(words, step, scales[step]);
  }
};

}  // namespace nybble::gpu
