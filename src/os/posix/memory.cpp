#include "os/memory.hpp"

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <map>
#include <mutex>

#include "core/math.hpp"
#include "os/files.hpp"
#include "os/posix/check.hpp"
#include "os/posix/system.hpp"

namespace nybble::os {
namespace {

// MAP_NORESERVE lets a file larger than memory be mapped writable.
constexpr int kProtection = PROT_READ | PROT_WRITE;
constexpr int kFlags = MAP_PRIVATE | MAP_NORESERVE;

/// The mappings that the signal handler may repair. It can take the mutex, because the signal comes from
/// touching mapped bytes, which no thread does while it holds the mutex.
struct Guarded {
  std::mutex mutex;
  int guards = 0;
  struct sigaction earlier_action{};
  std::map<char*, size_t, std::greater<>> sizes;  // By first byte, last first.
  std::atomic<bool> has_lost_one = false;
};

/// Never destroyed, since a mapping may outlive every static object.
Guarded& guarded() {
  static Guarded& all = *new Guarded;
  return all;
}

bool replace_with_zeros(char* address) {
  Guarded& all = guarded();
  const std::scoped_lock lock(all.mutex);
  const auto found = all.sizes.lower_bound(address);
  if (found == all.sizes.end() || address >= found->first + found->second) return false;
  all.has_lost_one = true;
  return mmap(found->first, found->second, kProtection, kFlags | MAP_FIXED | MAP_ANONYMOUS, -1, 0) !=
         MAP_FAILED;
}

void on_bus_error(int number, siginfo_t* cause, void* /*context*/) {
  if (cause->si_code == kUnreadablePage && replace_with_zeros(static_cast<char*>(cause->si_addr))) return;
  sigaction(number, &guarded().earlier_action, nullptr);
  std::raise(number);
}

}  // namespace

Mapping::Mapping(const File& file, size_t size, Mode mode) : size_(size) {
  if (size == 0) return;
  void* data = mmap(nullptr, size, mode == Mode::kRead ? PROT_READ : kProtection, kFlags, file.handle(), 0);
  check(data == MAP_FAILED ? -1 : 0, file.path(), "map it");
  data_ = static_cast<char*>(data);
  Guarded& all = guarded();
  const std::scoped_lock lock(all.mutex);
  if (all.guards > 0) all.sizes[data_] = size;
}

Mapping::~Mapping() {
  if (size_ == 0) return;
  {
    const std::scoped_lock lock(guarded().mutex);
    guarded().sizes.erase(data_);
  }
  munmap(data_, size_);
}

void Mapping::release(std::string_view part) const {
  // Linux maps this much around each page that is touched, which brings released neighbours back.
  constexpr size_t kWindow = size_t{64} << 10;
  const auto address = [](const char* byte) { return reinterpret_cast<std::uintptr_t>(byte); };
  const size_t first = greater(address(data_), address(part.data()) / kWindow * kWindow);
  const size_t end = lesser(address(data_) + size_, round_up(address(part.data()) + part.size(), kWindow));
  // macOS keeps the changes, and only makes the pages the first to go when memory is short.
  madvise(reinterpret_cast<void*>(first), end - first, MADV_DONTNEED);
}

MappingGuard::MappingGuard() {
  Guarded& all = guarded();
  const std::scoped_lock lock(all.mutex);
  if (all.guards++ > 0) return;
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &all.earlier_action);
}

MappingGuard::~MappingGuard() {
  Guarded& all = guarded();
  const std::scoped_lock lock(all.mutex);
  if (--all.guards > 0) return;
  sigaction(SIGBUS, &all.earlier_action, nullptr);
  all.sizes.clear();
  all.has_lost_one = false;
}

bool has_lost_mapping() { return guarded().has_lost_one; }

}  // namespace nybble::os
