#pragma once

#include "gpu/primitives.hpp"

namespace nybble::gpu {

/// A chunk of 16-bit numbers, widened. `T` is BFloat16 or Float16.
template <class T>
struct Eight {
  float values[8];

  static NYBBLE_DEVICE Eight of(const Chunk chunk) {
    Eight result;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) result.values[i] = widen<T>(chunk.word[i / 2], static_cast<Half>(i % 2));
    return result;
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk rounded() const {
    Chunk chunk;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) chunk.word[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
    return chunk;
  }

  [[nodiscard]] NYBBLE_DEVICE float squares() const {
    float sum = 0;
    NYBBLE_UNROLL
    for (const float value : values) sum = fused_multiply_add(value, value, sum);
    return sum;
  }

  [[nodiscard]] NYBBLE_DEVICE Eight times(float scale, const Eight& weights) const {
    Eight result;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) result.values[i] = values[i] * scale * weights.values[i];
    return result;
  }
};

}  // namespace nybble::gpu
