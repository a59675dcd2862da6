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
Safetensors read_safetensors(const fs::path& path, os::Mapping::Mode mode = os::Mapping::Mode::kRead);
Safetensors parse_safetensors(const MappedFile& file, const fs::path& path);

/// The names, types and places of the tensors in a file that is to be written.
class SafetensorsLayout {
 public:
  struct Slot {
    std::string_view type;  ///< As the header names it.
    Shape shape;
    int64_t alignment = 1;
    int64_t begin = 0;  ///< Counted from the header's end, once `place` has run.
    int64_t end = 0;
  };

  /// `metadata` must outlive it.
  explicit SafetensorsLayout(const ByName<std::string>& metadata);

  /// `tensor` needs no memory. `sub_byte`, if given, is what its bytes hold. Returns the layout's own copy of
  /// the name.
  const std::string& add(const std::string& name, const Tensor& tensor, const StoredType* sub_byte = nullptr);

  /// The header takes no more bytes than this.
  [[nodiscard]] size_t header_bound() const { return header_bound_; }
  /// Whether the header would stay within all the reader's limits with these too.
  [[nodiscard]] bool has_room_for(const Tensors& tensors) const;

  /// Gives each tensor its place, aligned to its element. Returns the header, with its length before it.
  std::string place();

  [[nodiscard]] ByName<Slot>& slots() { return slots_; }
  [[nodiscard]] int64_t data_bytes() const { return data_bytes_; }

 private:
  const ByName<std::string>* metadata_;
  ByName<Slot> slots_;
  size_t header_bound_;
  int64_t data_bytes_ = 0;
};

/// Writes a file whose tensors arrive one by one, in any order.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const fs::path& path, SafetensorsLayout layout);

  /// Appends the bytes of a contiguous CPU tensor to those that `name` already has.
  void append(std::string_view name, const Tensor& piece);

  /// Checks that every tensor is whole, and returns once the file is on the disk.
  void finish();

 private:
  int64_t header_bytes_ = 0;
  SafetensorsLayout layout_;  // Its slots shrink to what is not written yet.
  os::File file_;
};

}  // namespace nybble::checkpoint
