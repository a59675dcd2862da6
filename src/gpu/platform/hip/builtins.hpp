#pragma once

// The compiler's builtins, one instruction each and with no logic. This is the only part of the kernels that
// the simulator replaces. Nothing here needs a ROCm header or device library.

#include <array>
#include <bit>
#include <type_traits>

#include "formats/elements.hpp"
#include "gpu/runtime.hpp"

#define NYBBLE_DEVICE __device__ __attribute__((always_inline)) inline
#define NYBBLE_DEVICE_COLD __device__ __attribute__((noinline)) inline
#define NYBBLE_UNROLL _Pragma("unroll")
#define NYBBLE_NO_UNROLL _Pragma("nounroll")

namespace nybble::gpu {

void launch_function(const void* function, const void* argument, const Grid& grid, const Stream& stream);

namespace amdgcn {

/// The host's pass reads the kernels too, but makes no code of them. Any target will do for it.
inline constexpr device::Target kTarget =
    device::compile_target().is_device() ? device::compile_target() : device::gfx(0x1030);

/// `kBytes` is part of the name, so that a kernel whose size host and device disagree on is not found.
/// It is static because clang would otherwise export it from the library.
template <class Kernel, size_t kBytes>
static __attribute__((global, amdgpu_flat_work_group_size(1, Kernel::kThreads))) void entry(
    Kernel /*kernel*/) {
  // Read in place: taking the parameter's address would copy it to each thread's scratch memory.
  // NOLINTNEXTLINE(bugprone-casting-through-void): the cast changes the address space.
  (*static_cast<const Kernel*>((const void*)__builtin_amdgcn_kernarg_segment_ptr()))();
}

template <class Kernel>
void dispatch(const Kernel& kernel, const Grid& grid, const Stream& stream) {
  launch_function(reinterpret_cast<const void*>(&entry<Kernel, sizeof(Kernel)>), &kernel, grid, stream);
}

NYBBLE_DEVICE uint32_t workitem_id() { return __builtin_amdgcn_workitem_id_x(); }
NYBBLE_DEVICE uint32_t workgroup_id() { return __builtin_amdgcn_workgroup_id_x(); }
NYBBLE_DEVICE uint32_t workgroup_size() { return __builtin_amdgcn_workgroup_size_x(); }
/// In threads.
NYBBLE_DEVICE uint32_t grid_size() { return __builtin_amdgcn_grid_size_x(); }

NYBBLE_DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/// `value` of lane `address / 4`.
NYBBLE_DEVICE int ds_bpermute(int address, int value) { return __builtin_amdgcn_ds_bpermute(address, value); }
/// In waves of 32, the upper half is zero.
NYBBLE_DEVICE uint64_t ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }

NYBBLE_DEVICE uint8_t* lds() {
  extern __attribute__((shared, aligned(16))) uint8_t memory[];
  return memory;
}

NYBBLE_DEVICE void atomic_umax(uint32_t* address, uint32_t value) {
  __hip_atomic_fetch_max(address, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

/// Each byte of `selectors` picks one of `high:low`, from 0 to 7.
NYBBLE_DEVICE uint32_t perm(uint32_t high, uint32_t low, uint32_t selectors) {
  return __builtin_amdgcn_perm(high, low, selectors);
}

NYBBLE_DEVICE uint32_t udot4(uint32_t a, uint32_t b, uint32_t sum) {
  return __builtin_amdgcn_udot4(a, b, sum, false);
}

template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

template <class T>
using Native = std::conditional_t<std::is_same_v<T, BFloat16>, __bf16, _Float16>;

template <class T>
NYBBLE_DEVICE uint32_t round_two(float low, float high) {
  return std::bit_cast<uint32_t>(__builtin_convertvector(Vector<float, 2>{low, high}, Vector<Native<T>, 2>));
}

NYBBLE_DEVICE float widen_f16(uint16_t bits) { return std::bit_cast<_Float16>(bits); }

NYBBLE_DEVICE uint32_t pk_fma_f16(uint32_t a, uint32_t b, uint32_t c) {
  using Pair = Vector<_Float16, 2>;
  return std::bit_cast<uint32_t>(
      __builtin_elementwise_fma(std::bit_cast<Pair>(a), std::bit_cast<Pair>(b), std::bit_cast<Pair>(c)));
}

// The matrix instructions, each d += a * b. `a` and `b` point to a lane's pairs of `T`.

template <class T, int kCount>
NYBBLE_DEVICE Vector<T, kCount> vector_at(const void* data) {
  Vector<T, kCount> vector;
  __builtin_memcpy(&vector, data, sizeof(vector));
  return vector;
}

#define NYBBLE_MATRIX(builtin, Element, count, ...)                                   \
  d = std::bit_cast<std::remove_reference_t<decltype(d)>>(__builtin_amdgcn_##builtin( \
      vector_at<Element, count>(a), vector_at<Element, count>(b),                     \
      vector_at<float, sizeof(d) / sizeof(float)>(&d) __VA_OPT__(, ) __VA_ARGS__))

NYBBLE_DEVICE void mfma_16x16x4_f32(std::array<float, 4>& d, float a, float b) {
  d = std::bit_cast<std::array<float, 4>>(
      __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, vector_at<float, 4>(&d), 0, 0, 0));
}

template <class T>
NYBBLE_DEVICE void mfma_16x16x16(std::array<float, 4>& d, const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, BFloat16>)
    NYBBLE_MATRIX(mfma_f32_16x16x16bf16_1k, short, 4, 0, 0, 0);
  else
    NYBBLE_MATRIX(mfma_f32_16x16x16f16, _Float16, 4, 0, 0, 0);
}

template <class T>
NYBBLE_DEVICE void wmma_gfx11(std::array<float, 8>& d, const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, BFloat16>)
    NYBBLE_MATRIX(wmma_f32_16x16x16_bf16_w32, short, 16);
  else
    NYBBLE_MATRIX(wmma_f32_16x16x16_f16_w32, _Float16, 16);
}

template <class T>
NYBBLE_DEVICE void wmma_gfx12(std::array<float, 8>& d, const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, BFloat16>)
    NYBBLE_MATRIX(wmma_f32_16x16x16_bf16_w32_gfx12, short, 8);
  else
    NYBBLE_MATRIX(wmma_f32_16x16x16_f16_w32_gfx12, _Float16, 8);
}

#undef NYBBLE_MATRIX

}  // namespace amdgcn
}  // namespace nybble::gpu
