#pragma once

// The scalar reference: slow, plain host code that every fast path is compared with.

#include "formats/quantized_view.hpp"
#include "formats/source.hpp"

namespace nybble::reference {

/// The largest finite magnitude.
float finite_absmax(const Source& x, int64_t rows, int64_t cols);

/// Fills `q.codes`, `q.scales` and any `q.zero_points`. `q.global` is given, and the scales are not nested.
void quantize(const Source& x, const QuantizedView& q, ScaleRule rule);

/// The mean of the finite values, summed in double; 0 if there are none.
float finite_mean(const float* values, int64_t count);

/// Fills `q.scales`, `q.nested_scales` and `q.code_book` from float32 scales. `q.nested_offset` is given.
void nest_scales(const float* scales, const QuantizedView& q);

/// One element before any zero point or scale.
float element(const QuantizedView& q, int64_t row, int64_t col);

/// One value, as `dequantize` has it just before rounding to `dtype`.
float value(const QuantizedView& q, int64_t row, int64_t col, DType dtype = DType::kFloat32);

/// Fills the codes of nf4 or fp4, under the scales that `q` holds.
void round_codes(const Source& x, const QuantizedView& q);

}  // namespace nybble::reference
