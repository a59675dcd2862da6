#include "core/fail.hpp"
#include "core/shape.hpp"
#include "nybble/ops.hpp"
#include "ops/packing.hpp"

namespace nybble {
namespace {

/// Everything but the activations. `offsets` is null for a plain `linear`.
struct Operands {
  const PackedWeight& w;
  const Tensor* offsets;
  const std::optional<Tensor>& bias;
  const LinearOptions& options;

  [[nodiscard]] std::string_view operation() const {
    return offsets != nullptr ? "grouped_linear" : "linear";
  }
};

void check_offsets(const Operation& op, const Tensor& offsets, int64_t experts, const Shape& x) {
  op.check_present("offsets", offsets);
  if (x.size() != 2) fail("{}: `x` has shape {}; pass [tokens, in], sorted by expert", op.name, x);
  if (offsets.dtype() != DType::kInt32 && offsets.dtype() != DType::kInt64) {
    fail("{}: `offsets` is {}; use int32 or int64", op.name, name_of(offsets.dtype()));
  }
  if (offsets.shape() != Shape{experts}) {
    fail("{}: `offsets` has shape {}, but `w` has {} experts; give each expert's last row plus one", op.name,
         offsets.shape(), experts);
  }
  if (experts == 0) fail("{}: `w` has no experts; give it at least one", op.name);
}

void check_operands(const Operation& op, const Shape& x, const Operands& operands) {
  const Shape& w = operands.w.shape();
  const bool grouped = operands.offsets != nullptr;
  if (w.size() != (grouped ? 3U : 2U)) {
    fail("{}: `w` has shape {}; use {}", op.name, w,
         grouped ? "linear for one matrix" : "grouped_linear for experts");
  }
  if (x.back() != w.back()) {
    fail("{}: `x` has {} columns, but `w` is {}; pass the weight as [out, in]", op.name, x.back(),
         fmt::join(w, " x "));
  }
  if (grouped) check_offsets(op, *operands.offsets, w[0], x);
  if (operands.bias) {
    op.check_input("bias", *operands.bias);
    if (operands.bias->shape() != leading(w, 1)) {
      fail("{}: `bias` has shape {}, but `w` is {}; give it shape {}", op.name, operands.bias->shape(),
           fmt::join(w, " x "), leading(w, 1));
    }
  }
}

Tensor checked_result(const Operation& op, const Shape& x, DType default_dtype, const Operands& operands) {
  check_operands(op, x, operands);
  Shape shape = x;
  shape.back() = operands.w.packing().view.quantized.rows;
  return op.result(operands.options.out, operands.options.out_dtype, default_dtype, std::move(shape));
}

/// Calls `launch` with a problem that lacks only its activations. `overlaps`: whether `out` may overlap
/// those.
template <class Launch>
void multiply(const Operation& op, const Operands& operands, const Tensor& out, bool overlaps,
              Launch launch) {
  if (out.numel() == 0) return;
  Linear problem{.w = operands.w.packing().view, .tokens = out.numel() / out.shape().back()};
  std::optional<Tensor> bias;
  std::optional<Tensor> offsets;
  if (operands.bias) {
    bias = op.dense(*operands.bias);
    problem.ending = {.bias = bias->data(), .bias_dtype = bias->dtype()};
    overlaps |= may_overlap(out, *bias);
  }
  if (operands.offsets != nullptr) {
    offsets = op.dense(*operands.offsets);
    problem.groups = {offsets->data(), offsets->dtype() == DType::kInt64};
  }
  if (const std::optional<Rows> y = as_rows(out); y && !overlaps) {
    problem.ending.y = *y;
    return launch(problem);
  }
  const Tensor y = op.empty(out.dtype(), out.shape());
  problem.ending.y = {y.data(), y.dtype(), y.shape().back()};
  launch(problem);
  op.copy(y, out);
}

/// The back end's multiply, once the columns of `x` are in the order of the weight's.
void multiply_in_order(const Operation& op, const PackedWeight& w, Linear& problem) {
  const std::optional<Tensor>& order = w.packing().order;
  if (!order) return op.backend.linear(problem, op.call);
  const std::shared_ptr<void> decoded = op.backend.decode_input(problem.x, op.call);
  const int64_t cols = problem.w.quantized.cols;
  const Tensor sorted = op.empty(problem.x.values.dtype, {problem.tokens, cols});
  gather_values(op, problem.x.values, *order, sorted, problem.groups);
  problem.x.values = {sorted.data(), sorted.dtype(), cols};
  op.backend.linear(problem, op.call);
}

void multiply_values(const Operation& op, const Tensor& x, const PackedWeight& w, Linear problem) {
  const RowTensor rows = op.rows(x);
  problem.x.values = rows.rows;
  multiply_in_order(op, w, problem);
}

void multiply_codes(const Operation& op, const QuantizedTensor& x, const PackedWeight& w, Linear problem) {
  QuantizedView codes = view_of(x);
  problem.x = {.values = {.dtype = facts_of(x.format).exact_in_bfloat16 ? DType::kBFloat16 : DType::kFloat32,
                          .stride = codes.cols},
               .codes = &codes,
               .scale = std::exchange(codes.global, {})};
  multiply_in_order(op, w, problem);
}

Tensor run(const Tensor& x, const Operands& operands, const Context& context) {
  const Operation op(operands.operation(), operands.w.device(), context);
  op.check_input("x", x);
  Tensor out = checked_result(op, x.shape(), x.dtype(), operands);
  multiply(op, operands, out, may_overlap(out, x),
           [&](const Linear& rest) { multiply_values(op, x, operands.w, rest); });
  return out;
}

Tensor run(const QuantizedTensor& x, const Operands& operands, const Context& context) {
  const Operation op(operands.operation(), operands.w.device(), context);
  const QuantizedTensor parts = dense_parts(op, "x", x);
  check_readable_groups(op, "x", parts);
  Tensor out = checked_result(op, x.shape, DType::kBFloat16, operands);
  bool overlaps = false;
  for_each_part(parts, [&](std::string_view, const Tensor& part) { overlaps |= may_overlap(out, part); });
  multiply(op, operands, out, overlaps,
           [&](const Linear& rest) { multiply_codes(op, parts, operands.w, rest); });
  return out;
}

}  // namespace

Tensor linear(const Tensor& x, const PackedWeight& w, const std::optional<Tensor>& bias,
              const LinearOptions& options, const Context& context) {
  return run(x, {w, nullptr, bias, options}, context);
}

Tensor linear(const QuantizedTensor& x, const PackedWeight& w, const std::optional<Tensor>& bias,
              const LinearOptions& options, const Context& context) {
  return run(x, {w, nullptr, bias, options}, context);
}

Tensor grouped_linear(const Tensor& x, const PackedWeight& w, const Tensor& offsets,
                      const std::optional<Tensor>& bias, const LinearOptions& options,
                      const Context& context) {
  return run(x, {w, &offsets, bias, options}, context);
}

Tensor grouped_linear(const QuantizedTensor& x, const PackedWeight& w, const Tensor& offsets,
                      const std::optional<Tensor>& bias, const LinearOptions& options,
                      const Context& context) {
  return run(x, {w, &offsets, bias, options}, context);
}

}  // namespace nybble
