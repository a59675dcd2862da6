#pragma once

// Stands in for the header of the same name under src/, which says what each function does.

#include "gpu/primitives.hpp"

struct CUtensorMap {
  nybble::Rows matrix;
  std::int64_t rows;
  std::int64_t cols;
  int box_rows;
  int box_bytes;
};

namespace nybble::gpu {

inline bool elect_one() {
  sync_wave();
  return lane_index() == 0;
}

template <int kRegisters>
void shrink_registers() {}
template <int kRegisters>
void grow_registers() {}

inline int cluster_rank() { return sim::current->block->rank; }
inline int cluster_index() { return static_cast<int>(block_index()) / sim::cluster.grid.cluster; }
inline int grid_clusters() { return static_cast<int>(grid_blocks()) / sim::cluster.grid.cluster; }
inline void sync_cluster() { sim::cluster.meeting.arrive("the rest of its cluster"); }

struct Barrier {
  uint64_t state;  ///< Unused: the block keeps it, by this address.

  void init(int arrivals) const;
  static void publish() {}
  void arrive() const;
  void arrive_in(int rank, bool arrives) const;
  void arrive_expecting(int bytes) const;
  void wait(uint32_t parity) const;
};

inline void prefetch_tensor_map(const CUtensorMap& /*map*/) {}
void bulk_copy(void* to, const void* from, int bytes, Barrier& done, uint64_t policy);
inline void bulk_copy_weights(void* to, const void* from, int bytes, Barrier& done, uint64_t policy) {
  read_early([&] { bulk_copy(to, from, bytes, done, policy); });
}
void copy_box(void* to, const CUtensorMap& map, int row, int col, Barrier& done);
void copy_box_to_both(void* to, const CUtensorMap& map, int row, int col, Barrier& done);
void send(void* to, int offset, const float* four, Barrier& done, int rank);

CUtensorMap swizzled_tensor_map(const Rows& matrix, int64_t rows, int64_t cols, int box_rows,
                                int box_bytes = 128);

}  // namespace nybble::gpu
