#pragma once

// The warpgroup matrix instruction of sm_90a, with its left operand in registers.

#include "gpu/primitives.hpp"

namespace nybble::gpu {

// The right operand is tokens of 64 16-bit numbers each, under the 128-byte swizzle, from a 1024-byte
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
template <int kCount>
NYBBLE_DEVICE void pin(float* sums) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kCount>
NYBBLE_DEVICE void finish_wgmmas(float* sums) {
  wgmma_wait<0>();
  pin<kCount>(sums);
}

// Inline assembly cannot count, so each width spells out its operands.
#define NYBBLE_SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NYBBLE_SUMS_32 NYBBLE_SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NYBBLE_SUMS_64                       \
  NYBBLE_SUMS_32                             \
  ", %16, %17, %18, %19, %20, %21, %22, %23" \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NYBBLE_SUMS_96                       \
  NYBBLE_SUMS_64                             \
  ", %32, %33, %34, %35, %36, %37, %38, %39" \
  ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NYBBLE_SUMS_128                      \
  NYBBLE_SUMS_96                             \
  ", %48, %49, %50, %51, %52, %53, %54, %55" \
  ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NYBBLE_SUMS_160                      \
  NYBBLE_SUMS_128                            \
  ", %64, %65, %66, %67, %68, %69, %70, %71" \
  ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NYBBLE_SUMS_192                      \
  NYBBLE_SUMS_160                            \
  ", %80, %81, %82, %83, %84, %85, %86, %87" \
  ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NYBBLE_SUMS_224                          \
  NYBBLE_SUMS_192                                \
  ", %96, %97, %98, %99, %100, %101, %102, %103" \
  ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NYBBLE_SUMS_256                              \
  NYBBLE_SUMS_224                                    \
  ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define NYBBLE_OUT_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define NYBBLE_OUT_8(i) NYBBLE_OUT_4(i), NYBBLE_OUT_4((i) + 4)
#define NYBBLE_OUT_16(i) NYBBLE_OUT_8(i), NYBBLE_OUT_8((i) + 8)
#define NYBBLE_OUT_32(i) NYBBLE_OUT_16(i), NYBBLE_OUT_16((i) + 16)
#define NYBBLE_OUT_64(i) NYBBLE_OUT_32(i), NYBBLE_OUT_32((i) + 32)
#define NYBBLE_WGMMA_AS(type, n, inputs, ...)                                                               \
  asm volatile(                                                                                             \
      "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NYBBLE_SUMS_##n "}, " inputs ";" \
      : __VA_ARGS__                                                                                         \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "l"(b), "n"(int{kTransposed}))
#define NYBBLE_WGMMA(n, ...)                                                                            \
  if constexpr (kTokens == (n) && std::is_same_v<T, BFloat16>) NYBBLE_WGMMA_AS("bf16", n, __VA_ARGS__); \
  if constexpr (kTokens == (n) && std::is_same_v<T, Float16>) NYBBLE_WGMMA_AS("f16", n, __VA_ARGS__)

/// Starts d[64 x kTokens] += a[64 x 16] * b[16 x kTokens]. Each warp holds 16 rows of `a`, and of each eight
/// columns of `d`, as for mma_16x8x16.
template <class T, int kTokens, bool kTransposed = false>
NYBBLE_DEVICE void wgmma(float* d, const Chunk& a, uint32_t start) {
  const uint64_t b = uint64_t{kWgmmaSwizzledRows} << 32 | (start + (kTransposed ? kWgmmaPanels : 0));
  static_assert(kTokens == 16 || (kTokens <= 256 && kTokens % 32 == 0));
  NYBBLE_WGMMA(16, "{%8, %9, %10, %11}, %12, 1, 1, 1, %13", NYBBLE_OUT_8(0));
  NYBBLE_WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21", NYBBLE_OUT_16(0));
  NYBBLE_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", NYBBLE_OUT_32(0));
  NYBBLE_WGMMA(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53", NYBBLE_OUT_32(0), NYBBLE_OUT_16(32));
  NYBBLE_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", NYBBLE_OUT_64(0));
  NYBBLE_WGMMA(160, "{%80, %81, %82, %83}, %84, 1, 1, 1, %85", NYBBLE_OUT_64(0), NYBBLE_OUT_16(64));
  NYBBLE_WGMMA(192, "{%96, %97, %98, %99}, %100, 1, 1, 1, %101", NYBBLE_OUT_64(0), NYBBLE_OUT_32(64));
  NYBBLE_WGMMA(224, "{%112, %113, %114, %115}, %116, 1, 1, 1, %117", NYBBLE_OUT_64(0), NYBBLE_OUT_32(64),
               NYBBLE_OUT_16(96));
  NYBBLE_WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, %133", NYBBLE_OUT_64(0), NYBBLE_OUT_64(64));
}

}  // namespace nybble::gpu
