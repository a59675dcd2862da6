#include "os/memory.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <map>
#include <mutex>

#include "core/math.hpp"
#include "os/files.hpp"
#include "os/posix/check.hpp"

namespace nybble::os {
namespace {

// MAP_NORESERVE lets a file larger than memory be mapped writable.
constexpr int kProtection = PROT_READ | PROT_WRITE;
constexpr int kFlags = MAP_PRIVATE | MAP_NORESERVE;

/// The mappings that the signal handler may repair. It can take the mutex, because the signal comes from
/// touching mapped bytes, which no thread does while it holds the mutex.
struct Watched {
  struct Range {
    size_t size;
    bool is_lost = false;
  };

  std::mutex mutex;
  std::map<char*, Range, std::greater<>> ranges;  // By first byte, last first.
};

/// Null until a program asks for it, so that the library alone keeps no list.
std::atomic<Watched*> watched = nullptr;

bool replace_with_zeros(char* address) {
  Watched& all = *watched;
  const std::scoped_lock lock(all.mutex);
  const auto found = all.ranges.lower_bound(address);
  if (found == all.ranges.end() || address >= found->first + found->second.size) return false;
  found->second.is_lost = true;
  return mmap(found->first, found->second.size, kProtection, kFlags | MAP_FIXED | MAP_ANONYMOUS, -1, 0) !=
         MAP_FAILED;
}

void on_bus_error(int number, siginfo_t* cause, void* /*context*/) {
  if (cause->si_code == BUS_ADRERR && replace_with_zeros(static_cast<char*>(cause->si_addr))) return;
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

Mapping::Mapping(const File& file, size_t size) : size_(size) {
  if (size == 0) return;
  void* data = mmap(nullptr, size, kProtection, kFlags, file.handle(), 0);
  check(data == MAP_FAILED ? -1 : 0, file.path(), "map it");
  data_ = static_cast<char*>(data);
  if (Watched* all = watched) {
    const std::scoped_lock lock(all->mutex);
    all->ranges[data_] = {size};
  }
}

Mapping::~Mapping() {
  if (size_ == 0) return;
  if (Watched* all = watched) {
    const std::scoped_lock lock(all->mutex);
    all->ranges.erase(data_);
  }
  munmap(data_, size_);
}

bool Mapping::is_lost() const {
  Watched* all = watched;
  if (all == nullptr) return false;
  const std::scoped_lock lock(all->mutex);
  const auto found = all->ranges.find(data_);
  return found != all->ranges.end() && found->second.is_lost;
}

void survive_lost_mappings() {
  static Watched all;
  watched = &all;
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
}

void release_mapped_pages(const void* data, size_t bytes) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const size_t before = address % static_cast<size_t>(getpagesize());
  madvise(reinterpret_cast<void*>(address - before), before + bytes, MADV_DONTNEED);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const size_t first = round_up(address, kHugePage);
  const size_t end = (address + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace nybble::os
