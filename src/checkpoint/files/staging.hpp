#pragma once

#include <optional>

#include "checkpoint/files/folder.hpp"

namespace nybble::checkpoint {

/// A hidden folder beside the destination, which becomes the destination in one rename. Until `commit`, the
/// destination is untouched. What a killed run leaves here, the next run for the same destination removes,
/// once it has put back a destination that was moved aside.
class Staging {
 public:
  /// Throws if committing would replace something without `overwrite`, or would touch the source.
  Staging(const fs::path& destination, const ModelFiles& source, bool overwrite);
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging();

  [[nodiscard]] const fs::path& folder() const { return folder_; }

  /// Its files must already be on the disk.
  void commit();

 private:
  fs::path destination_;
  fs::path root_;  // Locked while a run uses it. Holds `folder_`, and then whatever that replaced.
  fs::path folder_;
  bool overwrite_;
  std::optional<os::File> lock_;
};

}  // namespace nybble::checkpoint
