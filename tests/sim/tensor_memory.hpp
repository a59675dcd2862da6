#pragma once

// A block's tensor memory, and the rules of order for the work on it.
//
// Work takes effect when it is issued, as early as the hardware may, but counts as unfinished for as long as
// the hardware may take: ld and st until their wait, cp and mma until a commit lands, which it does only when
// no thread can run. Touching its cells or changing its shared operands in between is a fault.

#include <array>
#include <map>
#include <vector>

#include "sim/machine.hpp"

namespace nybble::sim {

enum class Work : uint8_t { kLd, kSt, kCp, kMma };

struct Region {
  int first_lane;
  int lanes;
  int first_column;
  int columns;

  bool operator==(const Region&) const = default;
};

class TensorMemory {
 public:
  static constexpr int kLanes = 128;
  static constexpr int kColumns = 512;
  using SharedChunk = std::array<uint8_t, 16>;

  /// The current block's.
  static TensorMemory& get();

  uint32_t allocate(int columns);
  void deallocate(uint32_t address, int columns);
  void relinquish() { largest_allowed_ = 0; }

  /// Faults unless the cells are allocated, and all earlier work on them is ordered before this.
  void begin(Work work, const Region& region, bool writes);
  uint32_t& cell(int lane, int column) { return cells_[lane * kColumns + column]; }
  /// For the current thread's cp or mma. The bytes must stay as they are until that has finished.
  SharedChunk read_shared(uint32_t address);

  void wait(Work work);
  /// Returns what finishes the current thread's cp and mma up to now.
  std::function<void()> commit();
  void fence_before_sync();
  void fence_after_sync();

 private:
  using Time = uint64_t;
  static constexpr Time kNever = ~Time{0};

  struct Access {
    Work work;
    Region region;
    bool writes;
    uint32_t thread;  ///< For ld and st, any of the warp's.
    Time issued;
    bool finished = false;
    uint32_t fenced_lanes = 0;  ///< Of an ld's or st's warp: those that have fenced since it finished.
    Time fenced = kNever;       ///< Of cp and mma: from when other threads may queue work behind it.
    Time released = kNever;     ///< From when a fence in any thread is enough to follow it.
  };

  struct SharedRead {
    uint32_t address;
    SharedChunk bytes;
  };

  struct ThreadState {
    Time acquired = 0;  ///< When the barrier before its last fence::after_thread_sync opened.
    std::vector<SharedRead> uncommitted;
  };

  static void check_order(const Access& earlier, const Access& later, Time acquired);

  std::vector<uint32_t> cells_ = std::vector<uint32_t>(size_t{kLanes} * kColumns);
  std::map<int, int> allocations_;  ///< Columns, by first column.
  int largest_allowed_ = kColumns;
  std::vector<Access> accesses_;
  std::vector<ThreadState> threads_ = std::vector<ThreadState>(cluster.grid.threads);
};

}  // namespace nybble::sim
