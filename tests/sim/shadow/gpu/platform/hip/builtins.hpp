#pragma once

// Stands in for the header of the same name under src/, which says what each function does.

#include <cmath>

#include "formats/elements.hpp"
#include "sim/amd/instructions.hpp"

#define NYBBLE_DEVICE inline
#define NYBBLE_DEVICE_COLD inline
#define NYBBLE_UNROLL
#define NYBBLE_NO_UNROLL

namespace nybble::gpu::amdgcn {

constexpr device::Target kTarget = device::parse_target(NYBBLE_SIM_TARGET);

template <class Kernel>
void dispatch(const Kernel& kernel, const Grid& grid, const Stream& stream) {
  sim::launch(grid, Kernel::kThreads, stream, std::cref(kernel));
}

inline uint32_t workitem_id() { return sim::current->index; }
inline uint32_t workgroup_id() { return sim::current->block->index; }
inline uint32_t workgroup_size() { return sim::cluster.grid.threads; }
inline uint32_t grid_size() { return static_cast<uint32_t>(sim::cluster.grid.blocks) * workgroup_size(); }

inline void barrier() { sim::current->block->meeting.arrive("the rest of its block"); }
inline int ds_bpermute(int address, int value) { return static_cast<int>(sim::exchange(value, address / 4)); }
inline uint64_t ballot(bool vote) { return sim::ballot(vote); }

inline uint8_t* lds() { return sim::current->block->shared; }
inline void atomic_umax(uint32_t* address, uint32_t value) { *address = greater(*address, value); }

inline uint32_t perm(uint32_t high, uint32_t low, uint32_t selectors) {
  if ((selectors & 0xF8F8F8F8) != 0) sim::fault("a selector above 7");
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8)
    result |= ((uint64_t{high} << 32 | low) >> (selectors >> shift & 7) * 8 & 0xFF) << shift;
  return result;
}

inline uint32_t udot4(uint32_t a, uint32_t b, uint32_t sum) { return sim::dot_bytes(a, b, sum); }

template <class T>
uint32_t round_two(float low, float high) {
  return T::encode(low) | T::encode(high) << 16;
}

inline float widen_f16(uint16_t bits) { return sim::values_of(DType::kFloat16)[bits]; }

/// It passes through float32, which can move a near tie.
inline uint32_t pk_fma_f16(uint32_t a, uint32_t b, uint32_t c) {
  const auto one = [&](int shift) {
    return widen_f16(a >> shift) * widen_f16(b >> shift) + widen_f16(c >> shift);
  };
  return round_two<Float16>(one(0), one(16));
}

inline void mfma_16x16x4_f32(std::array<float, 4>& d, float a, float b) {
  sim::multiply(sim::kMfma16x16x4, DType::kFloat32, d.data(), &a, &b);
}

template <class T>
void mfma_16x16x16(std::array<float, 4>& d, const uint32_t* a, const uint32_t* b) {
  sim::multiply(sim::kMfma16x16x16, sim::kDTypeOf<T>, d.data(), a, b);
}

template <class T>
void wmma_gfx11(std::array<float, 8>& d, const uint32_t* a, const uint32_t* b) {
  sim::multiply(sim::kWmmaGfx11, sim::kDTypeOf<T>, d.data(), a, b);
}

template <class T>
void wmma_gfx12(std::array<float, 8>& d, const uint32_t* a, const uint32_t* b) {
  sim::multiply(sim::kWmmaGfx12, sim::kDTypeOf<T>, d.data(), a, b);
}

}  // namespace nybble::gpu::amdgcn
