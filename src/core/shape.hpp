#pragma once

#include "core/math.hpp"
#include "nybble/tensor.hpp"

namespace nybble {

/// The product of the lengths. Throws if one is negative or the product is absurd.
int64_t checked_numel(const Shape& shape);

/// `shape` without its last `count` axes.
inline Shape leading(const Shape& shape, size_t count) {
  return {shape.begin(), shape.end() - static_cast<std::ptrdiff_t>(lesser(count, shape.size()))};
}

inline Shape appended(Shape shape, int64_t length) {
  shape.push_back(length);
  return shape;
}

inline bool same_but_for_ones(Shape a, Shape b) {
  std::erase(a, 1);
  std::erase(b, 1);
  return a == b;
}

/// A view with the last two axes swapped.
inline Tensor transposed(const Tensor& tensor) {
  Shape shape = tensor.shape();
  Shape strides = tensor.strides();
  std::swap(shape.back(), shape[shape.size() - 2]);
  std::swap(strides.back(), strides[shape.size() - 2]);
  return {tensor.data(), tensor.dtype(), shape, tensor.device(), strides, tensor.owner()};
}

}  // namespace nybble
