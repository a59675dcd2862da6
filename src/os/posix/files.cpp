#include "os/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/math.hpp"
#include "os/posix/check.hpp"
#include "os/posix/system.hpp"

namespace nybble::os {
namespace {

/// macOS refuses to read or write 2 GiB at once.
constexpr size_t kMostAtOnce = size_t{1} << 30;

FileVersion version_from(const struct stat& status) {
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  return {{static_cast<std::uint64_t>(status.st_dev), status.st_ino},
          status.st_size,
          nanoseconds(time_written(status)),
          nanoseconds(time_changed(status))};
}

int open_as(const fs::path& path, File::Mode mode) {
  const int flags = mode == File::Mode::kRead     ? O_RDONLY
                    : mode == File::Mode::kCreate ? O_WRONLY | O_CREAT | O_EXCL
                                                  : O_RDONLY | O_DIRECTORY | O_NOFOLLOW;
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666);
  check(descriptor, path, mode == File::Mode::kCreate ? "create it" : "open it");
  struct stat status{};
  if (mode == File::Mode::kRead && (fstat(descriptor, &status) < 0 || !S_ISREG(status.st_mode))) {
    close(descriptor);
    fail_in(path, "it is not a regular file");
  }
  return descriptor;
}

}  // namespace

std::optional<FileVersion> version_of(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) < 0) return {};
  return version_from(status);
}

std::optional<FileId> id_of(const fs::path& path) {
  struct stat status{};
  if (lstat(path.c_str(), &status) < 0) return {};
  return version_from(status).id;
}

bool is_mount_point(const fs::path& path) {
  if (is_marked_as_mount(path)) return true;
  // Only folders are compared: an overlay file system gives its files other devices than its folders.
  std::error_code ignored;
  if (!fs::is_directory(fs::symlink_status(path, ignored))) return false;
  const std::optional<FileId> own = id_of(path);
  const std::optional<FileId> parent = id_of(path / "..");
  return own && parent && own->device != parent->device;
}

File::File(fs::path path, Mode mode) : path_(std::move(path)), mode_(mode), handle_(open_as(path_, mode)) {}

File::~File() { close(handle_); }

FileVersion File::version() const {
  struct stat status{};
  check(fstat(handle_, &status), path_, "read it");
  return version_from(status);
}

void File::read(std::int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const std::int64_t count = pread(handle_, bytes.data(), lesser(bytes.size(), kMostAtOnce), offset);
    if (count < 0 && errno == EINTR) continue;
    check(count, path_, "read it");
    if (count == 0) fail_in(path_, "it changed while it was being read; try again once nothing writes to it");
    bytes = bytes.subspan(static_cast<size_t>(count));
    offset += count;
  }
}

void File::write(std::int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const std::int64_t count = pwrite(handle_, bytes.data(), lesser(bytes.size(), kMostAtOnce), offset);
    if (count < 0 && errno == EINTR) continue;
    check(count, path_, "write it");
    bytes.remove_prefix(static_cast<size_t>(count));
    offset += count;
  }
}

void File::reserve(std::int64_t size) const {
  if (size > 0 && allocate(handle_, size) < 0) check(-1, path_, text("reserve {} bytes", size));
}

void File::sync() const {
  const int result = flush_to_disk(handle_);
  // Some file systems cannot sync a folder.
  if (mode_ != Mode::kFolder) check(result, path_, "write it");
}

}  // namespace nybble::os
