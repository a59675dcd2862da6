#pragma once

// Blackwell's conversions to and from E2M1. A word holds eight codes, low nibble first.

#include "gpu/primitives.hpp"

namespace nybble::gpu::blackwell {

/// E2M1::saturate of eight numbers, except that NaN of either sign gives +6.
NYBBLE_DEVICE uint32_t saturate_eight(const float* x) {
  uint32_t codes;
  asm("{.reg .b8 a, b, c, d;"
      " cvt.rn.satfinite.e2m1x2.f32 a, %2, %1; cvt.rn.satfinite.e2m1x2.f32 b, %4, %3;"
      " cvt.rn.satfinite.e2m1x2.f32 c, %6, %5; cvt.rn.satfinite.e2m1x2.f32 d, %8, %7;"
      " mov.b32 %0, {a, b, c, d};}"
      : "=r"(codes)
      : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "f"(x[4]), "f"(x[5]), "f"(x[6]), "f"(x[7]));
  return codes;
}

/// Four pairs of float16.
NYBBLE_DEVICE Chunk widen_eight(uint32_t codes) {
  Chunk pairs;
  asm("{.reg .b8 a, b, c, d; mov.b32 {a, b, c, d}, %4;"
      " cvt.rn.f16x2.e2m1x2 %0, a; cvt.rn.f16x2.e2m1x2 %1, b;"
      " cvt.rn.f16x2.e2m1x2 %2, c; cvt.rn.f16x2.e2m1x2 %3, d;}"
      : "=r"(pairs.word[0]), "=r"(pairs.word[1]), "=r"(pairs.word[2]), "=r"(pairs.word[3])
      : "r"(codes));
  return pairs;
}

}  // namespace nybble::gpu::blackwell
