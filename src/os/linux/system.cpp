#include "os/posix/system.hpp"

#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>

#include "core/math.hpp"
#include "os/files.hpp"
#include "os/library.hpp"
#include "os/memory.hpp"
#include "os/process.hpp"

namespace nybble::os {

// A list is bounded by the mode, and has no entries that deny.
bool access_list_denies(const fs::path& /*path*/, mode_t /*permission*/) { return false; }
void confine_access_list(const fs::path& /*path*/) {}

bool group_bits_bound_access_list(const fs::path& path) {
  return getxattr(path.c_str(), "system.posix_acl_access", nullptr, 0) > 0;
}

timespec time_written(const struct stat& status) { return status.st_mtim; }
timespec time_changed(const struct stat& status) { return status.st_ctim; }

bool is_marked_as_mount([[maybe_unused]] const fs::path& path) {
#ifdef STATX_ATTR_MOUNT_ROOT
  struct statx status{};
  return statx(AT_FDCWD, path.c_str(), AT_SYMLINK_NOFOLLOW, 0, &status) == 0 &&
         (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
#else
  return false;
#endif
}

int allocate(int descriptor, std::int64_t size) {
  return fallocate(descriptor, 0, 0, size) == 0 || errno == EOPNOTSUPP ? 0 : -1;
}

int flush_to_disk(int descriptor) { return fsync(descriptor); }

bool swap_folders(const fs::path& first, const fs::path& second) {
  return renameat2(AT_FDCWD, first.c_str(), AT_FDCWD, second.c_str(), RENAME_EXCHANGE) == 0;
}

const int kUnreadablePage = BUS_ADRERR;

void prefer_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const size_t first = round_up(address, kHugePage);
  const size_t end = (address + bytes) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

char** environment() { return environ; }

fs::path own_program() { return fs::canonical("/proc/self/exe"); }

std::string find_loaded_library(std::string_view prefix) {
  struct Search {
    std::string_view prefix;
    std::string found;
  } search{prefix};
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* state) {
        Search& wanted = *static_cast<Search*>(state);
        const std::string_view path = object->dlpi_name;
        if (!path.substr(path.rfind('/') + 1).starts_with(wanted.prefix)) return 0;
        wanted.found = path;
        return 1;
      },
      &search);
  return search.found;
}

}  // namespace nybble::os
