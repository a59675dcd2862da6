#pragma once

// quantize and dequantize for nvfp4 and mxfp4, with the hardware's E2M1 conversions.

#include "gpu/runtime.hpp"

namespace nybble::gpu::blackwell {

/// For any rule but kSearch.
void quantize_with_cvt(const Source& x, const QuantizedView& q, ScaleRule rule, const Stream& stream);

/// Declines unless the codes come in whole words, in their natural order. A packed weight's do not.
bool try_dequantize_with_cvt(const PackedView& w, void* out, DType dtype, const Stream& stream);

}  // namespace nybble::gpu::blackwell
