#pragma once

// Barriers in shared memory, bulk copies and clusters: sm_90 and later.

#include <cuda.h>

#include "gpu/primitives.hpp"

namespace nybble::gpu {

/// True in one lane of a converged warp.
NYBBLE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
NYBBLE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
NYBBLE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

#define NYBBLE_SPECIAL_REGISTER(function, name)   \
  NYBBLE_DEVICE int function() {                  \
    int value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    return value;                                 \
  }
NYBBLE_SPECIAL_REGISTER(cluster_rank, "cluster_ctarank")
NYBBLE_SPECIAL_REGISTER(cluster_index, "clusterid.x")
NYBBLE_SPECIAL_REGISTER(grid_clusters, "nclusterid.x")
#undef NYBBLE_SPECIAL_REGISTER

/// The same place in the shared memory of the cluster's block `rank`.
NYBBLE_DEVICE uint32_t in_block(const void* pointer, int rank) {
  uint32_t shared = shared_address(pointer);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(shared) : "r"(rank));
  return shared;
}

/// Waits for the cluster's threads that have not exited. Of memory, it publishes only new barriers.
NYBBLE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

/// A phase ends when all arrivals are in and all expected bytes have landed.
struct Barrier {
  uint64_t state;

  NYBBLE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }

  /// Between init() and the block's or the cluster's next barrier.
  static NYBBLE_DEVICE void publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

  NYBBLE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  /// If `arrives`, one lane does so at the same barrier of the cluster's block `rank`. It publishes no
  /// memory. The whole warp calls it, and does not branch.
  NYBBLE_DEVICE void arrive_in(int rank, bool arrives) {
    asm volatile(
        "{.reg .pred p; elect.sync _|p, 0xFFFFFFFF; setp.ne.and.u32 p, %1, 0, p; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(in_block(this, rank)),
        "r"(uint32_t{arrives})
        : "memory");
  }

  NYBBLE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  /// Until the phase of this parity has ended. On a new barrier, parity 1 has.
  NYBBLE_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

/// Addresses and `bytes` are multiples of 16.
NYBBLE_DEVICE void bulk_copy(void* to, const void* from, int bytes, Barrier& done, uint64_t policy) {
#if __CUDA_ARCH__ >= 1200  // where a copy that could reach another block compiles to a call
#define NYBBLE_BULK_TARGET "shared::cta"
#else
#define NYBBLE_BULK_TARGET "shared::cluster"
#endif
  asm volatile("cp.async.bulk." NYBBLE_BULK_TARGET
               ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(policy)
               : "memory");
#undef NYBBLE_BULK_TARGET
}

/// The same, but it need not wait for the previous kernel.
NYBBLE_DEVICE void bulk_copy_weights(void* to, const void* from, int bytes, Barrier& done, uint64_t policy) {
  bulk_copy(to, from, bytes, done, policy);
}

NYBBLE_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

/// The map's box at (row, col). What lies outside the tensor arrives as zeros.
NYBBLE_DEVICE void copy_box(void* to, const CUtensorMap& map, int row, int col, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], "
      "[%4];" ::"r"(shared_address(to)),
      "l"(&map), "r"(col), "r"(row), "r"(shared_address(&done))
      : "memory");
}

/// The same, to that place in both blocks of a cluster of two. Each one's barrier counts it.
NYBBLE_DEVICE void copy_box_to_both(void* to, const CUtensorMap& map, int row, int col, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], "
      "[%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(col), "r"(row), "r"(shared_address(&done)), "h"(uint16_t{3})
      : "memory");
}

/// Four floats to block `rank`, `offset` bytes after `to`. They count as 16 bytes on its barrier.
NYBBLE_DEVICE void send(void* to, int offset, const float* four, Barrier& done, int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
          in_block(to, rank) + offset),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(in_block(&done, rank))
      : "memory");
}

/// Rows of 8- or 16-bit numbers, in boxes of `box_rows` x `box_bytes`, 128 or 64, under the swizzle of that
/// width.
CUtensorMap swizzled_tensor_map(const Rows& matrix, int64_t rows, int64_t cols, int box_rows,
                                int box_bytes = 128);

}  // namespace nybble::gpu
