#pragma once

// Files as bytes. Every failure is an Error that opens with the file's path.

#include <functional>
#include <map>
#include <memory>
#include <set>

#include "core/math.hpp"
#include "nybble/tensor.hpp"
#include "os/files.hpp"
#include "os/folders.hpp"
#include "os/memory.hpp"

namespace nybble::checkpoint {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

/// True of a broken link too, so that opening it reports the fault.
inline bool is_present(const fs::path& path) { return os::kind_of(path) != os::Kind::kAbsent; }

/// Whether a path, as some file gives it, names something below its own folder. Links do not count, since in
/// the Hugging Face cache every file is a link out of its folder.
bool stays_in_folder(const fs::path& path);

/// Spells paths below a folder as its listings do. On Windows and macOS one file answers to several
/// spellings, so only these can be compared. The folder must not change meanwhile.
class Spelling {
 public:
  explicit Spelling(fs::path folder) : folder_(std::move(folder)) {}

  /// Both the argument and the result are relative to the folder.
  fs::path of(const fs::path& file);
  std::set<fs::path> of(const std::set<fs::path>& files);

 private:
  fs::path folder_;
  std::map<fs::path, std::set<fs::path>> listings_;
};

/// A file's name as its folder lists it, or as given if the folder cannot be listed.
fs::path listed_name(const fs::path& file);

/// Remembers files as they were before they were read, to tell afterwards whether what was read still holds.
class Watch {
 public:
  /// The file need not exist.
  void add(const fs::path& path) { versions_.emplace(path, os::version_of(path)); }
  void add(const Watch& other) { versions_.insert(other.versions_.begin(), other.versions_.end()); }

  /// Throws if a file was written, replaced, created or removed, or if mapped bytes could not be read.
  void check() const;

  /// Runs `work` on the files' contents, then checks. If `work` fails too, the change is the error to report.
  void check_after(const std::function<void()>& work) const;

  [[nodiscard]] std::vector<fs::path> paths() const;

 private:
  std::map<fs::path, std::optional<os::FileVersion>> versions_;
};

/// Enough of a file's start to tell what it is.
inline constexpr size_t kTellingBytes = 64;

/// At most the first `limit` bytes. Refuses Git LFS pointers.
std::string read_start(const os::File& file, size_t limit);

struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<void> owner;  ///< Points to the first byte.
};

MappedFile map_file(const os::File& file, os::Mapping::Mode mode);

/// If `view` is of a mapped file, takes its pages and their neighbours out of this process's memory. Changes
/// made to them may be lost. Touching them reads the file again.
void release_pages(const Tensor& view);

/// All the bytes of the mapped file that `view` is part of. Empty if it is not of one.
Tensor whole_mapping(const Tensor& view);

/// The bytes of a contiguous view of `file`'s mapping, read into memory of their own.
Tensor read_copy(const os::File& file, const Tensor& view);

/// Hands the file to `take` piece by piece, so that its size costs no memory.
void for_each_piece(const os::File& file, const std::function<void(int64_t offset, std::string_view)>& take);

/// Of contiguous tensors, whose pages it releases.
bool are_same_tensor(const Tensor& first, const Tensor& second);

bool have_same_bytes(const fs::path& first, const fs::path& second);

void write_file(const fs::path& path, std::string_view bytes);

}  // namespace nybble::checkpoint
