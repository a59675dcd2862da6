#include "checkpoint/files/staging.hpp"

#include <algorithm>

#include "checkpoint/files/privacy.hpp"

namespace nybble::checkpoint {
namespace {

bool is_occupied(const fs::path& path) {
  return is_present(path) && !(os::is_folder(path) && os::entries_of(path).empty());
}

/// Loaders start from one of these files, and find no model without them.
bool opens_weights(const fs::path& name) {
  return name == kPipelineFile || std::ranges::any_of(kWeightNames, [&](const WeightNames& names) {
           return name == names.single() || name == names.index();
         });
}

void sync_folder(const fs::path& folder) { os::File(folder, os::File::Mode::kFolder).sync(); }

/// Whether files were written in the private folder, or had permissions of their own before they came there.
enum class Origin : std::uint8_t { kWritten, kMovedAside };

void move_out(const fs::path& from, const fs::path& to, Origin origin) {
  os::rename(from, to);
  if (origin == Origin::kWritten) os::inherit_access(to);
}

/// Moves the contents of `from` into `to`, merging subfolders and replacing nothing.
void move_contents(const fs::path& from, const fs::path& to, Origin origin) {
  const std::set<fs::path> entries = os::entries_of(from);
  std::vector<fs::path> names(entries.begin(), entries.end());
  std::ranges::partition(names, std::not_fn(opens_weights));
  for (const fs::path& name : names) {
    if (!is_present(to / name)) {
      move_out(from / name, to / name, origin);
    } else if (os::kind_of(from / name) == os::Kind::kFolder && os::kind_of(to / name) == os::Kind::kFolder) {
      move_contents(from / name, to / name, origin);
    } else {
      fail_in(to / name, "it is in the way of {:?}; remove one of the two", to_text(from / name));
    }
  }
  sync_folder(to);
}

/// A name for each file in `folder` that opens weights. It survives a move, but not a rewrite.
std::set<fs::path> stamps_in(const fs::path& folder) {
  std::set<fs::path> stamps;
  for (const fs::path& name : os::entries_of(folder)) {
    if (!opens_weights(name)) continue;
    const os::FileVersion version = os::version_of(folder / name).value_or(os::FileVersion{});
    stamps.insert(to_path(text("{} {} {}", to_text(name), version.size, version.written_ns)));
  }
  return stamps;
}

/// Removes the folders that led to `file`, as far as they are now empty.
void prune(const fs::path& folder, const fs::path& file) {
  for (fs::path above = file.parent_path(); !above.empty() && os::remove_empty_folder(folder / above);) {
    above = above.parent_path();
  }
}

}  // namespace

Staging::Staging(const fs::path& destination, const ModelFiles& source, bool overwrite)
    : source_(source),
      destination_(os::resolved(destination)),
      root_(destination_.parent_path() /
            to_path(text(".{}.nybble-partial", to_text(destination_.filename())))),
      folder_(root_ / "new"),
      overwrite_(overwrite) {
  if (destination_.has_relative_path() && !stays_in_folder(destination_.relative_path()))
    fail_in(destination, "this system allows no folder of that name; choose another");
  check_apart(destination_, source);
  check_apart(root_, source);
  if (os::is_mount_point(destination_)) {
    fail_in(destination, "a mount point cannot be replaced; name a new folder inside it");
  }
  // Without leftovers to settle, a refusal needs no write.
  if (!overwrite && !is_present(root_)) check();

  os::create_folders(root_.parent_path());
  os::create_private_folder(root_);
  lock_.emplace(root_);
  if (!lock_->is_held()) fail_in(destination, "another run of nybble is writing it");
  os::restrict_to({.everyone = false}, root_);
  tidy();
  os::create_folders(folder_);
  os::create_folders(scratch_folder());
}

Staging::~Staging() {
  try {
    tidy();
    os::remove_empty_folder(root_);
    // NOLINTNEXTLINE(bugprone-empty-catch): the next run tries again, and reports what stops it.
  } catch (const std::exception&) {
  }
}

Replacement Staging::plan() const {
  if (!is_occupied(destination_)) return {};
  if (!overwrite_) fail_in(destination_, "it already exists; pass --force to replace the model in it");
  return plan_replacement(destination_, folder_, source_);
}

bool Staging::has_another_model() const {
  const auto is_known = [&](const fs::path& stamp) { return is_present(root_ / "known" / stamp); };
  return !std::ranges::all_of(stamps_in(destination_), is_known);
}

void Staging::tidy() const {
  const bool is_ready = is_present(root_ / "ready");
  const fs::path unfinished = root_ / (is_ready ? "ready" : "old");
  const Origin origin = is_ready ? Origin::kWritten : Origin::kMovedAside;
  if (is_present(unfinished)) {
    if (!is_present(destination_)) {
      move_out(unfinished, destination_, origin);
    } else if (!has_another_model()) {
      move_contents(unfinished, destination_, origin);
    }
  }
  // `ready` goes after `old`, which would otherwise be taken for a model to put back.
  for (const char* leftover : {"new", "old", "ready", "known", "scratch"}) os::remove_all(root_ / leftover);
}

void Staging::move_files(const Replacement& replacement) const {
  os::create_folders(root_ / "known");
  for (const fs::path& model : {destination_, folder_}) {
    for (const fs::path& stamp : stamps_in(model)) os::create_folders(root_ / "known" / stamp);
  }
  sync_folder(root_ / "known");
  sync_folder(root_);

  std::vector<fs::path> files(replacement.replaced.begin(), replacement.replaced.end());
  std::ranges::partition(files, opens_weights);
  for (const fs::path& file : files) {
    os::create_folders((root_ / "old" / file).parent_path());
    os::rename(destination_ / file, root_ / "old" / file);
  }
  os::rename(folder_, root_ / "ready");
  sync_folder(root_);
  for (const fs::path& file : files) prune(destination_, file);
  move_contents(root_ / "ready", destination_, Origin::kWritten);
}

void Staging::fill_empty_destination(bool must_stay) const {
  if (!must_stay && os::replace_empty_folder(folder_, destination_)) return os::inherit_access(destination_);
  if (is_occupied(destination_)) fail_in(destination_, "files have appeared in it; name a new folder");
  move_files({});
}

std::vector<fs::path> Staging::commit() {
  const Replacement replacement = plan();
  sync_folder(folder_);
  const std::optional<os::FileId> existing = os::id_of(destination_);
  if (existing) os::restrict_to(os::readers_of(destination_) &= os::visitors_of(destination_), folder_);
  // A shell that stands in the destination would be left in a deleted folder.
  const bool must_stay =
      !replacement.kept.empty() || (existing && ids_up_from(os::current_folder()).contains(*existing));
  if (!existing) {
    move_out(folder_, destination_, Origin::kWritten);
  } else if (replacement.replaced.empty()) {
    fill_empty_destination(must_stay);
  } else if (!must_stay && os::swap_folders(folder_, destination_)) {
    for (const fs::path& file : replacement.replaced) {
      os::remove_all(folder_ / file);
      prune(folder_, file);
    }
    // Whatever was put there since the plan was made.
    move_contents(folder_, destination_, Origin::kMovedAside);
  } else {
    move_files(replacement);
  }
  sync_folder(destination_.parent_path());
  return replacement.kept;
}

}  // namespace nybble::checkpoint
