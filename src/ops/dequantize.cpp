#include "nybble/ops.hpp"
#include "ops/packing.hpp"

namespace nybble {
namespace {

void decode_into(const Operation& op, const PackedView& w, const Tensor& out, bool overlaps_input) {
  if (out.numel() == 0) return;
  const Tensor target = is_dense(out) && !overlaps_input ? out : op.empty(out.dtype(), out.shape());
  op.backend.dequantize(w, target.data(), target.dtype(), op.call);
  op.copy(target, out);
}

Tensor decode(const Operation& op, const PackedView& w, DType dtype, const Shape& shape) {
  op.check_floating("dtype", dtype);
  Tensor out = op.empty(dtype, shape);
  decode_into(op, w, out, false);
  return out;
}

}  // namespace

Tensor dequantize(const QuantizedTensor& q, DType dtype, const Context& context) {
  const Operation op("dequantize", q.codes.device(), context);
  const QuantizedTensor parts = dense_parts(op, "q", q);
  return decode(op, {.quantized = view_of(parts)}, dtype, q.shape);
}

Tensor dequantize(const PackedWeight& w, DType dtype, const Context& context) {
  return decode({"dequantize", w.device(), context}, w.packing().view, dtype, w.shape());
}

void dequantize(const QuantizedTensor& q, const Tensor& out, const Context& context) {
  const Operation op("dequantize", q.codes.device(), context);
  const QuantizedTensor parts = dense_parts(op, "q", q);
  op.check_output(out, q.shape);
  bool overlaps = false;
  for_each_part(parts, [&](std::string_view, const Tensor& part) { overlaps |= may_overlap(part, out); });
  decode_into(op, {.quantized = view_of(parts)}, out, overlaps);
}

void dequantize(const PackedWeight& w, const Tensor& out, const Context& context) {
  const Operation op("dequantize", w.device(), context);
  op.check_output(out, w.shape());
  decode_into(op, w.packing().view, out, false);
}

}  // namespace nybble
