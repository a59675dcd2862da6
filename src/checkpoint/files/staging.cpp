#include "checkpoint/files/staging.hpp"

#include <algorithm>

#include "checkpoint/files/privacy.hpp"

namespace nybble::checkpoint {
namespace {

fs::path resolved(const fs::path& path) {
  const fs::path full = fs::weakly_canonical(fs::absolute(path));
  return full.has_filename() ? full : full.parent_path();
}

bool is_occupied(const fs::path& path) {
  return is_present(path) && !(fs::is_directory(path) && fs::is_empty(path));
}

/// Loaders start from one of these files, and find no model without them.
bool opens_weights(const fs::path& name) {
  return name == kPipelineFile || std::ranges::any_of(kWeightNames, [&](const WeightNames& names) {
           return name == names.single() || name == names.index();
         });
}

void sync_folder(const fs::path& folder) { os::File(folder, os::File::Mode::kFolder).sync(); }

/// Moves the contents of `from` into `to`, merging subfolders and replacing nothing.
void move_contents(const fs::path& from, const fs::path& to) {
  const std::set<fs::path> entries = entries_of(from);
  std::vector<fs::path> names(entries.begin(), entries.end());
  std::ranges::partition(names, std::not_fn(opens_weights));
  for (const fs::path& name : names) {
    if (!is_present(to / name)) {
      fs::rename(from / name, to / name);
    } else if (fs::is_directory(fs::symlink_status(from / name)) &&
               fs::is_directory(fs::symlink_status(to / name))) {
      move_contents(from / name, to / name);
    } else {
      fail_in(to / name, "it is in the way of {:?}; remove one of the two", (from / name).string());
    }
  }
  sync_folder(to);
}

/// Removes the folders that led to `file`, as far as they are now empty.
void prune(const fs::path& folder, const fs::path& file) {
  std::error_code ignored;
  for (fs::path above = file.parent_path(); !above.empty() && fs::remove(folder / above, ignored);) {
    above = above.parent_path();
  }
}

}  // namespace

Staging::Staging(const fs::path& destination, const ModelFiles& source, bool overwrite)
    : source_(source),
      destination_(resolved(destination)),
      root_(destination_.parent_path() / text(".{}.nybble-partial", destination_.filename().string())),
      folder_(root_ / "new"),
      overwrite_(overwrite) {
  check_apart(destination_, source);
  check_apart(root_, source);
  if (os::is_mount_point(destination_)) {
    fail_in(destination, "a mount point cannot be replaced; name a new folder inside it");
  }
  // Without leftovers to settle, a refusal needs no write.
  if (!overwrite && !is_present(root_)) check();

  std::error_code error;
  fs::create_directories(root_.parent_path(), error);
  if (error) fail_in(destination, "cannot create it: {}", error.message());
  os::create_private_folder(root_);
  lock_.emplace(root_, os::File::Mode::kFolder);
  if (!lock_->try_lock()) fail_in(destination, "another run of nybble is writing it");
  os::restrict_to({.everyone = false}, root_);
  tidy();
  fs::create_directory(folder_);
}

Staging::~Staging() {
  try {
    tidy();
    fs::remove(root_);
    // NOLINTNEXTLINE(bugprone-empty-catch): the next run tries again, and reports what stops it.
  } catch (const std::exception&) {
  }
}

Replacement Staging::plan() const {
  if (!is_occupied(destination_)) return {};
  if (!overwrite_) fail_in(destination_, "it already exists; pass --force to replace the model in it");
  return plan_replacement(destination_, folder_, source_);
}

void Staging::tidy() const {
  const fs::path unfinished = root_ / (is_present(root_ / "ready") ? "ready" : "old");
  if (is_present(unfinished)) {
    if (!is_present(destination_)) {
      fs::rename(unfinished, destination_);
    } else if (std::ranges::none_of(entries_of(destination_), opens_weights)) {
      move_contents(unfinished, destination_);
    }
  }
  // `ready` goes after `old`, which would otherwise be taken for a model to put back.
  for (const char* leftover : {"new", "old", "ready"}) fs::remove_all(root_ / leftover);
}

void Staging::move_files(const Replacement& replacement) const {
  std::vector<fs::path> files(replacement.replaced.begin(), replacement.replaced.end());
  std::ranges::partition(files, opens_weights);
  for (const fs::path& file : files) {
    fs::create_directories((root_ / "old" / file).parent_path());
    fs::rename(destination_ / file, root_ / "old" / file);
  }
  fs::rename(folder_, root_ / "ready");
  sync_folder(root_);
  for (const fs::path& file : files) prune(destination_, file);
  move_contents(root_ / "ready", destination_);
}

std::vector<fs::path> Staging::commit() {
  const Replacement replacement = plan();
  sync_folder(folder_);
  const std::optional<os::FileId> existing = os::id_of(destination_);
  if (existing) os::restrict_to(os::readers_of(destination_) &= os::visitors_of(destination_), folder_);
  // A shell that stands in the destination would be left in a deleted folder.
  std::error_code ignored;
  const bool must_stay =
      !replacement.kept.empty() || (existing && ids_up_from(fs::current_path(ignored)).contains(*existing));
  if (!must_stay && replacement.replaced.empty()) {
    // This replaces an empty folder, and fails if anything has appeared there.
    fs::rename(folder_, destination_);
  } else if (!must_stay && os::swap_folders(folder_, destination_)) {
    for (const fs::path& file : replacement.replaced) {
      fs::remove(folder_ / file);
      prune(folder_, file);
    }
    move_contents(folder_, destination_);  // Whatever was put there since the plan was made.
  } else {
    move_files(replacement);
  }
  sync_folder(destination_.parent_path());
  return replacement.kept;
}

}  // namespace nybble::checkpoint
