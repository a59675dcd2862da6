#include "checkpoint/views.hpp"

#include <algorithm>
#include <numeric>

#include "checkpoint/files/file.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

const char* advanced(const Tensor& tensor, int64_t bytes) {
  return tensor.data() == nullptr ? nullptr : tensor.data<char>() + bytes;
}

/// Of a contiguous tensor, from element `first` on.
Tensor elements_of(const Tensor& tensor, int64_t first, Shape shape) {
  return view_as(tensor, tensor.dtype(), std::move(shape), first * size_of(tensor.dtype()));
}

Tensor unnested_scales(const QuantizedTensor& q, int64_t first, int64_t count) {
  const Tensor book = q.code_book.value().to({});
  const float offset = *q.nested_offset.value().to({}).data<float>();
  const int64_t first_group = first / NestedScales::kBlockSize;
  const int64_t groups = ceil_div(first + count, NestedScales::kBlockSize) - first_group;
  const Tensor factors = elements_of(q.nested_scales.value(), first_group, {groups}).to({});
  Tensor scales = Tensor::empty(DType::kFloat32, {count});
  for (int64_t block = first; block < first + count; ++block) {
    scales.data<float>()[block - first] =
        NestedScales::decode(book.data<float>()[q.scales.data<uint8_t>()[block]],
                             factors.data<float>()[block / NestedScales::kBlockSize - first_group], offset);
  }
  return scales;
}

}  // namespace

Tensor view_as(const Tensor& tensor, DType dtype, Shape shape, int64_t offset) {
  return {advanced(tensor, offset), dtype, std::move(shape), tensor.device(), {}, tensor.owner()};
}

Tensor widened(const Tensor& tensor) {
  if (tensor.data() == nullptr) return {nullptr, DType::kFloat32, tensor.shape()};
  const Tensor source = tensor.to({});
  Tensor result = Tensor::empty(DType::kFloat32, tensor.shape());
  for (int64_t i = 0; i < source.numel(); ++i) {
    result.data<float>()[i] = source.dtype() == DType::kFloat8E8M0
                                  ? E8M0::decode(source.data<uint8_t>()[i])
                                  : load_float(source.data(), source.dtype(), i);
  }
  return result;
}

Tensor float_tensor(const std::vector<float>& values, Shape shape) {
  Tensor tensor = Tensor::empty(DType::kFloat32, std::move(shape));
  std::ranges::copy(values, tensor.data<float>());
  return tensor;
}

int64_t matrix_count(const Shape& shape) { return checked_numel(leading(shape, 2)); }

int64_t row_count(const Shape& shape) { return shape.size() < 2 ? 1 : shape[shape.size() - 2]; }

Tensor rows_of(const Tensor& tensor, RowRange range) {
  const Shape strides(tensor.strides().end() - 2, tensor.strides().end());
  const int64_t first = range.matrix * tensor.strides()[0] + range.first * strides[0];
  return {advanced(tensor, first * size_of(tensor.dtype())),
          tensor.dtype(),
          {range.count, tensor.shape().back()},
          tensor.device(),
          strides,
          tensor.owner()};
}

int64_t row_step(const QuantizedTensor& q) {
  if (blocking_of(q.format) == Blocking::kFlat)
    return q.block_size.cols / std::gcd(q.block_size.cols, q.shape.back());
  return greater<int64_t>(q.block_size.rows, 1);
}

QuantizedTensor rows_of(const QuantizedTensor& q, RowRange range) {
  const QuantizedView view = view_of(q);
  const bool flat = blocking_of(q.format) == Blocking::kFlat;
  const int64_t row = range.matrix * view.rows + range.first;
  if ((flat ? row : range.first) % row_step(q) != 0) {
    fail("{} of shape {} cannot be cut at row {} of matrix {}: a block spans it", name_of(q.format), q.shape,
         range.first, range.matrix);
  }
  QuantizedTensor part{.format = q.format,
                       .shape = {range.count, view.cols},
                       .global_scale_divides = q.global_scale_divides,
                       .block_size = q.block_size};
  if (flat) {
    const int64_t first = row * view.cols;
    const int64_t count = range.count * view.cols;
    const int64_t blocks = ceil_div(count, view.block_cols);
    part.codes = elements_of(q.codes, first / 2, {ceil_div(count, 2)});
    part.scales = q.nested_scales ? unnested_scales(q, first / view.block_cols, blocks)
                                  : elements_of(q.scales, first / view.block_cols, {blocks});
    return part;
  }
  const int64_t row_bytes = q.codes.numel() / view.total_rows();
  part.codes = elements_of(q.codes, row * row_bytes, {range.count, row_bytes});
  part.scales = elements_of(q.scales, view.scale_index<Fp8>(row, 0),
                            {ceil_div(range.count, view.block_rows), view.blocks_per_row()});
  if (q.global_scale) {
    const int64_t rows_each = view.global.rows_each;
    part.global_scale = elements_of(*q.global_scale, rows_each == 0 ? 0 : row / rows_each,
                                    rows_each == 1 ? Shape{range.count} : Shape{});
  }
  return part;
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
