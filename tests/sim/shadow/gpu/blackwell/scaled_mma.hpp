#pragma once

// Stands in for the header of the same name under src/, which says what the instruction does.

#include "gpu/primitives.hpp"

namespace nybble::sim {

/// Where a lane's elements lie, counting from the low bits of its first register.
struct ScaledMmaLayout {
  using Place = std::array<int, 2>;

  /// (m, k)
  static constexpr Place a(int lane, int i) {
    return {lane / 4 + i / 8 % 2 * 8, lane % 4 * 8 + i % 8 + i / 16 * 32};
  }
  /// (n, k)
  static constexpr Place b(int lane, int i) { return {lane / 4, lane % 4 * 8 + i % 8 + i / 8 * 32}; }
  /// (m, n)
  static constexpr Place d(int lane, int i) { return {lane / 4 + i / 2 * 8, lane % 4 * 2 + i % 2}; }

  /// The only lanes whose scales are read, under a thread selector of 0.
  static constexpr int a_scale_lane(int m) { return m % 8 * 4 + m / 8; }
  static constexpr int b_scale_lane(int n) { return n * 4; }
};

struct ScaledMma {
  float* d;
  gpu::Chunk a;
  std::array<uint32_t, 2> b;
  uint32_t a_scales;
  uint32_t b_scales;
  bool is_mx;
};

void scaled_mma(ScaledMma operands);

}  // namespace nybble::sim

namespace nybble::gpu::blackwell {

template <class F>
void scaled_mma_16x8x64(float* d, const Chunk& a, uint32_t b0, uint32_t b1, uint32_t a_scales,
                        uint32_t b_scales) {
  sim::scaled_mma({d, a, {b0, b1}, a_scales, b_scales, HasExponentScales<F>});
}

}  // namespace nybble::gpu::blackwell
