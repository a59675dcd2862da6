// Compiled, never run, for the target that NYBBLE_TARGET names. The assembler refuses an instruction that
// the target lacks, so each feature that the table claims is put to it.

#include <nv/target>

#include "nybble/device/target.hpp"

using namespace nybble::device;

#ifdef __CUDA_ARCH__
static_assert(compile_target() == parse_target(NYBBLE_TARGET) && compile_target().wave_size() == 32);
#endif

#define AGREE(theirs, ours) NV_IF_ELSE_TARGET(theirs, (static_assert(ours);), (static_assert(!(ours));))
#define AGREE_ON(n)                                  \
  AGREE(NV_PROVIDES_SM_##n, kTarget.at_least(sm(n))) \
  AGREE(NV_IS_EXACTLY_SM_##n, kTarget.is_exactly(sm(n)))

__global__ void use_every_feature(float* sums, unsigned* words) {
  constexpr Target kTarget = compile_target();
  AGREE(NV_IS_HOST, kTarget.is_host())
  AGREE(NV_HAS_FEATURE_SM_90a, kTarget.has(Feature::kWgmma))
  AGREE(NV_HAS_FEATURE_SM_100a, kTarget.is_exactly(sm(100, Suffix::kArchitecture)))
  AGREE_ON(75) AGREE_ON(80) AGREE_ON(86) AGREE_ON(87) AGREE_ON(89) AGREE_ON(90);
#if __CUDACC_VER_MAJOR__ >= 13
  // Not 101, which <nv/target> takes for an architecture apart from 110.
  AGREE_ON(100) AGREE_ON(103) AGREE_ON(110) AGREE_ON(120);
#endif

  if constexpr (kTarget.fp8() == Fp8Flavour::kOcp) {
    asm("{.reg .b16 pair; cvt.rn.satfinite.e4m3x2.f32 pair, %1, %1; cvt.u32.u16 %0, pair;}"
        : "=r"(words[0])
        : "f"(*sums));
  }
  if constexpr (kTarget.has(Feature::kFp4Conversion)) {
    asm("{.reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %1; cvt.u32.u8 %0, pair;}"
        : "=r"(words[1])
        : "f"(*sums));
  }
  if constexpr (kTarget.has(Feature::kWgmma)) asm volatile("wgmma.fence.sync.aligned;");
  if constexpr (kTarget.has(Feature::kTcgen05)) asm volatile("tcgen05.fence::before_thread_sync;");
  if constexpr (kTarget.has(Feature::kBlockScaledMma)) {
    asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0 {%0, %1, %2, %3}, "
        "{%4, %4, %4, %4}, {%4, %4}, {%0, %1, %2, %3}, %4, {0, 0}, %4, {0, 0};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(words[2]));
  }
}
