#pragma once

#include <set>

#include "os/access.hpp"
#include "os/files.hpp"

namespace nybble::checkpoint {

/// Keeps what is written to a destination from being more readable than what it was made from.
class Privacy {
 public:
  /// `destination` is absolute and free of links. It need not exist.
  explicit Privacy(const fs::path& destination);

  /// Who can read this file or folder. A private folder above it counts, unless it guards the destination
  /// too.
  [[nodiscard]] os::Audience audience_of(const fs::path& source) const;

 private:
  std::set<os::FileId> above_destination_;
};

/// The folder in which `path` itself lies, absolute and free of links.
fs::path folder_of(const fs::path& path);

/// The identities of `path` and of the folders above it, as far as they exist. `path` is absolute and free of
/// links.
std::set<os::FileId> ids_up_from(fs::path path);

}  // namespace nybble::checkpoint
