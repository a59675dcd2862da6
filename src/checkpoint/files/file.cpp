#include "checkpoint/files/file.hpp"

#include "os/memory.hpp"

namespace nybble::checkpoint {
namespace {

/// Marks the owners of mapped memory.
struct Unmap {
  void operator()(const os::Mapping* mapping) const { delete mapping; }
};

}  // namespace

MappedFile map_file(const fs::path& path) {
  const os::File file(path, os::File::Mode::kRead);
  const std::shared_ptr<os::Mapping> mapping(new os::Mapping(file, file.version().size), Unmap{});
  MappedFile mapped{mapping->bytes(), mapping};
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
  os::release_mapped_pages(view.data(), static_cast<size_t>(span * size_of(view.dtype())));
}

void write_file(const fs::path& path, std::string_view bytes) {
  const os::File file(path, os::File::Mode::kCreate);
  file.write(0, bytes);
  file.sync();
}

}  // namespace nybble::checkpoint
