#include "ops/gradients.hpp"

#include "core/fail.hpp"
#include "core/views.hpp"
#include "ops/packing.hpp"

namespace nybble {
namespace {

/// Rows that were decoded from one matrix of `w`, with their columns as they were before packing.
Tensor in_stored_order(const Operation& op, const PackedWeight& w, int64_t matrix, const Tensor& decoded) {
  const std::optional<Tensor>& order = w.packing().order;
  if (!order) return decoded;
  Tensor result = op.empty(decoded.dtype(), decoded.shape());
  gather_values(op, {decoded.data(), decoded.dtype(), decoded.shape()[1]},
                inverted(op, narrowed(*order, 0, matrix, 1)), result);
  return result;
}

}  // namespace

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
  return in_stored_order(op, w, range.matrix, decoded);
}

Tensor look_up_rows(const PackedWeight& w, const Tensor& index, DType dtype, const Context& context) {
  const Operation op("look_up_rows", w.device(), context);
  op.check_floating("dtype", dtype);
  op.check_present("index", index);
  if (w.shape().size() != 2 || w.shape()[0] == 0 || index.shape().size() != 1 ||
      index.dtype() != DType::kInt64)
    fail("{}: `w` is {} and `index` {}; pass a matrix with rows, and a vector of int64", op.name, w.shape(),
         index.shape());
  Tensor decoded = op.empty(dtype, {index.numel(), w.shape()[1]});
  if (decoded.numel() == 0) return decoded;
  const Tensor rows = op.dense(index);
  op.backend.training().look_up_rows(
      {w.packing().view, rows.data<int64_t>(), rows.numel(), decoded.data(), dtype}, op.call);
  return in_stored_order(op, w, 0, decoded);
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
