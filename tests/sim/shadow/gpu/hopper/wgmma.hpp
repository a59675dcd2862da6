#pragma once

// Stands in for the header of the same name under src/, which says what each function does.

#include "gpu/primitives.hpp"

namespace nybble::sim {

/// The 128-byte swizzle is a function of the shared address.
constexpr uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

void wait_for_wgmmas(int pending);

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

template <int kCount>
void pin(float* /*sums*/) {}

template <int kCount>
void finish_wgmmas(float* /*sums*/) {
  wgmma_wait<0>();
}

template <class T, int kTokens, bool kTransposed = false>
void wgmma(float* d, const Chunk& a, uint32_t start) {
  sim::current->wgmmas.add(
      {d, std::to_array(a.word), start * kWgmmaStartUnit, kTokens, sim::kDTypeOf<T>, kTransposed});
}

}  // namespace nybble::gpu
