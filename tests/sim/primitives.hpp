#pragma once

// CUDA's primitives in the simulator. gpu/platform/cuda/primitives.hpp says what each does.

#include <cmath>
#include <cstring>

#include "gpu/generations.hpp"
#include "sim/waves.hpp"

#define NYBBLE_DEVICE inline
#define NYBBLE_DEVICE_COLD inline
#define NYBBLE_UNROLL
#define NYBBLE_NO_UNROLL

namespace nybble::sim {

void copy_async(void* to, const void* from);
void wait_for_copies(int pending);
gpu::Chunk load_matrices(const void* row, bool transposed);
void mma_16x8x16(float* d, const gpu::Chunk& a, uint32_t b0, uint32_t b1, DType dtype);
void mma_16x8x32(void* d, const gpu::Chunk& a, uint32_t b0, uint32_t b1, DType dtype);

}  // namespace nybble::sim

namespace nybble::gpu {

inline constexpr int kWaveSize = 32;

template <class Kernel>
void launch(const Kernel& kernel, Grid grid, const Stream& stream) {
  if (grid.threads == 0) grid.threads = Kernel::kThreads;
  if (!is_compiled_for<Kernel>(stream.gpu().code)) throw Error("simulator: the GPU lacks this kernel");
  sim::launch(grid, Kernel::kThreads, stream, std::cref(kernel));
}

inline void release_successor() {}
inline void wait_for_predecessor() { sim::current->follows_predecessor = true; }

inline uint32_t thread_index() { return sim::current->index; }
inline uint32_t block_index() { return sim::current->block->index; }
inline uint32_t block_threads() { return sim::cluster.grid.threads; }
inline uint32_t grid_blocks() { return static_cast<uint32_t>(sim::cluster.grid.blocks); }

inline void sync_block() { sim::current->block->meeting.arrive("the rest of its block"); }
inline void sync_first(int threads) {
  sim::Meeting& meeting = sim::current->block->first_threads;
  if (meeting.members == 0) meeting = {threads, threads};
  meeting.arrive("the first threads of its block");
}
inline void sync_wave() {
  sim::together(nullptr, [](std::span<void* const>) {});
}

template <class T>
T shuffle(T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = sim::exchange(bits, lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T shuffle_xor(T value, int distance) {
  return shuffle(value, sim::current->lane ^ distance);
}

inline int count_lanes(bool vote) { return std::popcount(sim::ballot(vote)); }

inline uint8_t* shared_memory() { return sim::current->block->shared; }
inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const uint8_t*>(pointer) - shared_memory());
}

template <class T>
T* in_global(T* pointer) {
  return pointer;
}
template <class T>
T* rows_after(T* first, uint32_t rows, uint32_t row_bytes) {
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(first) + uint64_t{rows} * row_bytes);
}
inline void atomic_max(uint32_t* address, uint32_t value) { *address = greater(*address, value); }

inline void raise_flag(uint64_t* flag, uint64_t value) { *flag = value; }

/// Clusters run one after another, so a flag that is down stays down.
inline void await_flag(const uint64_t* flag, uint64_t value) {
  if (*flag != value) sim::fault("a flag is awaited that no earlier block has raised");
}

inline void wave_prefetch(const void* address, int bytes) {
  if (reinterpret_cast<std::uintptr_t>(address) % 16 != 0 || bytes % 16 != 0)
    sim::fault("misaligned prefetch");
  sync_wave();
}

inline void prefetch_line(const void* /*address*/) {}

inline bool copies_are_async() { return has_async_copies(sim::cluster.code); }

inline uint64_t cache_policy(bool /*read_once*/) { return 0; }
inline const uint8_t* with_policy(const uint8_t* pointer, uint64_t /*policy*/) { return pointer; }

/// Weights need not wait for the previous kernel.
template <class Read>
void read_early(Read read) {
  const bool follows = std::exchange(sim::current->follows_predecessor, true);
  read();
  sim::current->follows_predecessor = follows;
}

inline Chunk load_weights_once(const void* address, uint64_t /*policy*/) {
  read_early([&] { sim::check_global(address, sizeof(Chunk)); });
  return *static_cast<const Chunk*>(address);
}

inline void copy_async(void* to, const void* from) { sim::copy_async(to, from); }
inline void copy_async_or_zero(void* to, const void* from, bool exists) {
  sim::copy_async(to, exists ? from : nullptr);
}
inline void copy_weights_async(void* to, const void* from) {
  read_early([&] { sim::copy_async(to, from); });
}
inline void commit_copies() { sim::current->copies.commit(); }

template <int kPending>
void wait_for_copies() {
  sim::wait_for_copies(kPending);
}

inline Chunk load_matrices(const void* row) { return sim::load_matrices(row, false); }
inline Chunk load_transposed_matrices(const void* row) { return sim::load_matrices(row, true); }

template <class T>
void mma_16x8x16(float* d, const Chunk& a, uint32_t b0, uint32_t b1) {
  sim::mma_16x8x16(d, a, b0, b1, sim::kDTypeOf<T>);
}

template <class Sum>
void mma_16x8x32(Sum* d, const Chunk& a, uint32_t b0, uint32_t b1) {
  sim::mma_16x8x32(d, a, b0, b1, std::is_same_v<Sum, int> ? DType::kInt8 : DType::kFloat8E4M3);
}

inline float fused_multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
inline float divide_roughly(float a, float b) { return a / b; }
inline float reciprocal_roughly(float a) { return 1 / a; }
inline float power_of_two_roughly(float a) { return std::exp2(a); }
inline float inverse_root(float a) { return 1 / std::sqrt(a); }
inline float absolute(float a) { return std::abs(a); }
inline float maximum(float a, float b) { return std::isnan(a) || std::isnan(b) ? kNan : std::fmax(a, b); }
inline float minimum(float a, float b) { return std::fmin(a, b); }

inline uint32_t funnel_left(uint32_t high, uint32_t low, int bits) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) << bits % 32 >> 32);
}

inline uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) { return (a & mask) | (b & ~mask); }

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i)
    result |= static_cast<uint32_t>((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 0xFF)
              << 8 * i;
  return result;
}

template <int kPair>
uint32_t widen_signed_bytes(uint32_t word) {
  const auto widened = [&](int byte) -> uint32_t {
    return static_cast<uint16_t>(static_cast<int8_t>(word >> 8 * byte));
  };
  return widened(2 * kPair) | widened(2 * kPair + 1) << 16;
}

using sim::dot_bytes;

inline uint32_t distance_of_bytes(uint32_t a, uint32_t b) {
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8)
    result |= static_cast<uint32_t>(
                  std::abs(static_cast<int>(a >> shift & 0xFF) - static_cast<int>(b >> shift & 0xFF)))
              << shift;
  return result;
}

inline uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t digits) {
  if ((digits & 0x8888) != 0) sim::fault("a byte is looked up by a digit whose top bit is set");
  return permute_bytes(low, high, digits);
}

inline uint32_t max_halves(uint32_t a, uint32_t b) {
  return greater(a & 0xFFFF, b & 0xFFFF) | greater(a >> 16, b >> 16) << 16;
}

inline uint32_t broadcast(uint32_t pair, Half half) {
  return (half == Half::kLow ? pair & 0xFFFF : pair >> 16) * 0x10001;
}

template <class T>
uint32_t round_pair(float low, float high) {
  return T::encode(low) | T::encode(high) << 16;
}

template <class T>
float widen(uint32_t pair, Half half) {
  return T::decode(half == Half::kLow ? pair & 0xFFFF : pair >> 16);
}

/// The product is exact in float32. The sum passes through it, which can move a near tie.
template <class T>
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto one = [&](Half half) { return widen<T>(a, half) * widen<T>(b, half) + widen<T>(c, half); };
  return round_pair<T>(one(Half::kLow), one(Half::kHigh));
}

template <class T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const auto one = [&](Half half) { return widen<T>(a, half) * widen<T>(b, half); };
  return round_pair<T>(one(Half::kLow), one(Half::kHigh));
}

template <class T>
uint32_t scale_pairs(uint32_t a, uint32_t b) {
  return multiply_pairs<T>(a, b);
}

template <class Element>
uint32_t saturate_two(float low, float high) {
  return Element::saturate(low) | Element::saturate(high) << 8;
}

}  // namespace nybble::gpu
