#include <algorithm>

#include "core/fail.hpp"
#include "nybble/ops.hpp"
#include "ops/column_order.hpp"
#include "ops/nesting.hpp"

namespace nybble {
namespace {

/// `options.out`, once it is known to be what `wanted` outlines and safe to write.
QuantizedTensor checked_out(const Operation& op, const QuantizedTensor& given, const QuantizedTensor& wanted,
                            std::initializer_list<const Tensor*> inputs) {
  QuantizedTensor out = check_parts(op.name, "out", given);
  const auto describe = [](const QuantizedTensor& q) {
    const QuantizedView view = view_of(q);
    return text("{} of shape {} with {}{} scales in blocks of {} x {}{}{}{} and {} {} global scales",
                name_of(q.format), q.shape, view.swizzled ? "swizzled " : "", name_of(view.scale_dtype),
                view.block_rows, view.block_cols, q.nested_scales ? ", nested," : "",
                q.zero_points ? ", zero points" : "", q.group_index ? ", a group index" : "",
                q.global_scale ? q.global_scale->numel() : 0,
                q.global_scale_divides ? "dividing" : "multiplying");
  };
  if (describe(out) != describe(wanted)) {
    fail("{}: `out` is {}; these arguments give {}", op.name, describe(out), describe(wanted));
  }
  for_each_part(out, [&](std::string_view part, const Tensor& tensor) {
    op.check_present(text("out.{}", part), tensor);
    if (!is_dense(tensor) || std::ranges::any_of(inputs, [&](auto* x) { return may_overlap(tensor, *x); })) {
      fail("{}: `out.{}` is strided, unaligned or shares memory with an input; give it memory of its own",
           op.name, part);
    }
  });
  return out;
}

/// Checks `options.scales`, and gives `q` their type where the format allows several.
void adopt_scales(const Operation& op, const QuantizeOptions& options, QuantizedTensor& q) {
  const Tensor& scales = *options.scales;
  op.check_present("scales", scales);
  if (options.scale_rule != ScaleRule::kAbsmax || options.double_quant) {
    fail("{}: `scales` are given, so `{}` has none to choose; leave one of them out", op.name,
         options.double_quant ? "double_quant" : "scale_rule");
  }
  if (q.global_scale && !options.global_scale)
    fail("{}: `scales` are given without the `global_scale` that they go with; pass that too", op.name);
  if (q.zero_points && !options.zero_points)
    fail("{}: `scales` are given without the `zero_points` that they go with; pass those too", op.name);
  QuantizedTensor given = q;
  given.scales = scales;
  given.zero_points = options.zero_points;
  if (given.zero_points) op.check_present("zero_points", *given.zero_points);
  check_parts(op.name, "", given);
  if (is_floating(scales.dtype())) q.scales = Tensor(nullptr, scales.dtype(), q.scales.shape());
}

void encode(const Operation& op, const Source& x, const QuantizedTensor& q, const QuantizeOptions& options) {
  const QuantizedView view = view_of(q);
  if (options.scales) return op.backend.round_codes(x, view, op.call);
  if (q.global_scale && !options.global_scale) op.backend.choose_global_scale(x, view, op.call);
  if (!options.double_quant) return op.backend.quantize(x, view, options.scale_rule, op.call);

  const Tensor scales = op.empty(DType::kFloat32, {q.scales.numel()});
  const QuantizedView plain = view_of(
      {.format = q.format, .shape = q.shape, .codes = q.codes, .scales = scales, .block_size = q.block_size});
  op.backend.quantize(x, plain, options.scale_rule, op.call);
  nest_scales(op, scales, view, options.scale_rule);
  if (options.scale_rule == ScaleRule::kSearch) op.backend.round_codes(x, view, op.call);
}

/// Copies an option into the part of the result that it becomes. Their shapes may differ by ones.
void copy_given(const Operation& op, const Tensor& given, const Tensor& part) {
  op.copy(given, Tensor(part.data(), given.dtype(), given.shape(), op.call.device));
}

/// Checks `options.group_index` against `q`, an outline, and sorts the columns by it.
Tensor given_order(const Operation& op, const Tensor& group_index, QuantizedTensor q) {
  op.check_present("group_index", group_index);
  q.group_index = group_index;
  return column_order(op, "group_index", check_parts(op.name, "", q));
}

void encode_rows(const Operation& op, const Tensor& x, const Tensor* up, const QuantizedTensor& q,
                 const QuantizeOptions& options) {
  const RowTensor values = op.rows(x);
  const RowTensor factors = up != nullptr ? op.rows(*up) : RowTensor{};
  encode(op, {values.rows.data, factors.rows.data, x.dtype(), values.rows.stride, factors.rows.stride}, q,
         options);
}

/// Encodes the columns group by group, then puts their codes back in the order of `x`.
void encode_in_order(const Operation& op, const Tensor& x, const Tensor* up, const QuantizedTensor& q,
                     const QuantizeOptions& options, const Tensor& order) {
  const auto sorted = [&](const Tensor& tensor) {
    Tensor result = op.empty(tensor.dtype(), tensor.shape());
    gather_values(op, op.rows(tensor).rows, order, result);
    return result;
  };
  QuantizedTensor plain = q;
  plain.codes = op.empty(q.codes.dtype(), q.codes.shape());
  plain.group_index.reset();
  const Tensor factors = up != nullptr ? sorted(*up) : Tensor();
  encode_rows(op, sorted(x), up != nullptr ? &factors : nullptr, plain, options);
  gather_codes(op, plain, inverted(op, order), q.codes);
}

/// Of `x`, or of silu(x) * up.
QuantizedTensor quantize_checked(const Operation& op, const Tensor& x, const Tensor* up, Format format,
                                 const QuantizeOptions& options) {
  QuantizedTensor q = outline(op.name, format, x.shape(), x.dtype(), options);
  if (options.global_scale) op.check_present("global_scale", *options.global_scale);
  if (options.scales) adopt_scales(op, options, q);
  if (options.zero_points && !options.scales)
    fail("{}: `zero_points` are given without `scales`; pass both, or `symmetric` set to false", op.name);
  std::optional<Tensor> order;
  if (options.group_index) order = given_order(op, *options.group_index, q);
  if (options.out) {
    q = checked_out(op, *options.out, q, {&x, up != nullptr ? up : &x});
  } else {
    for_each_part(q, [&](std::string_view, Tensor& part) { part = op.empty(part.dtype(), part.shape()); });
  }
  if (options.global_scale && q.global_scale) copy_given(op, *options.global_scale, *q.global_scale);
  if (options.zero_points && q.zero_points) copy_given(op, *options.zero_points, *q.zero_points);
  if (options.group_index && q.group_index) copy_given(op, *options.group_index, *q.group_index);
  if (x.numel() == 0) {
    // The parts that even an empty tensor has are those of a single zero.
    const Tensor zero = op.empty(DType::kFloat32, {1});
    op.backend.zero(zero.data(), sizeof(float), op.call);
    const QuantizedTensor constants =
        quantize_checked(op, zero, nullptr, format, {.double_quant = options.double_quant});
    for (const auto part :
         {&QuantizedTensor::global_scale, &QuantizedTensor::nested_offset, &QuantizedTensor::code_book}) {
      if (!(q.*part) || (part == &QuantizedTensor::global_scale && options.global_scale)) continue;
      op.copy(Tensor((constants.*part)->data(), DType::kFloat32, (q.*part)->shape(), op.call.device),
              *(q.*part));
    }
    return q;
  }
  if (options.scales) {
    copy_given(op, op.dense(*options.scales), q.scales);
  } else if (q.scale_layout == ScaleLayout::kSwizzled) {
    op.backend.zero(q.scales.data(), static_cast<size_t>(q.scales.nbytes()), op.call);
  }
  if (order)
    encode_in_order(op, x, up, q, options, *order);
  else
    encode_rows(op, x, up, q, options);
  return q;
}

}  // namespace

QuantizedTensor quantize(const Tensor& x, Format format, const QuantizeOptions& options,
                         const Context& context) {
  const Operation op("quantize", x.device(), context);
  op.check_input("x", x);
  return quantize_checked(op, x, nullptr, format, options);
}

QuantizedTensor silu_mul_quantize(const Tensor& gate, const Tensor& up, Format format,
                                  const QuantizeOptions& options, const Context& context) {
  const Operation op("silu_mul_quantize", gate.device(), context);
  op.check_input("gate", gate);
  op.check_input("up", up);
  if (up.dtype() != gate.dtype() || up.shape() != gate.shape()) {
    fail("{}: `gate` is {} of shape {}, but `up` is {} of shape {}; make them alike", op.name,
         name_of(gate.dtype()), gate.shape(), name_of(up.dtype()), up.shape());
  }
  return quantize_checked(op, gate, &up, format, options);
}

}  // namespace nybble
