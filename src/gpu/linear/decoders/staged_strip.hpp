#pragma once

// For kernels that bring tiles through shared memory, and read them with ldmatrix.

#include "gpu/linear/decoders/interface.hpp"

namespace nybble::gpu {

/// A thread's part of one strip of a tile in shared memory, with K in its natural order.
template <WeightDecoder Decode>
struct StagedStrip {
  Chunk words[Decode::kChunks];
  typename Decode::Scale scales[kTileSteps];  ///< From the decoder's `tile_scales`.

  /// Lane l names the two rows that lanes 4 * (l % 8) and the next three get, by their `chunk` of step l / 8
  /// in the first plane.
  NYBBLE_DEVICE void read_codes(const uint8_t* chunk, int plane_bytes) {
    NYBBLE_UNROLL
    for (int c = 0; c < Decode::kChunks; ++c) words[c] = load_matrices(chunk + c * plane_bytes);
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Decode& decoder, int step) const {
    return decoder.operand(words, step, scales[step]);
  }
};

}  // namespace nybble::gpu
