#include "nybble/tensor.hpp"

#include <array>

#include "core/fail.hpp"
#include "core/math.hpp"
#include "core/shape.hpp"
#include "nybble/info.hpp"

namespace nybble {
namespace {

struct DTypeFacts {
  std::string_view name;
  int64_t size;
};

// In the order of DType.
constexpr std::array<DTypeFacts, 19> kDTypes = {{
    {"float32", 4},        {"float16", 2},     {"bfloat16", 2},        {"float64", 8},
    {"float8_e4m3fn", 1},  {"float8_e5m2", 1}, {"float8_e4m3fnuz", 1}, {"float8_e5m2fnuz", 1},
    {"float8_e8m0fnu", 1}, {"bool", 1},        {"uint8", 1},           {"int8", 1},
    {"uint16", 2},         {"int16", 2},       {"uint32", 4},          {"int32", 4},
    {"uint64", 8},         {"int64", 8},       {"complex64", 8},
}};

}  // namespace

int64_t size_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).size; }

std::string_view name_of(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }

std::string name_of(Device device) {
  if (device.type == DeviceType::kCpu) return "cpu";
  constexpr std::array kNames = {"cpu", "cuda", "hip", "sycl"};  // in the order of DeviceType
  return text("{}:{}", kNames.at(static_cast<size_t>(device.type)), device.index);
}

int64_t checked_numel(const Shape& shape) {
  // Leaves room to count bytes and to pad to whole tiles without overflow.
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  int64_t numel = 1;
  int64_t span = 1;
  for (const int64_t length : shape) {
    if (length < 0) fail("shape {} has a negative length", shape);
    if (length > kMaxElements / span) fail("shape {} has more than the limit of 2^48 elements", shape);
    span *= greater<int64_t>(length, 1);
    numel *= length;
  }
  return numel;
}

Tensor::Tensor() : Tensor(nullptr, DType::kUInt8, {0}) {}

Tensor::Tensor(const void* data, DType dtype, Shape shape, Device device, Shape strides,
               std::shared_ptr<void> owner)
    : data_(const_cast<void*>(data)),
      dtype_(dtype),
      device_(device),
      shape_(std::move(shape)),
      strides_(std::move(strides)),
      numel_(checked_numel(shape_)),
      owner_(std::move(owner)) {
  if (strides_.empty()) {
    strides_.resize(shape_.size());
    int64_t stride = 1;
    for (size_t axis = shape_.size(); axis-- > 0; stride *= shape_[axis]) strides_[axis] = stride;
  } else if (strides_.size() != shape_.size()) {
    fail("strides {} do not match shape {}; give one stride for each axis", strides_, shape_);
  }
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (size_t axis = shape_.size(); numel_ > 0 && axis-- > 0; expected *= shape_[axis]) {
    if (shape_[axis] != 1 && strides_[axis] != expected) return false;
  }
  return true;
}

}  // namespace nybble
