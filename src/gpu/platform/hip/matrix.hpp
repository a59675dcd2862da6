#pragma once

// MFMA and both generations of WMMA, as one operation: sums[16 x 16] += a[16 x K] * b[16 x K]^T.
//
// A lane gives each operand one step, 16 neighbouring elements, of line `lane % 16`. Each run of 16 lanes is
// a group that gives a different step, so K is 16 times the count of groups. The instructions take elements
// in another order than that, but the same one in both operands, which leaves the sums as they are.
//
//           Lanes  Groups               Instructions  A lane's sum i is in column lane % 16, and row
// MFMA      64     4                    4             4 * (lane / 16) + i
// gfx11     32     1, which both repeat 1             2 * i + lane / 16
// gfx12     32     2                    2             8 * (lane / 16) + i

#include "gpu/primitives.hpp"

namespace nybble::gpu {

/// Eight pairs.
struct alignas(Chunk) Step {
  uint32_t word[8];
};

template <device::Target kTarget>
struct MatrixOf {
  static constexpr bool kExists = has_matrix_instructions(kTarget);
  static constexpr bool kIsMfma = kTarget.has(device::Feature::kMfma);
  static constexpr bool kIsGfx12 = kTarget.at_least(device::gfx(0x1200));

  static constexpr int kLines = 16;
  static constexpr int kGroups = kIsMfma ? 4 : kIsGfx12 ? 2 : 1;
  static constexpr int kSums = kLines * kLines / kTarget.wave_size();
  using Sums = std::array<float, kSums>;

  static NYBBLE_DEVICE int line() { return lane_index() % kLines; }
  static NYBBLE_DEVICE int group() { return lane_index() / kLines % kGroups; }

  /// The line of `a` that this lane's sum `i` belongs to. Its line of `b` is line().
  static NYBBLE_DEVICE int row_of(int i) {
    return kGroups == 1 ? 2 * i + lane_index() / kLines : kSums * group() + i;
  }

  template <class T>
  static NYBBLE_DEVICE void multiply(Sums& sums, const Step& a, const Step& b) {
    if constexpr (flushes_subnormals(kTarget) && std::is_same_v<T, Float16>) {
      // Ordinary activations reach float16's subnormals, below 2^-14. The float32 instruction keeps them, at
      // a quarter of the rate.
      NYBBLE_UNROLL
      for (int i = 0; i < 16; ++i) {
        const auto half = static_cast<Half>(i % 2);
        amdgcn::mfma_16x16x4_f32(sums, widen<T>(a.word[i / 2], half), widen<T>(b.word[i / 2], half));
      }
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < 8; i += 8 / kGroups) {
        if constexpr (kIsMfma)
          amdgcn::mfma_16x16x16<T>(sums, a.word + i, b.word + i);
        else if constexpr (kIsGfx12)
          amdgcn::wmma_gfx12<T>(sums, a.word + i, b.word + i);
        else if constexpr (kExists)
          amdgcn::wmma_gfx11<T>(sums, a.word + i, b.word + i);
      }
    }
  }
};

using Matrix = MatrixOf<amdgcn::kTarget>;

}  // namespace nybble::gpu
