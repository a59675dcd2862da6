#pragma once

// Files as bytes. Every failure is an Error that opens with the file's path.

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "nybble/tensor.hpp"

namespace nybble::checkpoint {

namespace fs = std::filesystem;

/// With control characters and invalid UTF-8 escaped, so that a terminal shows it and does not obey it.
std::string printable(std::string_view raw);

template <class... Args>
[[noreturn]] void fail_in(const fs::path& file, fmt::format_string<Args...> cause, Args&&... args) {
  fail<Error>("{}: {}", printable(file.native()), vtext(cause, fmt::make_format_args(args...)));
}

/// Throws with the system's words for `errno` if `result` is negative.
void check_system_call(int64_t result, const fs::path& file, std::string_view action);

class Descriptor {
 public:
  Descriptor(const fs::path& path, int flags);
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<void> owner;
};

/// Copy-on-write, so that nothing done to the memory reaches the file. Refuses Git LFS pointers.
MappedFile map_file(const fs::path& path);

/// If `view` is of a mapped file, takes its pages out of this process's memory, with any changes made to
/// them. Touching them reads the file again.
void release_pages(const Tensor& view);

/// A new file. Its whole size is reserved first, so that a full disk is found before any work is done.
class OutputFile {
 public:
  OutputFile(fs::path path, int64_t size);

  void write(int64_t offset, std::string_view bytes) const;
  /// Returns once the bytes are on the disk.
  void sync() const;

 private:
  fs::path path_;
  Descriptor descriptor_;
};

void write_file(const fs::path& path, std::string_view bytes);

}  // namespace nybble::checkpoint
