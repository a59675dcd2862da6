#pragma once

// Stands in for the header of the same name under src/, which says what each function does.

#include "gpu/primitives.hpp"

namespace nybble::sim {

/// The 128-byte swizzle is a function of the shared address.
constexpr uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

/// Of the right operand, whose rows have 128 bytes: one instruction's 32.
std::array<uint16_t, 16> swizzled_column(uint32_t start, int col);

void wait_for_wgmmas(int pending);
void run_byte_wgmma(const std::function<const Wgmma&(int lane)>& of_lane);

}  // namespace nybble::sim

namespace nybble::gpu {

inline constexpr int kWgmmaStartUnit = 16;
inline constexpr int kWgmmaStep = 32 / kWgmmaStartUnit;
inline constexpr int kWgmmaTransposedStep = 16 * 128 / kWgmmaStartUnit;

inline uint32_t wgmma_start(const void* tokens) { return shared_address(tokens) / kWgmmaStartUnit; }

inline void wgmma_fence() {}
inline void wgmma_commit() { sim::current->wgmmas.commit(); }

template <int kPending>
void wgmma_wait() {
  sim::wait_for_wgmmas(kPending);
}

template <int kCount, class Sum>
void pin(Sum* /*sums*/) {}

template <int kCount, class Sum>
void finish_wgmmas(Sum* /*sums*/) {
  wgmma_wait<0>();
}

template <class T, int kTokens, bool kTransposed = false, bool kAdds = true>
void wgmma(float* d, const Chunk& a, uint32_t start) {
  sim::current->wgmmas.add(
      {d, std::to_array(a.word), start * kWgmmaStartUnit, kTokens, sim::kDTypeOf<T>, kTransposed, kAdds});
}

template <int kTokens, bool kAdds, class Sum>
void wgmma_bytes(Sum* d, const Chunk& a, uint32_t start) {
  constexpr DType kType = std::is_same_v<Sum, int> ? DType::kInt8 : DType::kFloat8E4M3;
  sim::current->wgmmas.add({d, std::to_array(a.word), start * kWgmmaStartUnit, kTokens, kType, false, kAdds});
}

}  // namespace nybble::gpu
