#pragma once

// The CPU's side of Backend, whose comments say what each must do.

#include "backend/backend.hpp"

namespace nybble::cpu {

void copy(const Tensor& from, const Tensor& to, const Call& call);
void gather_columns(const ColumnGather& gather, const Call& call);
float finite_absmax(const Source& x, const QuantizedView& q, const Call& call);
void quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Call& call);
/// `quantize` for int4 and int8 or, without a rule, `round_codes`.
void encode_integers(const Source& x, const QuantizedView& q, std::optional<ScaleRule> rule,
                     const Call& call);
void round_codes(const Source& x, const QuantizedView& q, const Call& call);
void nest_scales(const float* scales, const QuantizedView& q, const Call& call);
void dequantize(const PackedView& w, void* out, DType dtype, const Call& call);
void linear(const Linear& problem, const Call& call);
void gemm(const Gemm& problem, const Call& call);
const Blocks& blocks();

}  // namespace nybble::cpu
