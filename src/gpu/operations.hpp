#pragma once

// The host side of each kernel file. See Backend for what they do.

#include "backend/blocks.hpp"
#include "gpu/runtime.hpp"

namespace nybble::gpu {

void copy(const Tensor& from, const Tensor& to, const Stream& stream);
void gather_columns(const ColumnGather& gather, const Stream& stream);
void invert_order(const OrderInverse& inverse, const Stream& stream);

/// The largest magnitude_bits() of each of `blocks`' rectangles, in scratch that the caller keeps.
std::shared_ptr<void> rectangle_maxima(const Source& x, const QuantizedView& blocks, bool skip_non_finite,
                                       const Stream& stream);
void choose_global_scale(const Source& x, const QuantizedView& q, const Stream& stream);
void quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Stream& stream);
/// `quantize` for int4 and int8 or, without a rule, `round_codes`.
void encode_integers(const Source& x, const QuantizedView& q, std::optional<ScaleRule> rule,
                     const Stream& stream);
void round_codes(const Source& x, const QuantizedView& q, const Stream& stream);
void choose_nested_offset(const float* scales, const QuantizedView& q, const Stream& stream);
void nest_scales(const float* scales, const QuantizedView& q, const Stream& stream);
void dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream);

int64_t tile_bytes(const QuantizedView& q);
PackHints pack(const QuantizedView& q, uint8_t* tiles, const Stream& stream);
void unpack(const PackedView& w, const QuantizedView& q, const Stream& stream);

std::vector<KernelInfo> linear_kernels(const Gpu& gpu);
/// `backend` decodes quantized activations, if the kernel reads values.
void linear(Linear problem, const Backend& backend, const Stream& stream);
void gemm(const Gemm& problem, const Stream& stream);

void prepare(const Preparing& step, const Stream& stream);
void finish(const Finishing& step, const Stream& stream);
void sort(const Routing& routing, const SortedVisits& sorted, const Stream& stream);
void mix(const Mixing& step, const Stream& stream);
bool try_fused(const FusedLinear& problem, const Stream& stream);
bool try_unsorted(const ExpertBlock& block, const Stream& stream);

}  // namespace nybble::gpu
