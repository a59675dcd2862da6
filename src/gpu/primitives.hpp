#pragma once

// Everything that a portable kernel may ask of the hardware. A platform supplies one header with the
// functions that sycl/primitives.hpp has, and an implementation of runtime.hpp. cuda/primitives.hpp describes
// them. It and hip/primitives.hpp add those of their own tensor-core kernels.
//
// A kernel is a struct: its members are its arguments, `operator()` is its body, and `kThreads` and
// `kBlocksPerMultiprocessor` bound its launch. All shared memory is dynamic. Portable kernels write
// Float64 for `double`.

#include "formats/elements.hpp"
#include "gpu/runtime.hpp"

namespace nybble::gpu {

/// The unit of every wide load and store.
struct alignas(16) Chunk {
  uint32_t word[4];
};

/// The halves of a 32-bit register that holds two 16-bit numbers.
enum class Half : uint8_t { kLow, kHigh };

}  // namespace nybble::gpu

#if defined(NYBBLE_PLATFORM_HIP)
#include "gpu/platform/hip/primitives.hpp"  // IWYU pragma: export
#elif defined(NYBBLE_PLATFORM_SYCL)
#include "gpu/platform/sycl/primitives.hpp"  // IWYU pragma: export
#elif defined(NYBBLE_PRIMITIVES)
#include NYBBLE_PRIMITIVES  // IWYU pragma: export
#else
#include "gpu/platform/cuda/primitives.hpp"  // IWYU pragma: export
#endif

namespace nybble::gpu {

NYBBLE_DEVICE int lane_index() { return static_cast<int>(thread_index() % kWaveSize); }
NYBBLE_DEVICE int64_t grid_thread_index() {
  return int64_t{block_index()} * block_threads() + thread_index();
}
NYBBLE_DEVICE int64_t grid_threads() { return int64_t{grid_blocks()} * block_threads(); }

template <class T>
NYBBLE_DEVICE T& at(void* base, int64_t byte_offset = 0) {
  return *reinterpret_cast<T*>(static_cast<uint8_t*>(base) + byte_offset);
}

template <class T>
NYBBLE_DEVICE const T& at(const void* base, int64_t byte_offset = 0) {
  return *reinterpret_cast<const T*>(static_cast<const uint8_t*>(base) + byte_offset);
}

/// Over each aligned run of `lanes` lanes, a power of two. Every lane of the wave must call it.
NYBBLE_DEVICE uint32_t wave_max(uint32_t value, int lanes = kWaveSize) {
  for (int distance = 1; distance < lanes; distance *= 2)
    value = greater(value, shuffle_xor(value, distance));
  return value;
}

/// Every lane of the wave must call it.
template <class T>
NYBBLE_DEVICE T wave_sum(T value) {
  NYBBLE_UNROLL
  for (int distance = 1; distance < kWaveSize; distance *= 2) value += shuffle_xor(value, distance);
  return value;
}

/// The same, up to and including this lane.
template <class T>
NYBBLE_DEVICE T wave_running_sum(T value) {
  NYBBLE_UNROLL
  for (int distance = 1; distance < kWaveSize; distance *= 2) {
    const T below = shuffle(value, greater(lane_index() - distance, 0));
    if (lane_index() >= distance) value += below;
  }
  return value;
}

inline bool is_aligned(const void* pointer, size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(pointer) % bytes == 0;
}

}  // namespace nybble::gpu
