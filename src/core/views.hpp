#pragma once

// Other ways to see a tensor's memory. None of them reads it, so they serve every device.

#include "core/shape.hpp"

namespace nybble {

/// The memory of `tensor` from `offset` bytes on, as another type and shape. No strides means row-major.
inline Tensor view_as(const Tensor& tensor, DType dtype, Shape shape, int64_t offset = 0,
                      Shape strides = {}) {
  const char* data = tensor.data() == nullptr ? nullptr : tensor.data<char>() + offset;
  return {data, dtype, std::move(shape), tensor.device(), std::move(strides), tensor.owner()};
}

/// The elements of a contiguous tensor from number `first` on, in another shape.
inline Tensor elements_of(const Tensor& tensor, int64_t first, Shape shape, Shape strides = {}) {
  return view_as(tensor, tensor.dtype(), std::move(shape), first * size_of(tensor.dtype()),
                 std::move(strides));
}

/// `count` entries along `axis`, from `first` on.
inline Tensor narrowed(const Tensor& tensor, size_t axis, int64_t first, int64_t count) {
  Shape shape = tensor.shape();
  shape[axis] = count;
  return elements_of(tensor, first * tensor.strides()[axis], std::move(shape), tensor.strides());
}

}  // namespace nybble
