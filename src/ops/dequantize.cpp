#include "nybble/ops.hpp"
#include "ops/packing.hpp"

namespace nybble {
namespace {

void decode_into(const Operation& op, const PackedView& w, const std::optional<Tensor>& order,
                 const Tensor& out, bool overlaps_input) {
  if (out.numel() == 0) return;
  const Tensor target = is_dense(out) && !overlaps_input ? out : op.empty(out.dtype(), out.shape());
  const Tensor decoded = order ? op.empty(out.dtype(), out.shape()) : target;
  op.backend.dequantize(w, decoded.data(), decoded.dtype(), op.call);
  if (order)
    gather_values(op, {decoded.data(), decoded.dtype(), w.quantized.cols}, inverted(op, *order), target);
  op.copy(target, out);
}

Tensor decode(const Operation& op, const PackedView& w, const std::optional<Tensor>& order, DType dtype,
              const Shape& shape) {
  op.check_floating("dtype", dtype);
  Tensor out = op.empty(dtype, shape);
  decode_into(op, w, order, out, false);
  return out;
}

}  // namespace

Tensor dequantize(const QuantizedTensor& q, DType dtype, const Context& context) {
  const Operation op("dequantize", q.codes.device(), context);
  const QuantizedTensor parts = dense_parts(op, "q", q);
  check_readable_groups(op, "q", parts);
  return decode(op, {.quantized = view_of(parts)}, {}, dtype, q.shape);
}

Tensor dequantize(const PackedWeight& w, DType dtype, const Context& context) {
  return decode({"dequantize", w.device(), context}, w.packing().view, w.packing().order, dtype, w.shape());
}

void dequantize(const QuantizedTensor& q, const Tensor& out, const Context& context) {
  const Operation op("dequantize", q.codes.device(), context);
  const QuantizedTensor parts = dense_parts(op, "q", q);
  check_readable_groups(op, "q", parts);
  op.check_output(out, q.shape);
  bool overlaps = false;
  for_each_part(parts, [&](std::string_view, const Tensor& part) { overlaps |= may_overlap(part, out); });
  decode_into(op, {.quantized = view_of(parts)}, {}, out, overlaps);
}

void dequantize(const PackedWeight& w, const Tensor& out, const Context& context) {
  const Operation op("dequantize", w.device(), context);
  op.check_output(out, w.shape());
  decode_into(op, w.packing().view, w.packing().order, out, false);
}

}  // namespace nybble
