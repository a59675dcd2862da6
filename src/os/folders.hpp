#pragma once

// The names in a file system. Use these instead of the operations of std::filesystem, which in MinGW know
// neither links nor long paths. Every failure is an Error that opens with the path.

#include <cstdint>
#include <optional>
#include <set>

#include "core/paths.hpp"

namespace nybble::os {

/// A link is a symbolic link, or a junction on Windows. What cannot be reached is absent.
enum class Kind : std::uint8_t { kAbsent, kFile, kFolder, kLink, kOther };

/// Of `path` itself.
Kind kind_of(const fs::path& path);

/// Of what `path` leads to.
Kind target_kind_of(const fs::path& path);

inline bool is_file(const fs::path& path) { return target_kind_of(path) == Kind::kFile; }
inline bool is_folder(const fs::path& path) { return target_kind_of(path) == Kind::kFolder; }

/// Whether a file may have this name. Windows reads others, such as `NUL` and `a:b`, as something else.
bool is_valid_name(const fs::path& name);

/// The names in a folder, hidden ones included.
std::set<fs::path> entries_of(const fs::path& folder);

/// Absolute and free of links. Its end need not exist.
fs::path resolved(const fs::path& path);

/// What a link names, which may be relative to its folder or be another link. Empty if it cannot be read.
fs::path link_target(const fs::path& link);

/// Empty if it has been removed.
fs::path current_folder();

/// With those above it, unless they exist.
void create_folders(const fs::path& folder);

/// In one step, within one file system. `to` must be absent.
void rename(const fs::path& from, const fs::path& to);

/// False, with nothing changed, if it holds something, is in use, or is no folder.
bool remove_empty_folder(const fs::path& folder);

/// Renames a folder over an empty one. False, with nothing changed, if that holds something or is in use.
bool replace_empty_folder(const fs::path& from, const fs::path& to);

/// Removes a file, a link or a whole folder, if it exists. Never follows a link.
void remove_all(const fs::path& path);

/// Claims a folder, not a link to one, until the lock is destroyed or the process ends.
class FolderLock {
 public:
  explicit FolderLock(const fs::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

  /// False if another process has the claim.
  [[nodiscard]] bool is_held() const { return handle_.has_value(); }

 private:
  std::optional<std::intptr_t> handle_;
};

}  // namespace nybble::os
