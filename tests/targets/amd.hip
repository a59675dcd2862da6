// Compiled, never run, for the target that NYBBLE_TARGET names. The compiler refuses a builtin that the
// target lacks, so each feature that the table claims is put to it.

#include "nybble/device/target.hpp"

using namespace nybble::device;

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

template <class T, int kCount>
__attribute__((device)) Vector<T, kCount>& as(void* data) {
  return *static_cast<Vector<T, kCount>*>(data);
}

__attribute__((device)) void wave_size_is_wrong() __attribute__((error("the table has the wrong wave size")));

__attribute__((global)) void use_every_feature(void* in, void* out) {
  constexpr Target kTarget = compile_target();
  static_assert(kTarget.is_device());
  static_assert(kTarget == parse_target(NYBBLE_TARGET) || __builtin_strchr(NYBBLE_TARGET, '-') != nullptr);
  if (__builtin_amdgcn_wavefrontsize() != kTarget.wave_size()) wave_size_is_wrong();

  auto& four = as<float, 4>(out);
  auto& eight = as<float, 8>(out);
  if constexpr (kTarget.fp8() != Fp8Flavour::kNone)
    four[0] += __builtin_amdgcn_cvt_f32_fp8(as<int, 2>(in)[0], 0);
  if constexpr (kTarget.has(Feature::kFp4Conversion)) {
    four.xy += __builtin_amdgcn_cvt_scalef32_pk_f32_fp4(as<unsigned, 2>(in)[0], 1, 0);
  }
  if constexpr (kTarget.has(Feature::kMfma)) {
    four = __builtin_amdgcn_mfma_f32_16x16x16f16(as<_Float16, 4>(in), as<_Float16, 4>(in), four, 0, 0, 0);
  }
  if constexpr (kTarget.has(Feature::kBlockScaledMma)) {
    four = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(as<int, 8>(in), as<int, 8>(in), four, 4, 4, 0, 1,
                                                            0, 1);
  }
  if constexpr (kTarget.has(Feature::kWmma) && kTarget.at_least(gfx(0x1200))) {
    eight = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as<_Float16, 8>(in), as<_Float16, 8>(in), eight);
  } else if constexpr (kTarget.has(Feature::kWmma)) {
    eight = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as<_Float16, 16>(in), as<_Float16, 16>(in), eight);
  }
}
