#include "checkpoint/files/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace nybble::checkpoint {
namespace {

struct Unmap {
  size_t size;

  void operator()(void* data) const { munmap(data, size); }
};

}  // namespace

std::string printable(std::string_view raw) {
  const std::string quoted = text("{:?}", raw);
  return quoted.substr(1, quoted.size() - 2);
}

void check_system_call(int64_t result, const fs::path& file, std::string_view action) {
  if (result < 0) fail_in(file, "cannot {}: {}", action, std::generic_category().message(errno));
}

// Without O_NONBLOCK, opening a named pipe would wait for a writer.
Descriptor::Descriptor(const fs::path& path, int flags)
    : number_(open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)) {
  check_system_call(number_, path, (flags & O_CREAT) != 0 ? "create it" : "open it");
}

Descriptor::~Descriptor() { close(number_); }

MappedFile map_file(const fs::path& path) {
  const Descriptor file(path, O_RDONLY);
  struct stat status{};
  check_system_call(fstat(file.get(), &status), path, "read it");
  if (!S_ISREG(status.st_mode)) fail_in(path, "it is not a regular file");
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};

  // MAP_NORESERVE lets a file larger than memory be mapped writable.
  void* data = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, file.get(), 0);
  check_system_call(data == MAP_FAILED ? -1 : 0, path, "map it");
  MappedFile mapped{{static_cast<const char*>(data), size}, {data, Unmap{size}}};
  if (mapped.bytes.starts_with("version https://git-lfs.")) {
    fail_in(path, "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder");
  }
  return mapped;
}

void release_pages(const Tensor& view) {
  if (view.numel() == 0 || std::get_deleter<Unmap>(view.owner()) == nullptr) return;
  int64_t span = 1;
  for (size_t axis = 0; axis < view.shape().size(); ++axis) {
    span += (view.shape()[axis] - 1) * view.strides()[axis];
  }
  const int64_t before = reinterpret_cast<std::intptr_t>(view.data()) % getpagesize();
  madvise(view.data<char>() - before, static_cast<size_t>(before + span * size_of(view.dtype())),
          MADV_DONTNEED);
}

OutputFile::OutputFile(fs::path path, int64_t size)
    : path_(std::move(path)), descriptor_(path_, O_WRONLY | O_CREAT | O_EXCL) {
  // A file system that cannot reserve space reports a full disk when it is written.
  if (size > 0 && fallocate(descriptor_.get(), 0, 0, size) < 0 && errno != EOPNOTSUPP) {
    check_system_call(-1, path_, text("reserve {} bytes", size));
  }
}

void OutputFile::write(int64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const int64_t written = pwrite(descriptor_.get(), bytes.data(), bytes.size(), offset);
    if (written < 0 && errno == EINTR) continue;
    check_system_call(written, path_, "write it");
    bytes.remove_prefix(static_cast<size_t>(written));
    offset += written;
  }
}

void OutputFile::sync() const { check_system_call(fsync(descriptor_.get()), path_, "write it"); }

void write_file(const fs::path& path, std::string_view bytes) {
  const OutputFile file(path, std::ssize(bytes));
  file.write(0, bytes);
  file.sync();
}

}  // namespace nybble::checkpoint
