#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "core/fail.hpp"
#include "sim/machine.hpp"

namespace nybble::sim {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kGuardBytes = size_t{1} << 20;

std::map<const uint8_t*, size_t, std::greater<>> allocations;
/// Mapping pages costs more than most launches, so small regions are used again.
std::multimap<size_t, uint8_t*> spare_regions;
constexpr size_t kMaxSpareBytes = size_t{256} << 10;

uint8_t* take_region(size_t bytes) {
  if (auto spare = spare_regions.extract(bytes)) return spare.mapped();
  void* mapping = mmap(nullptr, bytes + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  uint8_t* region = static_cast<uint8_t*>(mapping) + kGuardBytes;
  if (mprotect(region, bytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  return region;
}

}  // namespace

std::shared_ptr<void> allocate_guarded(size_t bytes, size_t alignment) {
  static bool against_the_end = false;
  against_the_end = !against_the_end;
  const size_t region_bytes = round_up(bytes, kPageBytes);
  uint8_t* region = take_region(region_bytes);
  std::fill_n(region, region_bytes, kPoison);
  uint8_t* data = against_the_end ? region + region_bytes - round_up(bytes, alignment) : region;
  allocations[data] = bytes;
  return {data, [=](void*) {
            allocations.erase(data);
            if (region_bytes <= kMaxSpareBytes) {
              spare_regions.emplace(region_bytes, region);
            } else {
              munmap(region - kGuardBytes, region_bytes + 2 * kGuardBytes);
            }
          }};
}

void check_global(const void* data, int64_t bytes) {
  const auto* start = static_cast<const uint8_t*>(data);
  const auto found = allocations.lower_bound(start);
  if (reinterpret_cast<std::uintptr_t>(data) % 16 != 0) fault("misaligned access to global memory");
  if (bytes > 0 && (found == allocations.end() || start + bytes > found->first + found->second)) {
    fault(text("access out of bounds: {} bytes of global memory", bytes));
  }
  if (!current->follows_predecessor) fault("a copy starts before the previous kernel has ended");
}

uint8_t* checked_shared(const Block& block, int64_t address, int64_t bytes) {
  if (block.meeting.members == 0) fault("access to the shared memory of a block that has exited");
  if (address % 16 != 0) fault(text("misaligned access to shared address {}", address));
  if (address < 0 || address + bytes > cluster.grid.shared_bytes) {
    fault(text("access out of bounds: {} bytes at shared address {} of {}", bytes, address,
               cluster.grid.shared_bytes));
  }
  return block.shared + address;
}

}  // namespace nybble::sim
