#pragma once

// Files as bytes. Every failure is an Error that opens with the file's path.

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "core/math.hpp"
#include "nybble/tensor.hpp"
#include "os/files.hpp"

namespace nybble::checkpoint {

struct MappedFile {
  std::string_view bytes;
  std::shared_ptr<void> owner;
};

/// Copy-on-write, so that nothing done to the memory reaches the file. Refuses Git LFS pointers.
MappedFile map_file(const fs::path& path);

/// If `view` is of a mapped file, takes its pages out of this process's memory, with any changes made to
/// them. Touching them reads the file again.
void release_pages(const Tensor& view);

void write_file(const fs::path& path, std::string_view bytes);

}  // namespace nybble::checkpoint
