#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace nybble::os {

class File;

/// A file's first bytes as memory, read when touched. Writing to the file reaches the memory.
class Mapping {
 public:
  enum class Mode : std::uint8_t {
    kRead,
    /// Writing to the memory does not reach the file. Windows sets aside room for a copy of all of it.
    kCopyOnWrite,
  };

  Mapping(const File& file, std::size_t size, Mode mode);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::string_view bytes() const { return {data_, size_}; }

  /// Takes the pages that hold `part`, and their close neighbours, out of this process's memory. Changes made
  /// to them may be lost. Touching them reads the file again.
  void release(std::string_view part) const;

 private:
  char* data_ = nullptr;
  std::size_t size_;
};

/// Touching a mapped page that cannot be read, as after the file has shrunk, ends a process. While a guard
/// lives, a Mapping that was made under it turns to zeros instead, and `has_lost_mapping` becomes true.
/// The guard borrows a signal of the whole process, and hands any other cause of it to the earlier handler.
/// Windows lets no mapped file shrink, so there a guard does nothing.
class MappingGuard {
 public:
  MappingGuard();
  MappingGuard(const MappingGuard&) = delete;
  MappingGuard& operator=(const MappingGuard&) = delete;
  ~MappingGuard();
};

bool has_lost_mapping();

/// Asks for huge pages under large memory that is about to be written, whoever allocated it. Small pages
/// cost a fault each when first written and a page walk each when streamed.
void prefer_huge_pages(void* data, std::size_t bytes);

}  // namespace nybble::os
