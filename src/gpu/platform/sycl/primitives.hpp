#pragma once

// The primitives of the portable kernels in SYCL, for Intel's GPUs. Included by gpu/primitives.hpp;
// cuda/primitives.hpp says what each does. A block is a work-group, and a wave is a sub-group.
//
// There is no way to wait for another block, since nothing promises that it runs meanwhile. Nor does anything
// here need an optional aspect of the device, such as fp64 or fp16.

#include <cstring>
#include <sycl/ext/oneapi/work_group_static.hpp>

#include "gpu/platform/sycl/queue.hpp"

#define NYBBLE_DEVICE __attribute__((always_inline)) inline
// A call is not forced: on some GPUs, the driver's compiler mishandles those in sub-groups of 32.
#define NYBBLE_DEVICE_COLD inline
#define NYBBLE_UNROLL _Pragma("unroll")
#define NYBBLE_NO_UNROLL _Pragma("nounroll")

namespace nybble::gpu {

// Launching.

/// Intel's GPUs take 2 KiB of arguments, and the launch adds a few of its own.
inline constexpr size_t kMaxKernelBytes = 1920;

using LocalPointer = sycl::decorated_local_ptr<Chunk>::pointer;

/// SYCL gives dynamic local memory to a kernel's entry alone, which leaves its address here. The extension
/// that would do so, work_group_scratch_memory, is refused by graphs.
static sycl::ext::oneapi::experimental::work_group_static<LocalPointer> local_memory;

template <class Kernel>
struct Entry {
  Kernel kernel;
  sycl::local_accessor<Chunk> memory;

  [[sycl::reqd_sub_group_size(kWaveSize)]] void operator()(sycl::nd_item<1> /*item*/) const {
    local_memory = memory.template get_multi_ptr<sycl::access::decorated::yes>().get();
    kernel();
  }
};

template <class Kernel>
void enqueue(const Kernel& kernel, const Grid& grid, sycl::queue& queue) {
  static_assert(sizeof(Kernel) <= kMaxKernelBytes);
  const auto threads = static_cast<size_t>(grid.threads);
  const size_t chunks = greater<size_t>(ceil_div(grid.shared_bytes, sizeof(Chunk)), 1);
  checked("launch a kernel", [&] {
    queue.submit([&](sycl::handler& handler) {
      handler.parallel_for(sycl::nd_range<1>(grid.blocks * threads, threads),
                           Entry<Kernel>{kernel, {chunks, handler}});
    });
  });
}

/// Carries a piece of a kernel that is too large to be an argument. Unlike a copy from the host, a launch
/// needs nothing kept alive, and a graph can hold it.
struct WritePiece {
  using Piece = std::array<uint64_t, kMaxKernelBytes / sizeof(uint64_t) - 2>;

  Piece piece;
  Piece* to;

  NYBBLE_DEVICE void operator()() const { *to = piece; }
};

template <class Kernel>
struct InMemory {
  const Kernel* kernel;

  NYBBLE_DEVICE void operator()() const { (*kernel)(); }
};

template <class Kernel>
void launch(const Kernel& kernel, Grid grid, const Stream& stream) {
  if (grid.threads == 0) grid.threads = Kernel::kThreads;
  sycl::queue& queue = queue_of(stream);
  if constexpr (sizeof(Kernel) <= kMaxKernelBytes) {
    enqueue(kernel, grid, queue);
  } else {
    using Piece = WritePiece::Piece;
    std::array<Piece, ceil_div(sizeof(Kernel), sizeof(Piece))> pieces{};
    std::memcpy(pieces.data(), &kernel, sizeof(Kernel));
    const std::shared_ptr<void> memory = stream.scratch(sizeof(pieces));
    auto* to = static_cast<Piece*>(memory.get());
    for (const Piece& piece : pieces) enqueue(WritePiece{piece, to++}, {.threads = 1}, queue);
    enqueue(InMemory<Kernel>{static_cast<const Kernel*>(memory.get())}, grid, queue);
  }
}

// A queue's kernels never overlap.
NYBBLE_DEVICE void release_successor() {}
NYBBLE_DEVICE void wait_for_predecessor() {}

// Threads.

NYBBLE_DEVICE sycl::nd_item<1> own_item() { return sycl::ext::oneapi::this_work_item::get_nd_item<1>(); }

NYBBLE_DEVICE uint32_t thread_index() { return own_item().get_local_id(0); }
NYBBLE_DEVICE uint32_t block_index() { return own_item().get_group(0); }
NYBBLE_DEVICE uint32_t block_threads() { return own_item().get_local_range(0); }
NYBBLE_DEVICE uint32_t grid_blocks() { return own_item().get_group_range(0); }

NYBBLE_DEVICE void sync_block() { sycl::group_barrier(own_item().get_group()); }

template <class T>
NYBBLE_DEVICE T shuffle(T value, int lane) {
  auto words = std::bit_cast<std::array<uint32_t, sizeof(T) / 4>>(value);
  for (uint32_t& word : words) word = sycl::select_from_group(own_item().get_sub_group(), word, lane);
  return std::bit_cast<T>(words);
}

template <class T>
NYBBLE_DEVICE T shuffle_xor(T value, int distance) {
  return shuffle(value, static_cast<int>(thread_index() % kWaveSize) ^ distance);
}

NYBBLE_DEVICE int count_lanes(bool vote) {
  return sycl::reduce_over_group(own_item().get_sub_group(), vote ? 1 : 0, sycl::plus<int>());
}

// Memory.

NYBBLE_DEVICE uint8_t* shared_memory() {
  Chunk* chunks = static_cast<LocalPointer&>(local_memory);
  return reinterpret_cast<uint8_t*>(chunks);
}

template <class T>
NYBBLE_DEVICE T* in_global(T* pointer) {
  return pointer;
}

NYBBLE_DEVICE void atomic_max(uint32_t* address, uint32_t value) {
  using Atomic = sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                  sycl::access::address_space::global_space>;
  Atomic(*address).fetch_max(value);
}

NYBBLE_DEVICE void wave_prefetch(const void* /*address*/, int /*bytes*/) {}
NYBBLE_DEVICE void prefetch_line(const void* /*address*/) {}

// Arithmetic.

NYBBLE_DEVICE float fused_multiply_add(float a, float b, float c) { return sycl::fma(a, b, c); }
NYBBLE_DEVICE float divide_roughly(float a, float b) { return a / b; }
NYBBLE_DEVICE float inverse_root(float a) { return sycl::rsqrt(a); }
NYBBLE_DEVICE float absolute(float a) { return sycl::fabs(a); }
NYBBLE_DEVICE float minimum(float a, float b) { return sycl::fmin(a, b); }
NYBBLE_DEVICE float maximum(float a, float b) { return sycl::isunordered(a, b) ? kNan : sycl::fmax(a, b); }

NYBBLE_DEVICE uint32_t funnel_left(uint32_t high, uint32_t low, int bits) {
  return bits == 0 ? high : high << bits | low >> (32 - bits);
}

NYBBLE_DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) { return (a & mask) | (b & ~mask); }

NYBBLE_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result = 0;
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t digit = selector >> 4 * i;
    result |= (((digit & 4) == 0 ? low : high) >> digit % 4 * 8 & 0xFF) << 8 * i;
  }
  return result;
}

template <class T>
NYBBLE_DEVICE uint32_t round_pair(float low, float high) {
  return T::encode(low) | T::encode(high) << 16;
}

template <class T>
NYBBLE_DEVICE float widen(uint32_t pair, Half half) {
  return T::decode(half == Half::kLow ? pair & 0xFFFF : pair >> 16);
}

template <class Element>
NYBBLE_DEVICE uint32_t saturate_two(float low, float high) {
  return Element::saturate(low) | Element::saturate(high) << 8;
}

}  // namespace nybble::gpu
