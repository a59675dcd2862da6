#include "checkpoint/files/file.hpp"

#include <algorithm>

#include "checkpoint/files/privacy.hpp"

namespace nybble::checkpoint {
namespace {

/// As a deleter, it marks the owners of mapped memory.
struct KeepMapped {
  std::unique_ptr<os::Mapping> mapping;

  void operator()(void* /*data*/) { mapping.reset(); }
};

}  // namespace

bool stays_in_folder(const fs::path& path) {
  const auto leads_down = [](const fs::path& part) { return part != ".." && os::is_valid_name(part); };
  return !path.empty() && !path.has_root_path() && std::all_of(path.begin(), path.end(), leads_down);
}

fs::path Spelling::of(const fs::path& file) {
  fs::path listed;
  for (const fs::path& part : file.lexically_normal()) {
    const fs::path place = folder_ / listed;
    const std::optional<os::FileId> id = os::id_of(place / part);
    std::set<fs::path>& names = listings_[place];
    if (id && names.empty()) names = os::entries_of(place);
    const auto is_same = [&](const fs::path& name) { return os::id_of(place / name) == id; };
    const auto other = !id || names.contains(part) ? names.end() : std::ranges::find_if(names, is_same);
    listed /= other == names.end() ? part : *other;
  }
  return listed;
}

fs::path listed_name(const fs::path& file) {
  try {
    return Spelling(folder_of(file)).of(file.filename());
  } catch (const Error&) {
    return file.filename();
  }
}

std::set<fs::path> Spelling::of(const std::set<fs::path>& files) {
  std::set<fs::path> listed;
  for (const fs::path& file : files) listed.insert(of(file));
  return listed;
}

void Watch::check() const {
  for (const auto& [path, version] : versions_) {
    if (os::version_of(path) != version) {
      fail_in(path, "it changed while it was being read; try again once nothing writes to it");
    }
  }
  if (os::has_lost_mapping())
    fail<Error>("part of an input file could not be read; check its disk and try again");
}

void Watch::check_after(const std::function<void()>& work) const {
  try {
    work();
  } catch (...) {
    check();
    throw;
  }
  check();
}

std::vector<fs::path> Watch::paths() const {
  std::vector<fs::path> paths;
  for (const auto& [path, version] : versions_) paths.push_back(path);
  return paths;
}

std::string read_start(const os::File& file, size_t limit) {
  std::string bytes(lesser(limit, static_cast<size_t>(file.version().size)), '\0');
  file.read(0, bytes);
  if (bytes.starts_with("version https://git-lfs.")) {
    fail_in(file.path(), "it is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder");
  }
  return bytes;
}

MappedFile map_file(const os::File& file, os::Mapping::Mode mode) {
  auto mapping = std::make_unique<os::Mapping>(file, file.version().size, mode);
  const std::string_view bytes = mapping->bytes();
  return {bytes, {const_cast<char*>(bytes.data()), KeepMapped{std::move(mapping)}}};
}

void release_pages(const Tensor& view) {
  const auto* owner = std::get_deleter<KeepMapped>(view.owner());
  if (view.numel() == 0 || owner == nullptr) return;
  int64_t span = 1;
  for (size_t axis = 0; axis < view.shape().size(); ++axis) {
    span += (view.shape()[axis] - 1) * view.strides()[axis];
  }
  owner->mapping->release({view.data<char>(), static_cast<size_t>(span * size_of(view.dtype()))});
}

Tensor whole_mapping(const Tensor& view) {
  const auto* owner = std::get_deleter<KeepMapped>(view.owner());
  const std::string_view bytes = owner == nullptr ? "" : owner->mapping->bytes();
  return {bytes.data(), DType::kUInt8, {std::ssize(bytes)}, {}, {}, view.owner()};
}

Tensor read_copy(const os::File& file, const Tensor& view) {
  Tensor copy = Tensor::empty(view.dtype(), view.shape());
  file.read(view.data<char>() - static_cast<char*>(view.owner().get()),
            {copy.data<char>(), static_cast<size_t>(copy.nbytes())});
  return copy;
}

void for_each_piece(const os::File& file, const std::function<void(int64_t, std::string_view)>& take) {
  constexpr int64_t kPieceBytes = int64_t{1} << 22;
  const int64_t size = file.version().size;
  std::string piece;
  for (int64_t offset = 0; offset < size; offset += kPieceBytes) {
    piece.resize(static_cast<size_t>(lesser(kPieceBytes, size - offset)));
    file.read(offset, piece);
    take(offset, piece);
  }
}

bool are_same_tensor(const Tensor& first, const Tensor& second) {
  const auto bytes_of = [](const Tensor& tensor) {
    return std::string_view(tensor.data<char>(), static_cast<size_t>(tensor.nbytes()));
  };
  const bool same = first.dtype() == second.dtype() && first.shape() == second.shape() &&
                    bytes_of(first) == bytes_of(second);
  release_pages(first);
  release_pages(second);
  return same;
}

bool have_same_bytes(const fs::path& first, const fs::path& second) {
  const os::File one(first, os::File::Mode::kRead);
  const os::File other(second, os::File::Mode::kRead);
  if (one.version().size != other.version().size) return false;
  bool same = true;
  for_each_piece(one, [&](int64_t offset, std::string_view piece) {
    std::string twin(piece.size(), '\0');
    other.read(offset, twin);
    same = same && piece == twin;
  });
  return same;
}

void write_file(const fs::path& path, std::string_view bytes) {
  const os::File file(path, os::File::Mode::kCreate);
  file.write(0, bytes);
  file.sync();
}

}  // namespace nybble::checkpoint
