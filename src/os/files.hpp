#pragma once

// Files, and what tells one from another. Every failure is an Error that opens with the file's path.

#include <compare>
#include <cstdint>
#include <optional>
#include <span>

#include "core/paths.hpp"

namespace nybble::os {

/// The same for every name of one file, whether links or mounts lead to it.
struct FileId {
  std::uint64_t device = 0;
  std::uint64_t number = 0;
  std::uint64_t high_number = 0;  ///< Windows' ReFS numbers its files with 128 bits.

  friend auto operator<=>(const FileId&, const FileId&) = default;
};

/// Differs once a file has been written or replaced, even if its date was then set back.
struct FileVersion {
  FileId id;
  std::int64_t size = 0;
  std::int64_t written_ns = 0;
  std::int64_t changed_ns = 0;

  friend bool operator==(const FileVersion&, const FileVersion&) = default;
};

/// Of the file that `path` leads to, or nothing if there is none.
std::optional<FileVersion> version_of(const fs::path& path);

/// Of `path` itself, even if it is a symbolic link, or nothing if there is none.
std::optional<FileId> id_of(const fs::path& path);

/// Whether something is mounted on `path`, from another file system or from the same one.
bool is_mount_point(const fs::path& path);

class File {
 public:
  enum class Mode : std::uint8_t {
    kRead,    ///< A regular file.
    kCreate,  ///< A file that does not exist yet, for writing.
    kFolder,  ///< A folder, not a link to one, to sync.
  };

  File(fs::path path, Mode mode);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::intptr_t handle() const { return handle_; }
  [[nodiscard]] FileVersion version() const;

  /// Fills `bytes`. Throws if the file ends first.
  void read(std::int64_t offset, std::span<char> bytes) const;
  void write(std::int64_t offset, std::string_view bytes) const;

  /// Claims disk space where the file system can, so that a full disk is found before any work is done.
  void reserve(std::int64_t size) const;

  /// Returns once the bytes, or a folder's entries, are on the disk.
  void sync() const;

 private:
  fs::path path_;
  Mode mode_;
  std::intptr_t handle_;
};

/// Gives each folder the other's name in one step. False, with nothing changed, where that cannot be done.
[[nodiscard]] bool swap_folders(const fs::path& first, const fs::path& second);

}  // namespace nybble::os
