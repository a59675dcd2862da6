#pragma once

// Stands in for the header of the same name under src/, on a GPU without the instruction. It reads only the
// lanes that the instruction does.

#include "gpu/primitives.hpp"

namespace nybble::gpu::blackwell {

/// One output: of this lane's row g + 8 * `half`, and column `col`.
template <class F>
NYBBLE_DEVICE_COLD float scaled_dot(uint32_t a_near, uint32_t a_far, uint32_t b0, uint32_t b1,
                                    uint32_t a_scales, uint32_t b_scales, int half, int col) {
  const int quad = lane_index() / 4 * 4;
  a_scales = shuffle(a_scales, quad + half);
  b_scales = shuffle(b_scales, col * 4);
  const auto scale = [](uint32_t scales, int k) {
    return F::Scale::decode(scales >> k / F::kBlockSize * 8 & (HasExponentScales<F> ? 0xFF : 0x7F));
  };
  float sum = 0;
  NYBBLE_NO_UNROLL
  for (int k = 0; k < 64; k += 8) {
    const uint32_t a = shuffle(k < 32 ? a_near : a_far, quad + k / 8 % 4);
    const uint32_t b = shuffle(k < 32 ? b0 : b1, col * 4 + k / 8 % 4);
    float exact = 0;
    for (int bit = 0; bit < 32; bit += 4) exact += E2M1::decode(a >> bit & 15) * E2M1::decode(b >> bit & 15);
    sum += exact * scale(a_scales, k) * scale(b_scales, k);
  }
  return sum;
}

template <class F>
NYBBLE_DEVICE void scaled_mma_16x8x64(float* d, const Chunk& a, uint32_t b0, uint32_t b1, uint32_t a_scales,
                                      uint32_t b_scales) {
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    d[i] += scaled_dot<F>(a.word[i / 2], a.word[2 + i / 2], b0, b1, a_scales, b_scales, i / 2,
                          lane_index() % 4 * 2 + i % 2);
  }
}

}  // namespace nybble::gpu::blackwell
