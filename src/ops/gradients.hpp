#pragma once

// What the backward passes of `linear` and `grouped_linear` are made from. A framework multiplies one matrix
// best by decoding it, a piece at a time, for its own product. Experts on a GPU need a kernel, since their
// offsets lie there.

#include "backend/training.hpp"
#include "nybble/quantized.hpp"

namespace nybble {

/// Those rows of `dequantize(w, dtype)`.
Tensor dequantize_rows(const PackedWeight& w, RowRange range, DType dtype, const Context& context);

/// Likewise the rows of a matrix that a vector of int64 names, so that embeddings can share a head's weight.
/// It never waits for a GPU, so there an index that names no row gives NaN. The CPU refuses it.
Tensor look_up_rows(const PackedWeight& w, const Tensor& index, DType dtype, const Context& context);

/// Given the gradient of grouped_linear's result, [tokens, out], that of its `x`, in the same type. Rows of
/// no expert get zero, and bad offsets give NaN. On a GPU only.
Tensor grouped_input_gradient(const Tensor& gradient, const PackedWeight& w, const Tensor& offsets,
                              const Context& context);

}  // namespace nybble
