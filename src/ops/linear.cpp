#include "core/fail.hpp"
#include "core/shape.hpp"
#include "nybble/ops.hpp"
#include "ops/multiply.hpp"
#include "ops/norm.hpp"

namespace nybble {
namespace {

/// Everything but the activations. `offsets` is null for a plain `linear`.
struct Operands {
  std::span<const Layer> layers;
  const Tensor* offsets;
  const LinearOptions& options;

  [[nodiscard]] Operation operation(const Context& context) const {
    if (layers.empty()) fail("linear: there is no weight; pass at least one");
    return {offsets != nullptr ? "grouped_linear" : "linear", layers[0].weight.device(), context};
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
}

Tensor checked_result(const Operation& op, const Shape& x, DType default_dtype, const Operands& operands) {
  const LinearOptions& options = operands.options;
  for (const Layer& layer : operands.layers)
    check_layer(op, "w", layer, operands.offsets != nullptr ? 3 : 2, "`x`", x.back());
  if (operands.offsets != nullptr)
    check_offsets(op, *operands.offsets, operands.layers[0].weight.shape()[0], x);
  if (options.norm) check_norm(op, *options.norm, x.back());
  Shape shape = x;
  shape.back() = count_outputs(op, operands.layers, options.gate);
  if (options.residual) {
    op.check_input("residual", *options.residual);
    if (options.residual->shape() != shape)
      fail("{}: `residual` has shape {}; give it the result's, {}", op.name, options.residual->shape(),
           shape);
  }
  return op.result(options.out, options.out_dtype, default_dtype, std::move(shape));
}

/// `overlaps`: whether `out` may overlap the activations.
void multiply(const Operation& op, const Operands& operands, const Input& x, const Tensor& out,
              bool overlaps) {
  const LinearOptions& options = operands.options;
  const DenseLayers layers(op, operands.layers);
  FusedLinear problem{.tokens = out.numel() / out.shape().back(),
                      .x = x.values,
                      .gate = options.gate,
                      .activations = options.activations};
  Tensor offsets;
  RowTensor norm;
  RowTensor residual;
  if (operands.offsets != nullptr) {
    offsets = op.dense(*operands.offsets);
    problem.groups = {offsets.data(), offsets.dtype() == DType::kInt64};
  }
  if (options.norm) {
    norm = op.rows(options.norm->weight);
    problem.norm = {norm.rows, options.norm->epsilon};
    overlaps |= may_overlap(out, options.norm->weight);
  }
  if (options.residual) {
    residual = op.rows(*options.residual);
    problem.residual = residual.rows;
    overlaps |= may_overlap(out, *options.residual);
  }
  write_rows(op, out, overlaps || layers.may_overlap(out), [&](Rows y) {
    problem.y = y;
    layers.multiply(problem, x.codes != nullptr ? &x : nullptr);
  });
}

Tensor run(const Tensor& x, const Operands& operands, const Context& context) {
  const Operation op = operands.operation(context);
  op.check_input("x", x);
  Tensor out = checked_result(op, x.shape(), x.dtype(), operands);
  if (out.numel() == 0) return out;
  const RowTensor rows = op.rows(x);
  multiply(op, operands, {rows.rows}, out, may_overlap(out, x));
  return out;
}

Tensor run(const QuantizedTensor& x, const Operands& operands, const Context& context) {
  const Operation op = operands.operation(context);
  if (operands.options.norm)
    fail("{}: `norm` needs an `x` that is not quantized; normalize it first", op.name);
  const QuantizedTensor parts = dense_parts(op, "x", x);
  check_readable_groups(op, "x", parts);
  Tensor out = checked_result(op, x.shape, DType::kBFloat16, operands);
  if (out.numel() == 0) return out;
  bool overlaps = false;
  for_each_part(parts, [&](std::string_view, const Tensor& part) { overlaps |= may_overlap(out, part); });
  QuantizedView codes = view_of(parts);
  const DType dtype = facts_of(x.format).exact_in_bfloat16 ? DType::kBFloat16 : DType::kFloat32;
  multiply(op, operands, {{.dtype = dtype, .stride = codes.cols}, &codes, std::exchange(codes.global, {})},
           out, overlaps);
  return out;
}

}  // namespace

Tensor linear(const Tensor& x, const PackedWeight& w, const std::optional<Tensor>& bias,
              const LinearOptions& options, const Context& context) {
  return run(x, {std::array{Layer{w, bias}}, nullptr, options}, context);
}

Tensor linear(const QuantizedTensor& x, const PackedWeight& w, const std::optional<Tensor>& bias,
              const LinearOptions& options, const Context& context) {
  return run(x, {std::array{Layer{w, bias}}, nullptr, options}, context);
}

Tensor linear(const Tensor& x, std::span<const Layer> layers, const LinearOptions& options,
              const Context& context) {
  return run(x, {layers, nullptr, options}, context);
}

Tensor grouped_linear(const Tensor& x, const PackedWeight& w, const Tensor& offsets,
                      const std::optional<Tensor>& bias, const LinearOptions& options,
                      const Context& context) {
  return run(x, {std::array{Layer{w, bias}}, &offsets, options}, context);
}

Tensor grouped_linear(const QuantizedTensor& x, const PackedWeight& w, const Tensor& offsets,
                      const std::optional<Tensor>& bias, const LinearOptions& options,
                      const Context& context) {
  return run(x, {std::array{Layer{w, bias}}, &offsets, options}, context);
}

}  // namespace nybble
