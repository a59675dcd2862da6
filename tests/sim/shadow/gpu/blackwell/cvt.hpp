#pragma once

// Stands in for the header of the same name under src/. It follows PTX's words, not nybble's own E2M1.

#include "gpu/primitives.hpp"

namespace nybble::sim {

inline constexpr std::array<float, 8> kE2M1Magnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};

/// How many times either conversion has run, which is all that tells them from the portable ones.
inline int64_t e2m1_conversions = 0;

inline float e2m1_value(uint32_t code) {
  return kE2M1Magnitudes[code & 7] * ((code & 8) != 0 ? -1.0F : 1.0F);
}

inline uint32_t e2m1_code(float x) {
  if (std::isnan(x)) return 7;
  uint32_t code = 0;
  for (; code < 7; ++code) {
    const float middle = (kE2M1Magnitudes[code] + kE2M1Magnitudes[code + 1]) / 2;
    if (std::abs(x) < middle || (std::abs(x) == middle && code % 2 == 0)) break;
  }
  return code | (std::signbit(x) ? 8 : 0);
}

}  // namespace nybble::sim

namespace nybble::gpu::blackwell {

inline uint32_t saturate_eight(const float* x) {
  ++sim::e2m1_conversions;
  uint32_t codes = 0;
  for (int i = 0; i < 8; ++i) codes |= sim::e2m1_code(x[i]) << i * 4;
  return codes;
}

inline Chunk widen_eight(uint32_t codes) {
  ++sim::e2m1_conversions;
  Chunk pairs;
  for (int i = 0; i < 4; ++i)
    pairs.word[i] =
        round_pair<Float16>(sim::e2m1_value(codes >> i * 8), sim::e2m1_value(codes >> (i * 8 + 4)));
  return pairs;
}

}  // namespace nybble::gpu::blackwell
