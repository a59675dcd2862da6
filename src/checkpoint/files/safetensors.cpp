#include "checkpoint/files/safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "checkpoint/files/json.hpp"
#include "core/shape.hpp"

namespace nybble::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little);
constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr const char* kMetadataKey = "__metadata__";

struct ElementType {
  std::string_view name;
  DType dtype;
  int64_t bits;
};

constexpr auto kElementTypes = std::to_array<ElementType>({
    {"F32", DType::kFloat32, 32},
    {"F16", DType::kFloat16, 16},
    {"BF16", DType::kBFloat16, 16},
    {"F64", DType::kFloat64, 64},
    {"F8_E4M3", DType::kFloat8E4M3, 8},
    {"F8_E5M2", DType::kFloat8E5M2, 8},
    {"F8_E4M3FNUZ", DType::kFloat8E4M3Fnuz, 8},
    {"F8_E5M2FNUZ", DType::kFloat8E5M2Fnuz, 8},
    {"F8_E8M0", DType::kFloat8E8M0, 8},
    {"BOOL", DType::kBool, 8},
    {"U8", DType::kUInt8, 8},
    {"I8", DType::kInt8, 8},
    {"U16", DType::kUInt16, 16},
    {"I16", DType::kInt16, 16},
    {"U32", DType::kUInt32, 32},
    {"I32", DType::kInt32, 32},
    {"U64", DType::kUInt64, 64},
    {"I64", DType::kInt64, 64},
    {"C64", DType::kComplex64, 64},
    {"F4", DType::kUInt8, 4},
    {"F6_E2M3", DType::kUInt8, 6},
    {"F6_E3M2", DType::kUInt8, 6},
});

/// One tensor of a header, checked on its own.
struct Entry {
  std::string name;
  const ElementType* type;
  Shape shape;
  int64_t begin;
  int64_t end;
};

Entry parse_entry(const std::string& name, const Json& fields) {
  const Json& dtype = member(fields, "dtype");
  const auto* type = std::ranges::find(kElementTypes, string_of(dtype), &ElementType::name);
  if (type == kElementTypes.end()) fail("its dtype is {}, which safetensors does not have", excerpt(dtype));
  const auto shape = sizes_of(member(fields, "shape"));
  if (!shape) fail("its shape is {}, not at most 32 lengths", excerpt(member(fields, "shape")));
  const auto range = sizes_of(member(fields, "data_offsets"));
  if (!range || range->size() != 2 || range->front() > range->back()) {
    fail("its data_offsets are {}, not a begin and an end below 2^62",
         excerpt(member(fields, "data_offsets")));
  }
  const int64_t bits = checked_numel(*shape) * type->bits;
  if (bits % 8 != 0 || bits / 8 != range->back() - range->front()) {
    fail("{} of shape {} takes {} bytes, but its data_offsets are {}", type->name, *shape,
         static_cast<double>(bits) / 8, *range);
  }
  return {name, type, *shape, range->front(), range->back()};
}

void check_coverage(std::vector<Entry>& entries, int64_t data_bytes, const fs::path& path) {
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.begin, entry.end); });
  int64_t covered = 0;
  std::string_view previous;
  for (const Entry& entry : entries) {
    if (entry.begin < covered) fail_in(path, "tensor {:?} overlaps tensor {:?}", entry.name, previous);
    if (entry.end > data_bytes) {
      fail_in(path,
              "it is truncated: tensor {:?} ends at byte {} of the data, which has {}; download it again",
              entry.name, entry.end, data_bytes);
    }
    if (entry.begin > covered) {
      fail_in(path, "the {} bytes before tensor {:?} belong to no tensor", entry.begin - covered, entry.name);
    }
    covered = entry.end;
    previous = entry.name;
  }
  if (covered < data_bytes) fail_in(path, "its last {} bytes belong to no tensor", data_bytes - covered);
}

/// From a file's first bytes and its whole size.
size_t header_length(std::string_view bytes, size_t file_size, const fs::path& path) {
  if (bytes.size() <= kLengthBytes) {
    fail_in(path, "it is truncated: it has only {} bytes; download it again", bytes.size());
  }
  if (bytes[kLengthBytes] != '{') fail_in(path, "it is not a safetensors file: no JSON header opens it");
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail_in(path, "its header claims {} bytes, more than the limit of {}", length, kMaxJsonBytes);
  }
  if (length > file_size - kLengthBytes) {
    fail_in(path, "it is truncated: it has {} bytes, but its header alone has {}; download it again",
            file_size, length);
  }
  return length;
}

/// The shape of a sub-byte tensor's bytes: its rows if they end on a byte, otherwise flat.
Shape byte_shape(const Entry& entry) {
  const int64_t row_bits = entry.shape.back() * entry.type->bits;
  return row_bits % 8 == 0 ? appended(leading(entry.shape, 1), row_bits / 8) : Shape{entry.end - entry.begin};
}

/// `header` has the same text as the start of `file`.
Safetensors describe(std::string_view header, const MappedFile& file, const fs::path& path) {
  const std::string_view data = file.bytes.substr(kLengthBytes + header.size());
  Safetensors result;
  std::vector<Entry> entries;
  parse_members(header, path, "its header", [&](const std::string& name, const Json& fields) {
    if (name == kMetadataKey) {
      for (const auto& [key, value] : fields.items()) {
        if (value.is_string()) result.metadata[key] = string_of(value);
      }
      return;
    }
    try {
      entries.push_back(parse_entry(name, fields));
    } catch (const ArgumentError& error) {
      fail_in(path, "tensor {:?}: {}", name, error.what());
    }
  });
  check_coverage(entries, std::ssize(data), path);
  for (const Entry& entry : entries) {
    const bool sub_byte = entry.type->bits < 8;
    if (sub_byte) result.sub_byte[entry.name] = {std::string(entry.type->name), entry.shape};
    result.tensors[entry.name] = Tensor(data.data() + entry.begin, entry.type->dtype,
                                        sub_byte ? byte_shape(entry) : entry.shape, {}, {}, file.owner);
  }
  return result;
}

/// At least the bytes of a tensor's member of a header. That is over ten for each JSON value in it, so a
/// header within the limit on bytes is within the one on values too.
size_t member_bound(const std::string& name, size_t axes) {
  constexpr size_t kKeyBytes = 64;     // The fields' names, the type and the punctuation.
  constexpr size_t kNumberBytes = 20;  // With its comma.
  return dump(name).size() + kKeyBytes + kNumberBytes * (axes + 2);
}

}  // namespace

int64_t total_bytes(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.nbytes();
  return bytes;
}

Safetensors parse_safetensors(const MappedFile& file, const fs::path& path) {
  return describe(file.bytes.substr(kLengthBytes, header_length(file.bytes, file.bytes.size(), path)), file,
                  path);
}

Safetensors read_safetensors(const fs::path& path, os::Mapping::Mode mode) {
  // The mapping stays untouched, so a file that shrinks meanwhile gives an error and not a signal.
  const os::File file(path, os::File::Mode::kRead);
  const MappedFile mapped = map_file(file, mode);
  std::string header(header_length(read_start(file, kTellingBytes), mapped.bytes.size(), path), '\0');
  file.read(kLengthBytes, header);
  return describe(header, mapped, path);
}

SafetensorsLayout::SafetensorsLayout(const ByName<std::string>& metadata)
    : metadata_(&metadata),
      header_bound_(member_bound(kMetadataKey, 0) + dump(metadata).size() +
                    metadata.size() * (kMaxJsonBytes / kMaxJsonValues)) {}

const std::string& SafetensorsLayout::add(const std::string& name, const Tensor& tensor,
                                          const StoredType* sub_byte) {
  const auto* type = sub_byte != nullptr
                         ? std::ranges::find(kElementTypes, sub_byte->dtype, &ElementType::name)
                         : std::ranges::find(kElementTypes, tensor.dtype(), &ElementType::dtype);
  Slot slot{.type = type->name,
            .shape = sub_byte != nullptr ? sub_byte->shape : tensor.shape(),
            .alignment = size_of(tensor.dtype()),
            .end = tensor.nbytes()};
  header_bound_ += member_bound(name, slot.shape.size());
  return slots_.emplace(name, std::move(slot)).first->first;
}

bool SafetensorsLayout::has_room_for(const Tensors& tensors) const {
  size_t bytes = header_bound_;
  for (const auto& [name, tensor] : tensors) bytes += member_bound(name, kMaxAxes);
  return bytes <= kMaxJsonBytes;
}

std::string SafetensorsLayout::place() {
  // The format allows no padding, so the widest elements go first.
  for (const int64_t alignment : {8, 4, 2, 1}) {
    for (auto& [name, slot] : slots_) {
      if (slot.alignment != alignment) continue;
      slot.begin = data_bytes_;
      data_bytes_ = slot.end += slot.begin;
    }
  }
  // Written as text, since a tree of JSON values would take ten times the memory.
  std::string header = std::string(kLengthBytes, ' ') + '{';
  header.reserve(header_bound_);
  if (!metadata_->empty()) header += text("{}:{}", dump(kMetadataKey), dump(*metadata_));
  for (const auto& [name, slot] : slots_) {
    header +=
        text(R"({}{}:{{"data_offsets":[{},{}],"dtype":"{}","shape":[{}]}})", header.back() == '{' ? "" : ",",
             dump(name), slot.begin, slot.end, slot.type, fmt::join(slot.shape, ","));
  }
  header += '}';
  header.resize(round_up(header.size(), kLengthBytes), ' ');
  const uint64_t length = header.size() - kLengthBytes;
  std::memcpy(header.data(), &length, kLengthBytes);
  return header;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, SafetensorsLayout layout)
    : layout_(std::move(layout)), file_(path, os::File::Mode::kCreate) {
  const std::string header = layout_.place();
  header_bytes_ = std::ssize(header);
  file_.reserve(header_bytes_ + layout_.data_bytes());
  file_.write(0, header);
}

void SafetensorsWriter::append(std::string_view name, const Tensor& piece) {
  const auto found = layout_.slots().find(name);
  if (found == layout_.slots().end() || piece.nbytes() > found->second.end - found->second.begin) {
    fail_in(file_.path(), "its header has no room for {} more bytes of tensor {:?}", piece.nbytes(), name);
  }
  file_.write(header_bytes_ + found->second.begin, {piece.data<char>(), static_cast<size_t>(piece.nbytes())});
  found->second.begin += piece.nbytes();
}

void SafetensorsWriter::finish() {
  for (const auto& [name, slot] : layout_.slots()) {
    if (slot.begin != slot.end) fail_in(file_.path(), "tensor {:?} was not written to its end", name);
  }
  file_.sync();
}

}  // namespace nybble::checkpoint
