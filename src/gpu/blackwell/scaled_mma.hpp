#pragma once

// The block-scaled matrix instruction of sm_120a and sm_121a.

#include "gpu/primitives.hpp"

namespace nybble::gpu::blackwell {

/// d[16 x 8] += a[16 x 64] * b[64 x 8], of E2M1 codes under F's block scales. With g = lane / 4 and
/// t = lane % 4, word i of `a` is row g + 8 * (i % 2), eight columns from 8t + 32 * (i / 2); `b0` and `b1`
/// are column g, eight rows from 8t and from 8t + 32; `d` is as for mma_16x8x16. Lanes with t < 2 give the
/// scales of row g + 8t, and lanes with t = 0 those of column g, from the low byte up.
template <class F>
NYBBLE_DEVICE void scaled_mma_16x8x64(float* d, const Chunk& a, uint32_t b0, uint32_t b1, uint32_t a_scales,
                                      uint32_t b_scales) {
#define NYBBLE_SCALED_MMA(vector, scale)                                                                 \
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::" vector                  \
      ".f32.e2m1.e2m1.f32." scale                                                                        \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                   \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1), "r"(a_scales), \
        "r"(b_scales))
  if constexpr (HasExponentScales<F>) {
    NYBBLE_SCALED_MMA("2X", "ue8m0");
  } else {
    NYBBLE_SCALED_MMA("4X", "ue4m3");
  }
#undef NYBBLE_SCALED_MMA
}

}  // namespace nybble::gpu::blackwell
