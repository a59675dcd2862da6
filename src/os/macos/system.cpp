#include "os/posix/system.hpp"

#include <crt_externs.h>
#include <fcntl.h>
#include <mach-o/dyld.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdio>

#include "os/files.hpp"
#include "os/library.hpp"
#include "os/memory.hpp"
#include "os/process.hpp"

namespace nybble::os {
namespace {

/// File systems differ in how they say that they do not know a request.
bool request_is_unknown() {
  return errno == ENOTSUP || errno == EOPNOTSUPP || errno == ENOTTY || errno == EINVAL;
}

}  // namespace

timespec time_written(const struct stat& status) { return status.st_mtimespec; }
timespec time_changed(const struct stat& status) { return status.st_ctimespec; }

// Every mount has a device of its own.
bool is_marked_as_mount(const fs::path& /*path*/) { return false; }

int allocate(int descriptor, std::int64_t size) {
  fstore_t request{.fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = size};
  return fcntl(descriptor, F_PREALLOCATE, &request) != -1 || request_is_unknown() ? 0 : -1;
}

// Here fsync only hands the bytes to the drive, but some network volumes offer no more.
int flush_to_disk(int descriptor) {
  if (fcntl(descriptor, F_FULLFSYNC) != -1) return 0;
  return request_is_unknown() ? fsync(descriptor) : -1;
}

bool swap_folders(const fs::path& first, const fs::path& second) {
  return renamex_np(first.c_str(), second.c_str(), RENAME_SWAP) == 0;
}

// On Arm, the kernel gives every SIGBUS this code.
const int kUnreadablePage = BUS_ADRALN;

// Pages have 16 KiB, and no larger ones can be had.
void prefer_huge_pages(void* /*data*/, size_t /*bytes*/) {}

// `environ` is promised only to programs, not to libraries.
char** environment() { return *_NSGetEnviron(); }

fs::path own_program() {
  std::uint32_t size = 0;
  _NSGetExecutablePath(nullptr, &size);
  std::string path(size, '\0');
  _NSGetExecutablePath(path.data(), &size);
  return fs::canonical(path.data());
}

std::string find_loaded_library(std::string_view prefix) {
  for (std::uint32_t index = 0; const char* path = _dyld_get_image_name(index); ++index) {
    if (fs::path(path).filename().native().starts_with(prefix)) return path;
  }
  return {};
}

}  // namespace nybble::os
