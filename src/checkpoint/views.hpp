#pragma once

// Views of CPU tensors and quantized weights, which copy nothing unless they say so.

#include <vector>

#include "core/views.hpp"
#include "nybble/quantized.hpp"
#include "ops/scales.hpp"

namespace nybble::checkpoint {

/// A float32 tensor that owns these values.
Tensor float_tensor(const std::vector<float>& values, Shape shape);

/// A copy of contiguous floating values in another floating type.
Tensor rounded_to(const Tensor& values, DType dtype);

/// Of contiguous floating tensors of one size.
bool have_same_values(const Tensor& a, const Tensor& b);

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

/// Cut at multiples of this, `q` keeps its block size.
int64_t row_step(const QuantizedTensor& q);

/// As `slice`, for checked, contiguous parts. The codes are a view, and so are plain scales if no block is
/// cut.
QuantizedTensor rows_of(const QuantizedTensor& q, RowRange range);

/// Of all its parts.
void release_pages(const QuantizedTensor& q);

/// The bytes of all its parts.
int64_t nbytes(const QuantizedTensor& q);

}  // namespace nybble::checkpoint
