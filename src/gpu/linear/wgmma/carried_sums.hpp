#pragma once

// The tensor cores' sums of E4M3 keep 13 bits, and every term is cut off at the last of those, so a long row
// of positive terms would lose several percent. Most of each sum therefore leaves them after every run of K.

#include "gpu/hopper/wgmma.hpp"
#include "gpu/linear/wgmma/shape.hpp"

namespace nybble::gpu {

inline constexpr int kRunTiles = 16;

/// Holds whole sums, if the shape has registers for them.
template <WgmmaShape kShape, int kWidth, bool kHasRoom>
class CarriedSums {
 public:
  static constexpr int kSlices = 1;

  NYBBLE_DEVICE void take_from(float* sums, int /*slice*/) {
    NYBBLE_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) held_[i] += std::exchange(sums[i], 0.0F);
  }

  NYBBLE_DEVICE void give_back(float* sums) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kWidth / 2; ++i) sums[i] += held_[i];
  }

 private:
  float held_[kWidth / 2] = {};
};

/// Holds the upper halves of a thread's sums, two to a word, for there is no room for whole ones. What is
/// left of each sum is under 2^-7 of it, and the tensor cores go on from that.
///
/// The second of a pair has the first in its last places. That does no harm, as it is read alike every time.
/// A pair is two rows of one token, so that no token's rounding depends on another token.
template <WgmmaShape kShape, int kWidth>
class CarriedSums<kShape, kWidth, false> {
 public:
  /// They leave in turn. The other warpgroup can fill a short pause, but has no stages to run ahead for a
  /// long one.
  static constexpr int kSlices = 4;

  NYBBLE_DEVICE CarriedSums() {
    NYBBLE_UNROLL
    for (int chunk = kHeld; chunk < kChunks; ++chunk) parked(chunk) = {};
  }

  NYBBLE_DEVICE void take_from(float* sums, int slice) {
    NYBBLE_UNROLL
    for (int first = 0; first < kSlices; ++first) {
      if (first != slice) continue;
      NYBBLE_UNROLL
      for (int chunk = first; chunk < kChunks; chunk += kSlices) take_chunk(sums, chunk);
    }
  }

  NYBBLE_DEVICE void give_back(float* sums) const {
    NYBBLE_UNROLL
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const Chunk pairs = chunk < kHeld ? held_[chunk] : parked(chunk);
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) add(sums + first_of(chunk, i), pairs.word[i], 1);
    }
  }

 private:
  static constexpr int kChunks = kWidth / 16;
  static constexpr int kHeld = lesser(kChunks, kShape.tokens / 16 - kShape.parked_chunks());  // in registers

  /// Of a word's two sums, in mma order.
  static constexpr int first_of(int chunk, int word) { return chunk * 8 + word / 2 * 4 + word % 2; }

  NYBBLE_DEVICE void take_chunk(float* sums, int chunk) {
    Chunk pairs = chunk < kHeld ? held_[chunk] : parked(chunk);
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      float* own = sums + first_of(chunk, i);
      add(own, pairs.word[i], 1);
      pairs.word[i] = permute_bytes(bits_of(own[0]), bits_of(own[2]), 0x7632);
      add(own, pairs.word[i], -1);
    }
    pin<4>(pairs.word);  // or the compiler keeps the halves too, for the next time
    (chunk < kHeld ? held_[chunk] : parked(chunk)) = pairs;
  }

  static NYBBLE_DEVICE void add(float* sums, uint32_t pair, float sign) {
    sums[0] += sign * float_of(pair << 16);
    sums[2] += sign * float_of(pair);
  }

  static NYBBLE_DEVICE Chunk& parked(int chunk) {
    const int index = (chunk - kHeld) * WgmmaShape::kGroups * 128 + static_cast<int>(thread_index());
    return at<Chunk>(shared_memory(), kShape.parked_at() + index * sizeof(Chunk));
  }

  Chunk held_[kHeld] = {};
};

}  // namespace nybble::gpu
