#pragma once

// quantize and dequantize for E2M1 codes, with Blackwell's conversions. Each does what its namesake in
// operations.hpp does if the call has opted in and it can, and otherwise returns false having done nothing.

#include "gpu/runtime.hpp"

namespace nybble::gpu::blackwell {

bool try_quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Stream& stream);

/// It needs codes in whole words, in their natural order. A packed weight's are not.
bool try_dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream);

}  // namespace nybble::gpu::blackwell
