#include "checkpoint/views.hpp"

#include <algorithm>
#include <numeric>

#include "checkpoint/files/file.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"
#include "ops/slice.hpp"

namespace nybble::checkpoint {

Tensor float_tensor(const std::vector<float>& values, Shape shape) {
  Tensor tensor = Tensor::empty(DType::kFloat32, std::move(shape));
  std::ranges::copy(values, tensor.data<float>());
  return tensor;
}

Tensor rounded_to(const Tensor& values, DType dtype) {
  const Tensor wide = widened(values);
  Tensor result = Tensor::empty(dtype, values.shape());
  for (int64_t i = 0; i < wide.numel(); ++i) store_float(result.data(), dtype, i, wide.data<float>()[i]);
  return result;
}

bool have_same_values(const Tensor& a, const Tensor& b) {
  const Tensor first = widened(a);
  const Tensor second = widened(b);
  return std::equal(first.data<float>(), first.data<float>() + first.numel(), second.data<float>());
}

int64_t matrix_count(const Shape& shape) { return checked_numel(leading(shape, 2)); }

int64_t row_count(const Shape& shape) { return shape.size() < 2 ? 1 : shape[shape.size() - 2]; }

Tensor rows_of(const Tensor& tensor, RowRange range) {
  const Shape strides(tensor.strides().end() - 2, tensor.strides().end());
  const int64_t first = range.matrix * tensor.strides()[0] + range.first * strides[0];
  return elements_of(tensor, first, {range.count, tensor.shape().back()}, strides);
}

int64_t row_step(const QuantizedTensor& q) {
  if (blocking_of(q.format) == Blocking::kFlat)
    return q.block_size.cols / std::gcd(q.block_size.cols, q.shape.back());
  return greater<int64_t>(q.block_size.rows, 1);
}

QuantizedTensor rows_of(const QuantizedTensor& q, RowRange range) {
  const Context context;
  const Operation op("slice", {}, context);
  const int64_t rows = row_count(q.shape);
  QuantizedTensor all = q;
  // A block that runs over the flattened weight may span two matrices.
  if (blocking_of(q.format) == Blocking::kFlat || matrix_count(q.shape) == 1) {
    all.shape = {matrix_count(q.shape) * rows, q.shape.back()};
    range.first += range.matrix * rows;
  } else {
    all.shape = {matrix_count(q.shape), rows, q.shape.back()};
    all = without_first_axis(slice_in_place(op, all, 0, range.matrix, range.matrix + 1));
  }
  return slice_in_place(op, all, 0, range.first, range.first + range.count);
}

void release_pages(const QuantizedTensor& q) {
  for_each_part(q, [](std::string_view, const Tensor& part) { release_pages(part); });
}

int64_t nbytes(const QuantizedTensor& q) {
  int64_t bytes = 0;
  for_each_part(q, [&](std::string_view, const Tensor& part) { bytes += part.nbytes(); });
  return bytes;
}

}  // namespace nybble::checkpoint
