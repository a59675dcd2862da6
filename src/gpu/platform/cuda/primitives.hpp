#pragma once

// The primitives on CUDA, for sm_75 and later. Included by gpu/primitives.hpp.

#include <atomic>
#include <type_traits>

#include "gpu/generations.hpp"

#define NYBBLE_DEVICE __device__ __forceinline__
#define NYBBLE_DEVICE_COLD __device__ __noinline__ inline
#define NYBBLE_UNROLL _Pragma("unroll")
#define NYBBLE_NO_UNROLL _Pragma("unroll 1")

namespace nybble::gpu {

inline constexpr int kWaveSize = 32;

// Launching.

#ifndef NYBBLE_HOST_CODE_ONLY  // See driver_only/prelude.hpp.

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kBlocksPerMultiprocessor)
    entry(const __grid_constant__ Kernel kernel) {
  if constexpr (is_compiled_for<Kernel>(device::compile_target()))
    kernel();
  else
    __trap();
}

/// What CUDA's runtime knows a kernel by.
template <class Kernel>
const void* function_of() {
  return reinterpret_cast<const void*>(&entry<Kernel>);
}

#endif

/// By device: one more than the id of the latest context in which a function's shared memory limit was
/// raised.
using ConfiguredContexts = std::array<std::atomic<uint64_t>, 16>;

void launch_function(const void* function, const void* argument, const Grid& grid, const Stream& stream,
                     ConfiguredContexts& configured);

template <class Kernel>
void launch(const Kernel& kernel, Grid grid, const Stream& stream) {
  static ConfiguredContexts configured;
  if (grid.threads == 0) grid.threads = Kernel::kThreads;
  launch_function(function_of<Kernel>(), &kernel, grid, stream, configured);
}

/// Lets the stream's next kernel start, if it was launched to overlap.
NYBBLE_DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Returns once the stream's earlier kernels have ended and their writes are visible.
NYBBLE_DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Threads.

NYBBLE_DEVICE uint32_t thread_index() { return threadIdx.x; }
NYBBLE_DEVICE uint32_t block_index() { return blockIdx.x; }
NYBBLE_DEVICE uint32_t block_threads() { return blockDim.x; }
NYBBLE_DEVICE uint32_t grid_blocks() { return gridDim.x; }

NYBBLE_DEVICE void sync_block() { __syncthreads(); }
NYBBLE_DEVICE void sync_wave() { __syncwarp(); }
/// Among the block's first `threads` threads, a whole number of waves.
NYBBLE_DEVICE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }

template <class T>
NYBBLE_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <class T>
NYBBLE_DEVICE T shuffle_xor(T value, int distance) {
  return __shfl_xor_sync(~0U, value, distance);
}

/// How many lanes pass `true`.
NYBBLE_DEVICE int count_lanes(bool vote) { return __popc(__ballot_sync(~0U, vote)); }

// Memory.

NYBBLE_DEVICE uint8_t* shared_memory() {
  extern __shared__ __align__(1024) uint8_t memory[];
  return memory;
}

NYBBLE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Tells the compiler that a pointer is to global memory, which it cannot see of one that a kernel picks at
/// run time.
template <class T>
NYBBLE_DEVICE T* in_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

/// In global memory. It is one instruction, and stays where it is written. Left to itself, the compiler takes
/// three, and puts them behind a branch if the place may go unused.
template <class T>
NYBBLE_DEVICE T* rows_after(T* first, uint32_t rows, uint32_t row_bytes) {
  void* place;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;" : "=l"(place) : "r"(row_bytes), "r"(rows), "l"(first));
  return static_cast<T*>(in_global(place));
}

NYBBLE_DEVICE void atomic_max(uint32_t* address, uint32_t value) { atomicMax(address, value); }

/// Makes this thread's earlier writes, and those that it has synchronized with, visible to whoever awaits
/// the flag.
NYBBLE_DEVICE void raise_flag(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

/// Only its last load acquires, since each one that does empties the multiprocessor's L1 cache.
NYBBLE_DEVICE void await_flag(const uint64_t* flag, uint64_t value) {
  asm volatile(
      "{.reg .pred p; .reg .u64 seen; again: ld.relaxed.gpu.global.u64 seen, [%0]; setp.ne.u64 p, seen, %1; "
      "@p bra again; ld.acquire.gpu.global.u64 seen, [%0];}" ::"l"(flag),
      "l"(value)
      : "memory");
}

/// Hints that a range aligned to 16 bytes will be read. Every lane calls it with the same arguments.
NYBBLE_DEVICE void wave_prefetch([[maybe_unused]] const void* address, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; @p cp.async.bulk.prefetch.L2.global [%0], %1;}" ::"l"(
          address),
      "r"(bytes));
#endif
}

/// Hints that the line of 128 bytes around an address will be read.
NYBBLE_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// Where this is false, copies have ended when they return, so a kernel gains nothing from a ring of stages.
NYBBLE_DEVICE constexpr bool copies_are_async() { return has_async_copies(device::compile_target()); }

#if __CUDA_ARCH__ >= 800

/// An L2 policy. Data that is read once should not push out data that is not.
NYBBLE_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t policy;
  if (read_once)
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

/// A pointer to global memory whose plain loads follow a policy.
NYBBLE_DEVICE const uint8_t* with_policy(const uint8_t* pointer, uint64_t policy) {
  return static_cast<const uint8_t*>(__nv_associate_access_property(pointer, policy));
}

/// From global memory, without taking room in L1. The simulator lets it run before the previous kernel has
/// ended.
NYBBLE_DEVICE Chunk load_weights_once(const void* address, uint64_t policy) {
  Chunk c;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "l"(address), "l"(policy));
  return c;
}

/// Starts to copy a chunk from global to shared memory.
NYBBLE_DEVICE void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

/// The same, but unless it `exists`, nothing is read and zeros arrive.
NYBBLE_DEVICE void copy_async_or_zero(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}

/// Closes a group of this thread's copies.
NYBBLE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `kPending` of this thread's groups are unfinished.
template <int kPending>
NYBBLE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

#else  // Turing has no policies, and copies through registers.

NYBBLE_DEVICE uint64_t cache_policy(bool /*read_once*/) { return 0; }
NYBBLE_DEVICE const uint8_t* with_policy(const uint8_t* pointer, uint64_t /*policy*/) {
  return in_global(pointer);
}

NYBBLE_DEVICE Chunk load_weights_once(const void* address, uint64_t /*policy*/) {
  Chunk c;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "l"(address));
  return c;
}

NYBBLE_DEVICE void copy_async_or_zero(void* to, const void* from, bool exists) {
  *static_cast<Chunk*>(to) = exists ? *in_global(static_cast<const Chunk*>(from)) : Chunk{};
}

NYBBLE_DEVICE void copy_async(void* to, const void* from) { copy_async_or_zero(to, from, true); }
NYBBLE_DEVICE void commit_copies() {}
template <int kPending>
NYBBLE_DEVICE void wait_for_copies() {}

#endif

/// copy_async() of weights, which the simulator lets start before the previous kernel has ended. It sets no
/// cache policy: with one, CUDA 13.0 can emit an illegal instruction.
NYBBLE_DEVICE void copy_weights_async(void* to, const void* from) { copy_async(to, from); }

/// Four 8 x 8 matrices of 16-bit numbers. Lane l names row l % 8 of matrix l / 8, and receives columns
/// 2 * (l % 4) and the next of row l / 4 of each.
NYBBLE_DEVICE Chunk load_matrices(const void* row) {
  Chunk c;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "r"(shared_address(row))
               : "memory");
  return c;
}

/// The same, but each matrix arrives transposed.
NYBBLE_DEVICE Chunk load_transposed_matrices(const void* row) {
  Chunk c;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(c.word[0]), "=r"(c.word[1]), "=r"(c.word[2]), "=r"(c.word[3])
               : "r"(shared_address(row))
               : "memory");
  return c;
}

// Arithmetic. `T` is BFloat16 or Float16, and a pair is two of them in one register.

NYBBLE_DEVICE float fused_multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
/// To two units in the last place, and without the call that exact division makes.
NYBBLE_DEVICE float divide_roughly(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// To about two units in the last place, as is the next. Subnormals count as zero.
NYBBLE_DEVICE float reciprocal_roughly(float a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

NYBBLE_DEVICE float power_of_two_roughly(float a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}

NYBBLE_DEVICE float inverse_root(float a) { return rsqrtf(a); }

NYBBLE_DEVICE float absolute(float a) { return fabsf(a); }
/// NaN if either is.
NYBBLE_DEVICE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return is_nan(a) || is_nan(b) ? kNan : fmaxf(a, b);
#endif
}
NYBBLE_DEVICE float minimum(float a, float b) { return fminf(a, b); }

/// The upper word of `high:low` shifted left.
NYBBLE_DEVICE uint32_t funnel_left(uint32_t high, uint32_t low, int bits) {
  return __funnelshift_l(low, high, bits);
}

/// Bits of `a` where `mask` is set, else of `b`.
NYBBLE_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xCA;" : "=r"(result) : "r"(mask), "r"(a), "r"(b));
  return result;
}

/// Each hexadecimal digit of the selector names a byte of `high:low`.
NYBBLE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

/// Bytes `2 * kPair` and the next, each sign-extended to 16 bits.
template <int kPair>
NYBBLE_DEVICE uint32_t widen_signed_bytes(uint32_t word) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "n"(0x9180 + 0x2222 * kPair));
  return result;
}

/// `sum` plus the products of the unsigned bytes of `a` and `b`.
NYBBLE_DEVICE uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) { return __dp4a(a, b, sum); }

/// Of unsigned bytes: the magnitudes of their differences.
NYBBLE_DEVICE uint32_t distance_of_bytes(uint32_t a, uint32_t b) { return __vabsdiffu4(a, b); }

/// permute_bytes() as a table of eight bytes. The top bit of each of the four digits must be clear, which
/// spares the instruction that clears it.
NYBBLE_DEVICE uint32_t look_up_bytes(uint32_t low, uint32_t high, uint32_t digits) {
  asm("prmt.b32 %0, %1, %2, %0;" : "+r"(digits) : "r"(low), "r"(high));
  return digits;
}

/// Of unsigned 16-bit halves.
NYBBLE_DEVICE uint32_t max_halves(uint32_t a, uint32_t b) { return __vmaxu2(a, b); }

/// One half, in both. It costs nothing as the operand of a pair multiply.
NYBBLE_DEVICE uint32_t broadcast(uint32_t pair, Half half) {
  uint32_t result;
  if (half == Half::kLow) {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(result) : "r"(pair));
  } else {
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(result) : "r"(pair));
  }
  return result;
}

template <class T>
NYBBLE_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  if constexpr (std::is_same_v<T, BFloat16>) {
    pair = T::encode(low) | T::encode(high) << 16;
  } else {
    asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(low), "f"(high));
  }
#endif
  return pair;
}

template <class T>
NYBBLE_DEVICE float widen(uint32_t pair, Half half) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return float_of(half == Half::kLow ? pair << 16 : pair & 0xFFFF0000);
  } else {
    float result;
    asm("cvt.f32.f16 %0, %1;"
        : "=f"(result)
        : "h"(static_cast<uint16_t>(half == Half::kLow ? pair : pair >> 16)));
    return result;
  }
}

/// Rounds once, and keeps subnormals. Turing has it for Float16 alone.
template <class T>
NYBBLE_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

template <class T>
NYBBLE_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }
#endif
  return multiply_add_pairs<T>(a, b, 0x80008000);
}

/// multiply_pairs() where the products need no rounding.
template <class T>
NYBBLE_DEVICE uint32_t scale_pairs(uint32_t a, uint32_t b) {
  return multiply_pairs<T>(a, b);
}

/// `Element::saturate` of two numbers, in two bytes. `Element` is E4M3 or E5M2.
template <class Element>
NYBBLE_DEVICE uint32_t saturate_two(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t codes;
  if constexpr (std::is_same_v<Element, E4M3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  }
  return codes;
#else
  return Element::saturate(low) | Element::saturate(high) << 8;
#endif
}

/// d[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, word i of `a` is row
/// g + 8 * (i % 2), columns 2t + 8 * (i / 2) and the next; `b0` and `b1` are column g, rows 2t and 2t + 8
/// and the next of each; d[i] is row g + 8 * (i / 2), column 2t + i % 2.
template <class T>
NYBBLE_DEVICE void mma_16x8x16(float* d, const Chunk& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define NYBBLE_MMA(type)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, BFloat16>) {
    NYBBLE_MMA("bf16");
  } else {
    NYBBLE_MMA("f16");
  }
#undef NYBBLE_MMA
#else
  static_assert(tensor_cores_take<T>(device::compile_target()));
  NYBBLE_UNROLL
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.word[2 * half]), "r"(a.word[2 * half + 1]), "r"(half == 0 ? b0 : b1));
  }
#endif
}

/// The same for 32 bytes of K: every word holds four columns, from 4t on, and the later words lie 16 columns
/// further. Bytes are E4M3 here, which needs sm_89, and int8 in the next.
NYBBLE_DEVICE void mma_16x8x32([[maybe_unused]] float* d, [[maybe_unused]] const Chunk& a,
                               [[maybe_unused]] uint32_t b0, [[maybe_unused]] uint32_t b1) {
#define NYBBLE_MMA(types, c)                                             \
  asm("mma.sync.aligned.m16n8k32.row.col." types                         \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : c(d[0]), c(d[1]), c(d[2]), c(d[3])                               \
      : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 890
  NYBBLE_MMA("f32.e4m3.e4m3.f32", "+f");
#else
  __trap();
#endif
}

NYBBLE_DEVICE void mma_16x8x32(int* d, const Chunk& a, uint32_t b0, uint32_t b1) {
  NYBBLE_MMA("s32.s8.s8.s32", "+r");
#undef NYBBLE_MMA
}

}  // namespace nybble::gpu
