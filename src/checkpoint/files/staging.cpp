#include "checkpoint/files/staging.hpp"

#include <algorithm>

namespace nybble::checkpoint {
namespace {

fs::path resolved(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

/// Whether `inner` is `outer` or lies below it. Both are resolved.
bool lies_within(const fs::path& inner, const fs::path& outer) {
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

bool is_occupied(const fs::path& path) {
  return fs::exists(path) && !(fs::is_directory(path) && fs::is_empty(path));
}

/// Whether a run stopped between the two renames that replace `destination`. In doubt, it did.
bool holds_only_copy(const fs::path& root, const fs::path& destination) {
  std::error_code error;
  if (fs::status(root / "old", error).type() == fs::file_type::not_found) return false;
  return fs::is_empty(destination, error) || static_cast<bool>(error);
}

void check_apart(const fs::path& folder, const ModelFiles& source) {
  std::vector<fs::path> inputs = source.shards;
  inputs.push_back(source.path);
  for (const fs::path& file : side_files(source).wanted) inputs.push_back(source.path / file);
  for (const fs::path& input : inputs) {
    if (lies_within(resolved(input), folder) || lies_within(folder, resolved(input))) {
      fail_in(folder, "writing here would change the source, {:?}; choose a folder apart from it",
              source.path.native());
    }
  }
  if (lies_within(fs::current_path(), folder)) {
    fail_in(folder, "it would be replaced, but it holds the current folder; name a new folder");
  }
}

void sync_folder(const fs::path& folder) { os::File(folder, os::File::Mode::kFolder).sync(); }

}  // namespace

Staging::Staging(const fs::path& destination, const ModelFiles& source, bool overwrite)
    : destination_(resolved(destination)),
      root_(destination_.parent_path() / text(".{}.nybble-partial", destination_.filename().native())),
      folder_(root_ / "new"),
      overwrite_(overwrite) {
  check_apart(destination_, source);
  check_apart(root_, source);
  const auto check_vacant = [&] {
    if (!is_occupied(destination_) || overwrite) return;
    if (lock_) fs::remove_all(root_);
    fail_in(destination, "it already exists; pass --force to replace it");
  };
  check_vacant();
  if (os::is_mount_point(destination_))
    fail_in(destination, "a mount point cannot be replaced; name a new folder inside it");

  std::error_code error;
  fs::create_directories(root_, error);
  if (error) fail_in(destination, "cannot create it: {}", error.message());
  lock_.emplace(root_, os::File::Mode::kFolder);
  if (!lock_->try_lock()) {
    fail_in(destination, "another run of nybble is writing it");
  }
  if (holds_only_copy(root_, destination_)) fs::rename(root_ / "old", destination_);
  check_vacant();
  for (const char* leftover : {"new", "old"}) fs::remove_all(root_ / leftover);
  fs::create_directory(folder_);
}

Staging::~Staging() {
  std::error_code ignored;
  if (!holds_only_copy(root_, destination_)) fs::remove_all(root_, ignored);
}

void Staging::commit() {
  sync_folder(folder_);
  if (!overwrite_ || !is_occupied(destination_)) {
    // This replaces an empty folder, and fails if anything else has appeared there.
    fs::rename(folder_, destination_);
  } else if (!os::swap_folders(folder_, destination_)) {
    // Network file systems cannot swap.
    fs::rename(destination_, root_ / "old");
    std::error_code error;
    fs::rename(folder_, destination_, error);
    if (error) {
      fs::rename(root_ / "old", destination_);
      fail_in(destination_, "cannot replace it: {}", error.message());
    }
  }
  sync_folder(destination_.parent_path());
}

}  // namespace nybble::checkpoint
