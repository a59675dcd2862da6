// Hopper's barriers, bulk copies and clusters.

#include <algorithm>

#include "core/fail.hpp"
#include "gpu/hopper/async.hpp"
#include "gpu/hopper/wgmma.hpp"

namespace nybble::gpu {
namespace {

using sim::Block;
using sim::fault;
using sim::PhaseBarrier;

constexpr int kBoxRowBytes = 128;

Block& block_of(int rank) {
  if (rank < 0 || rank >= sim::cluster.grid.cluster) fault(text("a cluster has no block {}", rank));
  return sim::cluster.blocks[rank];
}

PhaseBarrier& state_of(uint32_t address, int rank) {
  Block& block = block_of(rank);
  sim::checked_shared(block, address & ~15U, sizeof(Barrier));
  const auto found = block.barriers.find(address);
  if (found == block.barriers.end()) fault("a barrier is used before it is initialized");
  return found->second;
}

void update(PhaseBarrier& barrier, int arrivals, int bytes) {
  barrier.missing -= arrivals;
  barrier.missing_bytes -= bytes;
  if (barrier.missing < 0) fault("a barrier has more arrivals than its phase expects");
  if (barrier.missing > 0 || barrier.missing_bytes != 0) return;
  barrier.missing = barrier.arrivals;
  barrier.phase ^= 1;
  barrier.sleepers.wake_all();
}

void deliver(std::vector<uint8_t> data, const void* target, const Barrier& barrier, int rank) {
  const uint32_t to = shared_address(target);
  const uint32_t done = shared_address(&barrier);
  const int bytes = static_cast<int>(data.size());
  state_of(done, rank);
  std::fill_n(sim::checked_shared(block_of(rank), to, bytes), bytes, sim::kPoison);
  sim::cluster.in_flight.emplace_back([=, data = std::move(data)] {
    std::ranges::copy(data, sim::checked_shared(block_of(rank), to, bytes));
    std::ranges::copy(data, block_of(rank).asynchronous_view() + to);
    update(state_of(done, rank), 0, bytes);
  });
}

std::vector<uint8_t> read_box(const void* target, const CUtensorMap& map, int first_row, int col) {
  const uint32_t to = shared_address(target);
  if (to % kBoxRowBytes != 0) fault("misaligned access by a box");
  std::vector<uint8_t> box(static_cast<size_t>(map.box_rows) * map.box_bytes);
  const int64_t size = size_of(map.matrix.dtype);
  const int64_t bytes = std::clamp<int64_t>((map.cols - col) * size, 0, map.box_bytes);
  for (int row = 0; bytes > 0 && row < map.box_rows && first_row + row < map.rows; ++row) {
    const auto* from = &at<uint8_t>(map.matrix.data, ((first_row + row) * map.matrix.stride + col) * size);
    sim::check_global(from, bytes);
    for (int i = 0; i < bytes; ++i) {
      const uint32_t plain = to + row * map.box_bytes + i;
      // The 64-byte swizzle leaves the bit of 64 alone.
      box[(map.box_bytes == 64 ? (sim::swizzled(plain) & ~64U) | (plain & 64) : sim::swizzled(plain)) - to] =
          from[i];
    }
  }
  return box;
}

void check_bulk(const void* from, int bytes) {
  if (!is_aligned(from, 16) || bytes <= 0 || bytes % 16 != 0)
    fault(text("misaligned access: {} bytes in bulk", bytes));
}

}  // namespace

void Barrier::init(int arrivals) const {
  sim::current->block->barriers[shared_address(this)] = {arrivals, arrivals};
}
void Barrier::arrive() const { update(state_of(shared_address(this), cluster_rank()), 1, 0); }
void Barrier::arrive_in(int rank, bool arrives) const {
  if (elect_one() && arrives) update(state_of(shared_address(this), rank), 1, 0);
}
void Barrier::arrive_expecting(int bytes) const {
  update(state_of(shared_address(this), cluster_rank()), 1, -bytes);
}

void Barrier::wait(uint32_t parity) const {
  PhaseBarrier& barrier = state_of(shared_address(this), cluster_rank());
  while (barrier.phase == parity) barrier.sleepers.sleep("the end of a barrier's phase");
  barrier.sleepers.pass();
}

void bulk_copy(void* to, const void* from, int bytes, Barrier& done, uint64_t /*policy*/) {
  check_bulk(from, bytes);
  sim::check_global(from, bytes);
  deliver({&at<uint8_t>(from), &at<uint8_t>(from) + bytes}, to, done, cluster_rank());
}

void copy_box(void* to, const CUtensorMap& map, int row, int col, Barrier& done) {
  deliver(read_box(to, map, row, col), to, done, cluster_rank());
}

void copy_box_to_both(void* to, const CUtensorMap& map, int row, int col, Barrier& done) {
  for (const int rank : {0, 1}) deliver(read_box(to, map, row, col), to, done, rank);
}

void send(void* to, int offset, const float* four, Barrier& done, int rank) {
  deliver({&at<uint8_t>(four), &at<uint8_t>(four) + sizeof(Chunk)}, &at<uint8_t>(to, offset), done, rank);
}

CUtensorMap swizzled_tensor_map(const Rows& matrix, int64_t rows, int64_t cols, int box_rows, int box_bytes) {
  if (!is_aligned(matrix.data, 16) || matrix.stride * size_of(matrix.dtype) % 16 != 0 || rows < 1 ||
      cols < 1 || box_rows < 1 || box_rows > 256) {
    fail<Error>("simulator: no tensor map has {} x {} at {}, a stride of {} and {} rows in a box", rows, cols,
                matrix.data, matrix.stride, box_rows);
  }
  return {matrix, rows, cols, box_rows, box_bytes};
}

}  // namespace nybble::gpu

void nybble::sim::arrive_on(uint32_t barrier, int rank) { gpu::update(gpu::state_of(barrier, rank), 1, 0); }
