#pragma once

#include <optional>

#include "checkpoint/files/replacing.hpp"

namespace nybble::checkpoint {

/// A private, hidden folder beside the destination, in which a model is written. Until `commit`, the
/// destination is untouched.
///
/// The commit is one rename, unless the destination holds other things, or folders cannot be swapped
/// there, as on Windows. Then only the models' files move, and the destination has no weights to load until
/// the last has arrived:
///
///     1. the old model's files go to `old`, its weights first;
///     2. `new` is renamed to `ready`;
///     3. its files go to the destination, the weights last.
///
/// If a file cannot be moved, as when a program on Windows has it open, the run itself undoes step 1 or
/// completes step 3. If it cannot, or is killed, the next one for the same destination does, unless
/// somebody has put another model there. To tell, `known` notes the files that open the two models' weights.
class Staging {
 public:
  /// Throws if committing would replace something without `overwrite`, or would touch the source.
  /// `source` must outlive it.
  Staging(const fs::path& destination, const ModelFiles& source, bool overwrite);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const fs::path& folder() const { return folder_; }
  /// For files that are no part of the model. Windows removes them only if they are closed and unmapped by
  /// the time that this is destroyed.
  [[nodiscard]] fs::path scratch_folder() const { return root_ / "scratch"; }
  /// Absolute and free of links.
  [[nodiscard]] const fs::path& destination() const { return destination_; }

  /// Throws if the files written so far could not be committed.
  void check() const { plan(); }

  /// Its files must already be on the disk. Returns what else the destination holds.
  std::vector<fs::path> commit();

 private:
  const ModelFiles& source_;
  fs::path destination_;
  fs::path root_;  // Locked while a run uses it. Holds the folders named above, and `scratch`.
  fs::path folder_;
  bool overwrite_;
  std::optional<os::FolderLock> lock_;

  Replacement plan() const;
  void move_files(const Replacement& replacement) const;
  void fill_empty_destination(bool must_stay) const;
  [[nodiscard]] bool has_another_model() const;
  /// Settles an unfinished commit, and empties the root.
  void tidy() const;
};

}  // namespace nybble::checkpoint
