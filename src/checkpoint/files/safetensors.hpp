#pragma once

// The safetensors format: the length of a JSON header in 8 bytes, the header, then the tensors' bytes with no
// gap between them.

#include <map>
#include <string>

#include "checkpoint/files/file.hpp"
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

struct SafetensorsLayout {
  struct Range {
    int64_t begin = 0;
    int64_t end = 0;
  };

  std::string header;    ///< With the length before it.
  ByName<Range> ranges;  ///< Counted from the header's end.
  int64_t data_bytes = 0;
};

/// At least the bytes that these take in a header. A header for which the sum is within `kMaxJsonBytes` is
/// within the reader's other limits too.
size_t header_bound(const Tensors& tensors);
size_t header_bound(const ByName<std::string>& metadata);

/// Aligns each tensor to its element. The tensors need no memory.
SafetensorsLayout lay_out(const Safetensors& contents);

/// Writes a file whose tensors arrive one by one, in any order.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, SafetensorsLayout layout);

  /// Appends the bytes of a contiguous CPU tensor to those that `name` already has.
  void append(std::string_view name, const Tensor& piece);

  /// Checks that every tensor is whole, and returns once the file is on the disk.
  void finish() const;

 private:
  fs::path path_;
  SafetensorsLayout layout_;  // Its ranges shrink to what is not written yet.
  os::File file_;
};

}  // namespace nybble::checkpoint
