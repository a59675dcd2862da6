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

std::string_view header_of(std::string_view bytes, const fs::path& path) {
  if (bytes.size() <= kLengthBytes) {
    fail_in(path, "it is truncated: it has only {} bytes; download it again", bytes.size());
  }
  if (bytes[kLengthBytes] != '{') fail_in(path, "it is not a safetensors file: no JSON header opens it");
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail_in(path, "its header claims {} bytes, more than the limit of {}", length, kMaxJsonBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail_in(path, "it is truncated: it has {} bytes, but its header alone has {}; download it again",
            bytes.size(), length);
  }
  return bytes.substr(kLengthBytes, length);
}

/// The shape of a sub-byte tensor's bytes: its rows if they end on a byte, otherwise flat.
Shape byte_shape(const Entry& entry) {
  const int64_t row_bits = entry.shape.back() * entry.type->bits;
  return row_bits % 8 == 0 ? appended(leading(entry.shape, 1), row_bits / 8) : Shape{entry.end - entry.begin};
}

}  // namespace

int64_t total_bytes(const Tensors& tensors) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.nbytes();
  return bytes;
}

Safetensors parse_safetensors(const MappedFile& file, const fs::path& path) {
  const std::string_view header_text = header_of(file.bytes, path);
  const std::string_view data = file.bytes.substr(kLengthBytes + header_text.size());
  const Json header = parse_object(header_text, path, "its header");

  Safetensors result;
  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
    if (name == kMetadataKey) {
      for (const auto& [key, value] : fields.items()) {
        if (value.is_string()) result.metadata[key] = string_of(value);
      }
      continue;
    }
    try {
      entries.push_back(parse_entry(name, fields));
    } catch (const ArgumentError& error) {
      fail_in(path, "tensor {:?}: {}", name, error.what());
    }
  }
  check_coverage(entries, std::ssize(data), path);
  for (const Entry& entry : entries) {
    const bool sub_byte = entry.type->bits < 8;
    if (sub_byte) result.sub_byte[entry.name] = {std::string(entry.type->name), entry.shape};
    result.tensors[entry.name] = Tensor(data.data() + entry.begin, entry.type->dtype,
                                        sub_byte ? byte_shape(entry) : entry.shape, {}, {}, file.owner);
  }
  return result;
}

Safetensors read_safetensors(const fs::path& path) { return parse_safetensors(map_file(path), path); }

SafetensorsLayout lay_out(const Safetensors& contents) {
  SafetensorsLayout result;
  Json header = Json::object();
  for (const auto& [key, value] : contents.metadata) header[kMetadataKey][key] = value;
  // The format allows no padding, so the widest elements go first.
  for (const int64_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : contents.tensors) {
      if (size_of(tensor.dtype()) != width) continue;
      const auto* element = std::ranges::find(kElementTypes, tensor.dtype(), &ElementType::dtype);
      const StoredType type = contents.sub_byte.contains(name)
                                  ? contents.sub_byte.at(name)
                                  : StoredType{std::string(element->name), tensor.shape()};
      const SafetensorsLayout::Range range{result.data_bytes, result.data_bytes + tensor.nbytes()};
      header[name] = {
          {"dtype", type.dtype}, {"shape", type.shape}, {"data_offsets", {range.begin, range.end}}};
      result.ranges[name] = range;
      result.data_bytes = range.end;
    }
  }
  std::string json = dump(header);
  json.resize(round_up(json.size(), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{json.size()});
  result.header = std::string(length.begin(), length.end()) + json;
  return result;
}

SafetensorsWriter::SafetensorsWriter(const fs::path& path, SafetensorsLayout layout)
    : path_(path), layout_(std::move(layout)), file_(path, os::File::Mode::kCreate) {
  file_.reserve(std::ssize(layout_.header) + layout_.data_bytes);
  file_.write(0, layout_.header);
}

void SafetensorsWriter::append(std::string_view name, const Tensor& piece) {
  const auto found = layout_.ranges.find(name);
  if (found == layout_.ranges.end() || piece.nbytes() > found->second.end - found->second.begin) {
    fail_in(path_, "its header has no room for {} more bytes of tensor {:?}", piece.nbytes(), name);
  }
  file_.write(std::ssize(layout_.header) + found->second.begin,
              {piece.data<char>(), static_cast<size_t>(piece.nbytes())});
  found->second.begin += piece.nbytes();
}

void SafetensorsWriter::finish() const {
  for (const auto& [name, range] : layout_.ranges) {
    if (range.begin != range.end) fail_in(path_, "tensor {:?} was not written to its end", name);
  }
  file_.sync();
}

void write_safetensors(const fs::path& path, const Safetensors& contents) {
  SafetensorsWriter writer(path, lay_out(contents));
  for (const auto& [name, tensor] : contents.tensors) writer.append(name, tensor);
  writer.finish();
}

}  // namespace nybble::checkpoint
