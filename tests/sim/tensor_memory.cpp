#include "sim/tensor_memory.hpp"

#include <algorithm>
#include <cstring>

#include "core/fail.hpp"

namespace nybble::sim {
namespace {

constexpr uint32_t kWarpSize = 32;

const char* name_of(Work work) { return std::array{"ld", "st", "cp", "mma"}[static_cast<int>(work)]; }
bool is_by_warp(Work work) { return work == Work::kLd || work == Work::kSt; }
bool is_in_warp_of(uint32_t thread, uint32_t other) { return thread / kWarpSize == other / kWarpSize; }

Region overlap(const Region& a, const Region& b) {
  const int lane = greater(a.first_lane, b.first_lane);
  const int column = greater(a.first_column, b.first_column);
  return {lane, lesser(a.first_lane + a.lanes, b.first_lane + b.lanes) - lane, column,
          lesser(a.first_column + a.columns, b.first_column + b.columns) - column};
}

bool meets(const Region& a, const Region& b) {
  const Region both = overlap(a, b);
  return both.lanes > 0 && both.columns > 0;
}

bool covers(const Region& outer, const Region& inner) { return overlap(outer, inner) == inner; }

Region whole_columns(int first, int columns) { return {0, TensorMemory::kLanes, first, columns}; }

}  // namespace

TensorMemory& TensorMemory::get() {
  Block& block = *current->block;
  if (!block.tensor_memory) {
    if (!cluster.code.has(device::Feature::kTcgen05)) fault("this GPU has no tcgen05");
    block.tensor_memory = std::make_shared<TensorMemory>();
    cluster.exit_checks.emplace_back([&block] {
      if (block.tensor_memory->allocations_.empty()) return;
      fault(text("block {} exits with tensor memory still allocated", block.index));
    });
  }
  return *block.tensor_memory;
}

uint32_t TensorMemory::allocate(int columns) {
  if (columns < 32 || columns > kColumns || !std::has_single_bit(static_cast<unsigned>(columns)))
    fault(text("an allocation of {} columns", columns));
  if (largest_allowed_ == 0) fault("an allocation after the permit was relinquished");
  if (columns > largest_allowed_) fault("an allocation that is larger than the one before");
  largest_allowed_ = columns;
  // From the top, so that a kernel which takes its address for 0 fails.
  for (int first = kColumns - columns; first >= 0; first -= columns) {
    const auto is_in_the_way = [&](const auto& other) {
      return meets(whole_columns(first, columns), whole_columns(other.first, other.second));
    };
    if (std::ranges::any_of(allocations_, is_in_the_way)) continue;
    allocations_[first] = columns;
    for (int lane = 0; lane < kLanes; ++lane)
      std::memset(&cell(lane, first), kPoison, columns * sizeof(uint32_t));
    return first;
  }
  fault("an allocation that waits for room is not modelled");
}

void TensorMemory::deallocate(uint32_t address, int columns) {
  const auto freed = allocations_.extract(static_cast<int>(address));
  if (!freed || freed.mapped() != columns)
    fault(text("dealloc of {} columns at {:#x}, which is no allocation", columns, address));
  std::erase_if(accesses_, [&](const Access& access) {
    if (!meets(access.region, whole_columns(freed.key(), columns))) return false;
    if (!access.finished)
      fault(text("missing wait: dealloc before an {} has finished", name_of(access.work)));
    return true;
  });
}

void TensorMemory::check_order(const Access& earlier, const Access& later, Time acquired) {
  const auto complain = [&](const char* missing) {
    fault(text("missing {}: {} follows {} of thread {} in column {} of tensor memory", missing,
               name_of(later.work), name_of(earlier.work), earlier.thread,
               overlap(earlier.region, later.region).first_column));
  };
  // The hardware keeps these pairs in order by itself. An mma and then a cp over its scales is not one.
  const bool same_sums =
      earlier.work == Work::kMma && earlier.writes && later.writes && earlier.region == later.region;
  const bool is_pipelined = later.work == Work::kMma && (earlier.work == Work::kCp || same_sums);
  if (is_pipelined && (earlier.thread == later.thread || earlier.fenced < acquired)) return;
  if (!earlier.finished) complain("wait");
  if (is_by_warp(earlier.work) && is_in_warp_of(earlier.thread, later.thread)) return;
  if (earlier.released > current->wave->synchronized)
    complain(is_by_warp(earlier.work) ? "fence::before_thread_sync" : "wait");
  if (earlier.released > acquired) complain("fence::after_thread_sync");
}

void TensorMemory::begin(Work work, const Region& region, bool writes) {
  const auto holds_it = [&](const auto& allocation) {
    return covers(whole_columns(allocation.first, allocation.second), region);
  };
  if (std::ranges::none_of(allocations_, holds_it)) {
    fault(text("{} of {} columns from lane {}, column {} of tensor memory is outside any allocation",
               name_of(work), region.columns, region.first_lane, region.first_column));
  }
  Time acquired = threads_[current->index].acquired;
  if (is_by_warp(work)) {
    for (const Thread& lane : current->wave->lanes)
      acquired = lesser(acquired, threads_[lane.index].acquired);
  }
  const Access access{work, region, writes, current->index, ++cluster.clock};
  for (const Access& earlier : accesses_) {
    if ((earlier.writes || writes) && meets(earlier.region, region)) check_order(earlier, access, acquired);
  }
  // Whatever follows this access also follows those that it replaces.
  std::erase_if(accesses_, [&](const Access& earlier) {
    const bool is_repeated = earlier.work == work && !earlier.writes && earlier.thread == access.thread;
    return (writes || is_repeated) && covers(region, earlier.region);
  });
  accesses_.push_back(access);
}

TensorMemory::SharedChunk TensorMemory::read_shared(uint32_t address) {
  Block& block = *current->block;
  SharedChunk bytes;
  std::memcpy(bytes.data(), checked_shared(block, address, sizeof(bytes)), sizeof(bytes));
  if (std::memcmp(bytes.data(), block.asynchronous_view() + address, sizeof(bytes)) != 0) {
    fault(
        text("the tensor core reads shared address {} before its copy has landed, or after a store with no "
             "fence_shared_stores()",
             address));
  }
  threads_[current->index].uncommitted.push_back({address, bytes});
  return bytes;
}

void TensorMemory::wait(Work work) {
  for (Access& access : accesses_) {
    if (access.work == work && is_in_warp_of(access.thread, current->index)) access.finished = true;
  }
}

std::function<void()> TensorMemory::commit() {
  fence_before_sync();
  return [this, thread = current->index, block = current->block, committed = cluster.clock,
          reads = std::exchange(threads_[current->index].uncommitted, {})] {
    for (const auto& [address, bytes] : reads) {
      if (std::memcmp(bytes.data(), block->shared + address, sizeof(bytes)) == 0) continue;
      fault(text("missing wait: shared address {} of block {} changes while the tensor core reads it",
                 address, block->index));
    }
    ++cluster.clock;
    for (Access& access : accesses_) {
      if (is_by_warp(access.work) || access.thread != thread || access.issued > committed) continue;
      access.finished = true;
      access.released = lesser(access.released, cluster.clock);
    }
  };
}

void TensorMemory::fence_before_sync() {
  ++cluster.clock;
  for (Access& access : accesses_) {
    if (!is_by_warp(access.work)) {
      if (access.thread == current->index) access.fenced = lesser(access.fenced, cluster.clock);
    } else if (access.finished && is_in_warp_of(access.thread, current->index)) {
      access.fenced_lanes |= 1U << current->lane;
      if (access.fenced_lanes == ~0U) access.released = lesser(access.released, cluster.clock);
    }
  }
}

void TensorMemory::fence_after_sync() { threads_[current->index].acquired = current->wave->synchronized; }

}  // namespace nybble::sim
