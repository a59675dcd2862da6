#pragma once

// Views of CPU tensors and quantized weights, which copy nothing unless they say so.

#include <vector>

#include "core/math.hpp"
#include "nybble/quantized.hpp"

namespace nybble::checkpoint {

/// The bytes of a contiguous tensor, from `offset` on, as another type and shape.
Tensor view_as(const Tensor& tensor, DType dtype, Shape shape, int64_t offset = 0);

/// A float32 copy of floating or E8M0 values. A tensor without memory gives one without.
Tensor widened(const Tensor& tensor);

/// A float32 tensor that owns these values.
Tensor float_tensor(const std::vector<float>& values, Shape shape);

/// Rows of one matrix of a stack. A plain matrix is a stack of one.
struct RowRange {
  int64_t matrix = 0;
  int64_t first = 0;
  int64_t count = 0;
};

int64_t matrix_count(const Shape& shape);
int64_t row_count(const Shape& shape);

/// Of a tensor with two or three axes and any strides.
Tensor rows_of(const Tensor& tensor, RowRange range);

/// `rows_of` can cut `q` at the multiples of this.
int64_t row_step(const QuantizedTensor& q);

/// Of checked, contiguous parts. Nested scales are copied to the float32 values that they stand for.
QuantizedTensor rows_of(const QuantizedTensor& q, RowRange range);

/// Of all its parts.
void release_pages(const QuantizedTensor& q);

/// The bytes of all its parts.
int64_t nbytes(const QuantizedTensor& q);

}  // namespace nybble::checkpoint
