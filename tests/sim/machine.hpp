#pragma once

// A GPU on the CPU: a fiber for each thread, one cluster of blocks at a time.
//
// The schedule is chosen to expose races. A wave runs until it must wait for another, so it gets as far ahead
// as the kernel's barriers allow; the order of waves, lanes and blocks follows a seed. An asynchronous copy
// poisons its destination at once and lands late. A deadlock, a wave that diverges at a collective operation,
// and an access that is misaligned or out of bounds each end the launch with an Error.

#include <deque>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "gpu/runtime.hpp"

namespace nybble::sim {

inline constexpr uint8_t kPoison = 0xFF;
inline constexpr int kMaxWaveSize = 64;

struct Thread;
class TensorMemory;

/// Threads that wait for something that another thread, or a copy, will do.
class Sleepers {
 public:
  void sleep(const char* reason);
  void wake_all();
  /// Notes that the current thread follows all that came before the last wake_all().
  void pass() const;

 private:
  std::vector<Thread*> threads_;
  uint64_t woken_ = 0;
};

/// A barrier for the threads that have not exited.
struct Meeting {
  int missing = 0;
  int members = 0;
  Sleepers sleepers;

  void arrive(const char* reason);
  void leave();
};

/// Work that a thread starts, closes into groups, and later waits for.
template <class Item>
class Groups {
 public:
  void add(const Item& item) { items_.push_back(item); }
  void commit() { ends_.push_back(items_.size()); }

  /// What must finish now, to leave at most `pending` groups unfinished.
  std::span<const Item> take(size_t pending) {
    const size_t begin = taken_;
    if (ends_.size() > pending) taken_ = greater(taken_, ends_[ends_.size() - pending - 1]);
    return std::span(items_).subspan(begin, taken_ - begin);
  }

 private:
  std::vector<Item> items_;
  std::vector<size_t> ends_;
  size_t taken_ = 0;
};

struct ChunkCopy {
  void* to;
  const void* from;
};

struct Wgmma {
  void* sums;
  std::array<uint32_t, 4> a;
  uint32_t b_address;
  int tokens;
  DType dtype;
  bool is_transposed;
  bool adds = true;
};

/// Hopper's barrier in shared memory.
struct PhaseBarrier {
  int arrivals = 0;
  int missing = 0;
  int missing_bytes = 0;
  uint32_t phase = 0;
  Sleepers sleepers;
};

struct Block {
  uint32_t index = 0;
  int rank = 0;  ///< In its cluster.
  uint8_t* shared = nullptr;
  Meeting meeting;
  Meeting first_threads;
  std::map<uint32_t, PhaseBarrier> barriers;  ///< By shared address.
  std::shared_ptr<TensorMemory> tensor_memory;
  std::vector<uint8_t> view_bytes;

  /// Shared memory as tcgen05 sees it: with bulk copies, but with ordinary stores only after a proxy fence.
  uint8_t* asynchronous_view();
};

/// Finishes a collective operation, given each lane's operands.
using Collective = void (*)(std::span<void* const> lanes);

struct Wave {
  std::span<Thread> lanes;
  uint64_t ready = 0;
  uint64_t synchronized = 0;  ///< When the latest barrier that a lane has passed opened.
  bool last_lane_first = false;
  size_t arrived = 0;
  Collective collective = nullptr;
  std::array<void*, kMaxWaveSize> operands{};
};

struct Thread {
  void* stack_pointer = nullptr;
  uint32_t index = 0;  ///< In its block.
  int lane = 0;
  Wave* wave = nullptr;
  Block* block = nullptr;
  const char* waits_for = nullptr;  ///< Null once it has exited.
  bool follows_predecessor = false;
  Groups<ChunkCopy> copies;
  Groups<Wgmma> wgmmas;
};

struct Cluster {
  gpu::Grid grid;
  device::Target code;
  std::vector<Block> blocks;
  Meeting meeting;
  std::deque<std::function<void()>> in_flight;  ///< Each lands at some later time, in any order.
  std::deque<std::function<void()>> late;       ///< These land in order, and only when no thread can run.
  std::vector<std::function<void()>> exit_checks;
  uint64_t clock = 0;  ///< Orders barriers and fences. It is no measure of time.
};

extern Thread* current;
extern Cluster cluster;

/// Runs `body` in every thread of the grid. Each launch takes the next schedule from the seed.
void run(const gpu::Grid& grid, int wave_size, const std::function<void()>& body);
void reseed(uint64_t seed);

/// Ends the launch.
[[noreturn]] void fault(const std::string& reason);

/// Waits for every lane of the wave. The last to arrive runs `collective`.
void together(void* operands, Collective collective);

/// Arrives once on the PhaseBarrier at a shared address of the cluster's block `rank`.
void arrive_on(uint32_t barrier, int rank);

// Memory. An inaccessible page lies against one end of each allocation, by turns.

/// Poisoned, and aligned to `alignment`.
std::shared_ptr<void> allocate_guarded(size_t bytes, size_t alignment);
/// Faults unless the range lies in one allocation, starts at a multiple of 16, and may be read by now.
void check_global(const void* data, int64_t bytes);
/// Faults unless the range lies in the block's shared memory and starts at a multiple of 16.
uint8_t* checked_shared(const Block& block, int64_t address, int64_t bytes);

}  // namespace nybble::sim
