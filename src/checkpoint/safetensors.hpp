#pragma once

// The safetensors format: the length of a JSON header in 8 bytes, the header, then the tensors' bytes with no
// gap between them.

#include <map>
#include <string>

#include "checkpoint/file.hpp"
#include "nybble/tensor.hpp"

namespace nybble::checkpoint {

template <class Value>
using ByName = std::map<std::string, Value, std::less<>>;
using Tensors = ByName<Tensor>;

int64_t total_bytes(const Tensors& tensors);

/// How a header describes a tensor.
struct StoredType {
  std::string dtype;
  Shape shape;
};

struct Safetensors {
  Tensors tensors;  ///< Views of the file, which each keeps alive. They need not be aligned.
  ByName<std::string> metadata;
  /// The tensors of 4- and 6-bit types, which DType lacks. `tensors` holds their bytes as uint8.
  ByName<StoredType> sub_byte;
};

/// Maps the file and checks its header. Reads no tensor.
Safetensors read_safetensors(const fs::path& path);
Safetensors parse_safetensors(const MappedFile& file, const fs::path& path);

/// Writes a file whose tensors arrive one by one, in any order. Each is aligned to its element.
class SafetensorsWriter {
 public:
  /// The tensors of `layout` give names, types and shapes, and need no memory.
  SafetensorsWriter(const fs::path& path, const Safetensors& layout);

  /// Appends the bytes of a contiguous CPU tensor to those that `name` already has.
  void append(std::string_view name, const Tensor& piece);

  /// Checks that every tensor is whole, and returns once the file is on the disk.
  void finish() const;

 private:
  struct Unwritten {
    int64_t begin = 0;
    int64_t end = 0;
  };

  fs::path path_;
  ByName<Unwritten> unwritten_;  // Counted from the header's end.
  int64_t data_bytes_ = 0;
  std::string header_;
  OutputFile file_;

  std::string lay_out(const Safetensors& layout);
};

/// Of contiguous CPU tensors.
void write_safetensors(const fs::path& path, const Safetensors& contents);

}  // namespace nybble::checkpoint
