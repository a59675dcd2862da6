#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "nybble/context.hpp"
#include "nybble/error.hpp"

namespace nybble {

/// Operations compute with the first three. The rest hold codes, scales, offsets and checkpoint data.
enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
  kFloat8E8M0,
  kBool,
  kUInt8,
  kInt8,
  kUInt16,
  kInt16,
  kUInt32,
  kInt32,
  kUInt64,
  kInt64,
  kComplex64,
};

/// Bytes per element.
NYBBLE_API std::int64_t size_of(DType dtype);

/// PyTorch's name for the type, such as "bfloat16".
NYBBLE_API std::string_view name_of(DType dtype);

using Shape = std::vector<std::int64_t>;

/// A strided view of memory on one device. Copies are shallow and, as with `std::span`, a const view does
/// not make the elements const. Operations write only to their outputs.
class NYBBLE_API Tensor {
 public:
  /// No elements: shape [0].
  Tensor();

  /// Strides count elements; none means row-major. `owner`, if any, is kept alive by every copy.
  Tensor(const void* data, DType dtype, Shape shape, Device device = {}, Shape strides = {},
         std::shared_ptr<void> owner = {});

  /// Uninitialized and row-major, from the context's allocator.
  static Tensor empty(DType dtype, Shape shape, Device device = {}, const Context& context = {});

  /// Row-major on `device`: this view if it already is, otherwise a copy. A copy between two devices has
  /// finished when this returns.
  [[nodiscard]] Tensor to(Device device, const Context& context = {}) const;

  template <class T = void>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_);
  }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const Shape& strides() const { return strides_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] const std::shared_ptr<void>& owner() const { return owner_; }
  [[nodiscard]] std::int64_t numel() const { return numel_; }
  [[nodiscard]] std::int64_t nbytes() const { return numel_ * size_of(dtype_); }
  [[nodiscard]] bool is_contiguous() const;

 private:
  void* data_;
  DType dtype_;
  Device device_;
  Shape shape_;
  Shape strides_;
  std::int64_t numel_;
  std::shared_ptr<void> owner_;
};

}  // namespace nybble
