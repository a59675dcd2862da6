#pragma once

// The primitives on AMD's GPUs. Included by gpu/primitives.hpp; cuda/primitives.hpp says what each does.
//
// The 8-bit conversions of the hardware are never used: gfx942 would read OCP's bytes as FNUZ.

#include "gpu/platform/hip/builtins.hpp"

namespace nybble::gpu {

/// For kernels alone. One binary serves both sizes, so host code asks Gpu::wave_size.
inline constexpr int kWaveSize = amdgcn::kTarget.wave_size();

/// A kernel whose kThreads depends on kWaveSize must be given `grid.threads`.
template <class Kernel>
void launch(const Kernel& kernel, Grid grid, const Stream& stream) {
  static_assert(sizeof(Kernel) <= 4096 - 256, "the arguments, and the runtime's hidden ones, must fit 4 KiB");
  if (grid.threads == 0) grid.threads = Kernel::kThreads;
  amdgcn::dispatch(kernel, grid, stream);
}

// A stream's kernels never overlap.
NYBBLE_DEVICE void release_successor() {}
NYBBLE_DEVICE void wait_for_predecessor() {}

// Threads.

NYBBLE_DEVICE uint32_t thread_index() { return amdgcn::workitem_id(); }
NYBBLE_DEVICE uint32_t block_index() { return amdgcn::workgroup_id(); }
NYBBLE_DEVICE uint32_t block_threads() { return amdgcn::workgroup_size(); }
NYBBLE_DEVICE uint32_t grid_blocks() { return amdgcn::grid_size() / block_threads(); }

NYBBLE_DEVICE void sync_block() { amdgcn::barrier(); }
/// A block has only the one barrier, so `threads` must be all of it.
NYBBLE_DEVICE void sync_first(int /*threads*/) { sync_block(); }

template <class T>
NYBBLE_DEVICE T shuffle(T value, int lane) {
  auto words = std::bit_cast<std::array<int, sizeof(T) / 4>>(value);
  for (int& word : words) word = amdgcn::ds_bpermute(lane * 4, word);
  return std::bit_cast<T>(words);
}

template <class T>
NYBBLE_DEVICE T shuffle_xor(T value, int distance) {
  return shuffle(value, static_cast<int>(thread_index() % kWaveSize) ^ distance);
}

NYBBLE_DEVICE int count_lanes(bool vote) { return std::popcount(amdgcn::ballot(vote)); }

// Memory.

NYBBLE_DEVICE uint8_t* shared_memory() { return amdgcn::lds(); }
template <class T>
NYBBLE_DEVICE T* in_global(T* pointer) {
  return pointer;
}
NYBBLE_DEVICE void atomic_max(uint32_t* address, uint32_t value) { amdgcn::atomic_umax(address, value); }
NYBBLE_DEVICE void wave_prefetch(const void* /*address*/, int /*bytes*/) {}
NYBBLE_DEVICE void prefetch_line(const void* /*address*/) {}

// Arithmetic.

NYBBLE_DEVICE float fused_multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
NYBBLE_DEVICE float divide_roughly(float a, float b) { return a / b; }
NYBBLE_DEVICE float reciprocal_roughly(float a) { return 1 / a; }
NYBBLE_DEVICE float inverse_root(float a) { return 1 / __builtin_sqrtf(a); }
NYBBLE_DEVICE float absolute(float a) { return __builtin_fabsf(a); }
NYBBLE_DEVICE float minimum(float a, float b) { return __builtin_fminf(a, b); }
NYBBLE_DEVICE float maximum(float a, float b) {
  return __builtin_isunordered(a, b) ? kNan : __builtin_fmaxf(a, b);
}

NYBBLE_DEVICE uint32_t funnel_left(uint32_t high, uint32_t low, int bits) {
  return bits == 0 ? high : high << bits | low >> (32 - bits);
}

NYBBLE_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) { return (a & mask) | (b & ~mask); }

NYBBLE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint32_t digit_pairs = (selector | selector << 8) & 0x00FF00FF;
  return amdgcn::perm(high, low, (digit_pairs | digit_pairs << 4) & 0x07070707);
}

template <int kPair>
NYBBLE_DEVICE uint32_t widen_signed_bytes(uint32_t word) {
  const uint32_t bytes = amdgcn::perm(0, word, 0x04010400 + 0x00020002 * kPair);
  return bytes | (bytes & 0x00800080) * 0x1FE;
}

NYBBLE_DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) { return amdgcn::udot4(a, b, sum); }

NYBBLE_DEVICE uint32_t max_halves(uint32_t a, uint32_t b) {
  return greater(a & 0xFFFF, b & 0xFFFF) | greater(a & 0xFFFF0000, b & 0xFFFF0000);
}

NYBBLE_DEVICE uint32_t broadcast(uint32_t pair, Half half) {
  return amdgcn::perm(0, pair, half == Half::kLow ? 0x01000100 : 0x03020302);
}

template <class T>
NYBBLE_DEVICE uint32_t round_pair(float low, float high) {
  return amdgcn::round_two<T>(low, high);
}

template <class T>
NYBBLE_DEVICE float widen(uint32_t pair, Half half) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return float_of(half == Half::kLow ? pair << 16 : pair & 0xFFFF0000);
  else
    return amdgcn::widen_f16(static_cast<uint16_t>(half == Half::kLow ? pair : pair >> 16));
}

/// There is no arithmetic on bfloat16, so it passes through float32, which can move a near tie.
template <class T>
NYBBLE_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto one = [&](Half half) {
      return fused_multiply_add(widen<T>(a, half), widen<T>(b, half), widen<T>(c, half));
    };
    return round_pair<T>(one(Half::kLow), one(Half::kHigh));
  } else {
    return amdgcn::pk_fma_f16(a, b, c);
  }
}

template <class T>
NYBBLE_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return multiply_add_pairs<T>(a, b, 0x80008000);
}

template <class T>
NYBBLE_DEVICE uint32_t scale_pairs(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const auto one = [&](Half half) { return bits_of(widen<T>(a, half) * widen<T>(b, half)); };
    return amdgcn::perm(one(Half::kHigh), one(Half::kLow), 0x07060302);
  } else {
    return multiply_pairs<T>(a, b);
  }
}

template <class Element>
NYBBLE_DEVICE uint32_t saturate_two(float low, float high) {
  return Element::saturate(low) | Element::saturate(high) << 8;
}

}  // namespace nybble::gpu
