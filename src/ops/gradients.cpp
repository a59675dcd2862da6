#include "ops/gradients.hpp"

#include "core/fail.hpp"
#include "core/views.hpp"
#include "ops/packing.hpp"

namespace nybble {

Tensor dequantize_rows(const PackedWeight& w, RowRange range, DType dtype, const Context& context) {
  const Operation op("dequantize_rows", w.device(), context);
  op.check_floating("dtype", dtype);
  const QuantizedView& q = w.packing().view.quantized;
  const auto is_edge = [&](int64_t row) { return row == q.rows || row % RowRange::kMultiple == 0; };
  if (range.matrix < 0 || range.matrix >= q.matrices || range.begin < 0 || range.begin > range.end ||
      range.end > q.rows || !is_edge(range.begin) || !is_edge(range.end)) {
    fail("{}: `w` is {}, and cannot give rows {} to {} of matrix {}; cut it at multiples of {}", op.name,
         w.shape(), range.begin, range.end, range.matrix, RowRange::kMultiple);
  }
  Tensor decoded = op.empty(dtype, {range.end - range.begin, q.cols});
  if (decoded.numel() == 0) return decoded;
  op.backend.training().dequantize_rows(w.packing().view, range, decoded.data(), dtype, op.call);
  const std::optional<Tensor>& order = w.packing().order;
  if (!order) return decoded;
  Tensor result = op.empty(dtype, decoded.shape());
  gather_values(op, {decoded.data(), dtype, q.cols}, inverted(op, narrowed(*order, 0, range.matrix, 1)),
                result);
  return result;
}

Tensor grouped_input_gradient(const Tensor& gradient, const PackedWeight& w, const Tensor& offsets,
                              const Context& context) {
  const Operation op("grouped_linear's backward pass", w.device(), context);
  const QuantizedView& q = w.packing().view.quantized;
  op.check_input("gradient", gradient);
  op.check_present("offsets", offsets);
  const bool are_integers = offsets.dtype() == DType::kInt32 || offsets.dtype() == DType::kInt64;
  if (gradient.shape() != Shape{gradient.shape()[0], q.rows} || offsets.shape() != Shape{q.matrices} ||
      !are_integers) {
    fail("{}: `gradient` is {} and `offsets` {}, but `w` is {}; pass those of the forward pass", op.name,
         gradient.shape(), offsets.shape(), w.shape());
  }
  Tensor sorted = op.empty(gradient.dtype(), {gradient.shape()[0], q.cols});
  if (sorted.numel() == 0) return sorted;
  const RowTensor rows = op.rows(gradient);
  const Tensor ends = op.dense(offsets);
  const InputGradient problem{.w = w.packing().view,
                              .tokens = gradient.shape()[0],
                              .groups = {ends.data(), ends.dtype() == DType::kInt64},
                              .of_output = rows.rows,
                              .of_input = {sorted.data(), sorted.dtype(), q.cols}};
  op.backend.training().input_gradient(problem, op.call);
  const std::optional<Tensor>& order = w.packing().order;
  if (!order) return sorted;
  Tensor result = op.empty(sorted.dtype(), sorted.shape());
  gather_values(op, problem.of_input, inverted(op, *order), result, problem.groups);
  return result;
}

}  // namespace nybble
