#pragma once

// The way in to the kernels that use Blackwell's own FP4 instructions. No hardware has run them, so a call
// takes them only if NYBBLE_BLACKWELL_FP4=1, or if its overrides name the GPU's FP4 x FP4 kernel.
//
// Each try_ function does what its namesake in operations.hpp does, or returns false having done nothing.

#include "gpu/runtime.hpp"

namespace nybble::gpu::blackwell {

#ifdef NYBBLE_WITH_BLACKWELL

/// The FP4 x FP4 kernel that this build has for the GPU, if any.
std::optional<KernelInfo> native_kernel(const Gpu& gpu);

bool try_quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Stream& stream);
bool try_dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream);
/// `x` stands in for `problem.x`.
bool try_linear(const QuantizedView& x, const Linear& problem, const Stream& stream);

#else

inline std::optional<KernelInfo> native_kernel(const Gpu&) { return {}; }
inline bool try_quantize(const Source&, const QuantizedView&, ScaleRule, const Stream&) { return false; }
inline bool try_dequantize(const PackedView&, void*, DType, const Stream&) { return false; }
inline bool try_linear(const QuantizedView&, const Linear&, const Stream&) { return false; }

#endif

}  // namespace nybble::gpu::blackwell
