#pragma once

// The warpgroup matrix instruction of sm_90a, with its left operand in registers.

#include "gpu/primitives.hpp"

namespace nybble::gpu {

// The right operand is tokens of 128 bytes each, under the 128-byte swizzle, from a 1024-byte
// boundary on. Only the low word of its descriptor varies, and that counts in units of 16 bytes.
inline constexpr int kWgmmaStartUnit = 16;
inline constexpr int kWgmmaStep = 32 / kWgmmaStartUnit;
inline constexpr uint32_t kWgmmaSwizzledRows = 1U << 30 | 1024 / kWgmmaStartUnit;
// Transposed, each 64 tokens are a panel of 64 rows of K.
inline constexpr int kWgmmaTransposedStep = 16 * 128 / kWgmmaStartUnit;
inline constexpr uint32_t kWgmmaPanels = 64 * 128 / kWgmmaStartUnit << 16;

NYBBLE_DEVICE uint32_t wgmma_start(const void* tokens) {
  return (shared_address(tokens) & 0x3FFFF) / kWgmmaStartUnit;
}

/// Orders earlier writes to registers before the wgmma that reads them.
NYBBLE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NYBBLE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
NYBBLE_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Keeps the compiler from moving uses of the sums across a wait, which does not name them.
template <int kCount, class Sum>
NYBBLE_DEVICE void pin(Sum* sums) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Sum, float>)
      asm volatile("" : "+f"(sums[i])::"memory");
    else
      asm volatile("" : "+r"(sums[i])::"memory");
  }
}

template <int kCount, class Sum>
NYBBLE_DEVICE void finish_wgmmas(Sum* sums) {
  wgmma_wait<0>();
  pin<kCount>(sums);
}

// Inline assembly cannot count, so each width spells out its sums. The matrices are declared as outputs too,
// though nothing writes them, for that gives them the same numbers at every width.
#define NYBBLE_SUMS_16 "%5, %6, %7, %8, %9, %10, %11, %12"
#define NYBBLE_SUMS_32 NYBBLE_SUMS_16 ", %13, %14, %15, %16, %17, %18, %19, %20"
#define NYBBLE_SUMS_48 NYBBLE_SUMS_32 ", %21, %22, %23, %24, %25, %26, %27, %28"
#define NYBBLE_SUMS_64 NYBBLE_SUMS_48 ", %29, %30, %31, %32, %33, %34, %35, %36"
#define NYBBLE_SUMS_80 NYBBLE_SUMS_64 ", %37, %38, %39, %40, %41, %42, %43, %44"
#define NYBBLE_SUMS_96 NYBBLE_SUMS_80 ", %45, %46, %47, %48, %49, %50, %51, %52"
#define NYBBLE_SUMS_112 NYBBLE_SUMS_96 ", %53, %54, %55, %56, %57, %58, %59, %60"
#define NYBBLE_SUMS_128 NYBBLE_SUMS_112 ", %61, %62, %63, %64, %65, %66, %67, %68"
#define NYBBLE_SUMS_144 NYBBLE_SUMS_128 ", %69, %70, %71, %72, %73, %74, %75, %76"
#define NYBBLE_SUMS_160 NYBBLE_SUMS_144 ", %77, %78, %79, %80, %81, %82, %83, %84"
#define NYBBLE_SUMS_176 NYBBLE_SUMS_160 ", %85, %86, %87, %88, %89, %90, %91, %92"
#define NYBBLE_SUMS_192 NYBBLE_SUMS_176 ", %93, %94, %95, %96, %97, %98, %99, %100"
#define NYBBLE_SUMS_208 NYBBLE_SUMS_192 ", %101, %102, %103, %104, %105, %106, %107, %108"
#define NYBBLE_SUMS_224 NYBBLE_SUMS_208 ", %109, %110, %111, %112, %113, %114, %115, %116"
#define NYBBLE_SUMS_240 NYBBLE_SUMS_224 ", %117, %118, %119, %120, %121, %122, %123, %124"
#define NYBBLE_SUMS_256 NYBBLE_SUMS_240 ", %125, %126, %127, %128, %129, %130, %131, %132"
#define NYBBLE_FOUR(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define NYBBLE_EIGHT(c, i) NYBBLE_FOUR(c, i), NYBBLE_FOUR(c, (i) + 4)
#define NYBBLE_OUT_16(c) NYBBLE_EIGHT(c, 0)
#define NYBBLE_OUT_32(c) NYBBLE_OUT_16(c), NYBBLE_EIGHT(c, 8)
#define NYBBLE_OUT_48(c) NYBBLE_OUT_32(c), NYBBLE_EIGHT(c, 16)
#define NYBBLE_OUT_64(c) NYBBLE_OUT_48(c), NYBBLE_EIGHT(c, 24)
#define NYBBLE_OUT_80(c) NYBBLE_OUT_64(c), NYBBLE_EIGHT(c, 32)
#define NYBBLE_OUT_96(c) NYBBLE_OUT_80(c), NYBBLE_EIGHT(c, 40)
#define NYBBLE_OUT_112(c) NYBBLE_OUT_96(c), NYBBLE_EIGHT(c, 48)
#define NYBBLE_OUT_128(c) NYBBLE_OUT_112(c), NYBBLE_EIGHT(c, 56)
#define NYBBLE_OUT_144(c) NYBBLE_OUT_128(c), NYBBLE_EIGHT(c, 64)
#define NYBBLE_OUT_160(c) NYBBLE_OUT_144(c), NYBBLE_EIGHT(c, 72)
#define NYBBLE_OUT_176(c) NYBBLE_OUT_160(c), NYBBLE_EIGHT(c, 80)
#define NYBBLE_OUT_192(c) NYBBLE_OUT_176(c), NYBBLE_EIGHT(c, 88)
#define NYBBLE_OUT_208(c) NYBBLE_OUT_192(c), NYBBLE_EIGHT(c, 96)
#define NYBBLE_OUT_224(c) NYBBLE_OUT_208(c), NYBBLE_EIGHT(c, 104)
#define NYBBLE_OUT_240(c) NYBBLE_OUT_224(c), NYBBLE_EIGHT(c, 112)
#define NYBBLE_OUT_256(c) NYBBLE_OUT_240(c), NYBBLE_EIGHT(c, 120)
#define NYBBLE_WGMMA(n, c, types, flags)                                                      \
  if constexpr (kTokens == (n))                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n types " {" NYBBLE_SUMS_##n              \
               "}, {%0, %1, %2, %3}, %4, " flags ";"                                          \
               : "+r"(a.word[0]), "+r"(a.word[1]), "+r"(a.word[2]), "+r"(a.word[3]), "+l"(b), \
                 NYBBLE_OUT_##n(c))
#define NYBBLE_FOUR_WIDTHS(w, x, y, z, ...) \
  NYBBLE_WGMMA(w, __VA_ARGS__);             \
  NYBBLE_WGMMA(x, __VA_ARGS__);             \
  NYBBLE_WGMMA(y, __VA_ARGS__);             \
  NYBBLE_WGMMA(z, __VA_ARGS__)
#define NYBBLE_ANY_WIDTH(flag, c, types, if_set, if_clear) \
  if constexpr (flag) {                                    \
    NYBBLE_ALL_WIDTHS(c, types, if_set);                   \
  } else {                                                 \
    NYBBLE_ALL_WIDTHS(c, types, if_clear);                 \
  }
#define NYBBLE_ALL_WIDTHS(...)                         \
  NYBBLE_FOUR_WIDTHS(16, 32, 48, 64, __VA_ARGS__);     \
  NYBBLE_FOUR_WIDTHS(80, 96, 112, 128, __VA_ARGS__);   \
  NYBBLE_FOUR_WIDTHS(144, 160, 176, 192, __VA_ARGS__); \
  NYBBLE_FOUR_WIDTHS(208, 224, 240, 256, __VA_ARGS__)

/// Starts d[64 x kTokens] += a[64 x 16] * b[16 x kTokens]. Each warp holds 16 rows of `a`, and of each eight
/// columns of `d`, as for mma_16x8x16. Unless it `kAdds`, it overwrites `d`.
template <class T, int kTokens, bool kTransposed = false, bool kAdds = true>
NYBBLE_DEVICE void wgmma(float* d, Chunk a, uint32_t start) {
  static_assert(kTokens <= 256 && kTokens % 16 == 0);
  uint64_t b = uint64_t{kWgmmaSwizzledRows} << 32 | (start + (kTransposed ? kWgmmaPanels : 0));
  static_assert(kAdds || !kTransposed);
  if constexpr (!kAdds) {
    if constexpr (std::is_same_v<T, BFloat16>) {
      NYBBLE_ALL_WIDTHS("+f", "k16.f32.bf16.bf16", "0, 1, 1, 0");
    } else {
      NYBBLE_ALL_WIDTHS("+f", "k16.f32.f16.f16", "0, 1, 1, 0");
    }
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    NYBBLE_ANY_WIDTH(kTransposed, "+f", "k16.f32.bf16.bf16", "1, 1, 1, 1", "1, 1, 1, 0")
  } else {
    NYBBLE_ANY_WIDTH(kTransposed, "+f", "k16.f32.f16.f16", "1, 1, 1, 1", "1, 1, 1, 0")
  }
}

/// The same for 32 bytes of K, as for mma_16x8x32: E4M3 into float, or int8 into int. Unless it `kAdds`, it
/// overwrites `d`. The float sums keep only 13 bits of fraction, and are truncated.
template <int kTokens, bool kAdds, class Sum>
NYBBLE_DEVICE void wgmma_bytes(Sum* d, Chunk a, uint32_t start) {
  static_assert(kTokens <= 256 && kTokens % 16 == 0);
  uint64_t b = uint64_t{kWgmmaSwizzledRows} << 32 | start;
  if constexpr (std::is_same_v<Sum, float>) {
    NYBBLE_ANY_WIDTH(kAdds, "+f", "k32.f32.e4m3.e4m3", "1, 1, 1", "0, 1, 1")
  } else {
    NYBBLE_ANY_WIDTH(kAdds, "+r", "k32.s32.s8.s8", "1", "0")
  }
}

}  // namespace nybble::gpu
