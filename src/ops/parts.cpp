#include "ops/parts.hpp"

#include <bit>

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace nybble {
namespace {

Tensor spec(DType dtype, Shape shape) { return {nullptr, dtype, std::move(shape)}; }

int64_t matrix_rows(const Shape& shape) { return shape.size() < 2 ? 1 : shape[shape.size() - 2]; }

/// A block's extent along an axis of `length`.
int64_t cut_to(int64_t extent, int64_t length) {
  return greater<int64_t>(1, extent == BlockSize::kWhole ? length : lesser(extent, length));
}

BlockSize resolve_block_size(std::string_view operation, const FormatFacts& facts, BlockSize block) {
  const auto refuse = [&](std::string_view remedy) {
    fail("{}: `block_size` is {} x {}, but {} takes {}", operation, block.rows, block.cols, facts.name,
         remedy);
  };
  const auto [least, usual, most] = facts.block_lengths;
  if (block == BlockSize{}) return {1, usual == 0 ? BlockSize::kWhole : usual};
  if (facts.blocking == Blocking::kRectangles) {
    const bool is_group = least > 0 && block.rows == 1 && block.cols > 0 && block.cols % least == 0;
    const bool is_whole = block.cols == BlockSize::kWhole && (block.rows == 1 || block.rows == block.cols);
    if (least > 0 && !is_group && !is_whole)
      refuse(
          text("groups of a multiple of {} in one row, 1 x -1 for whole rows or -1 x -1 for a whole matrix",
               least));
    for (const int64_t extent : {block.rows, block.cols}) {
      if (extent < 1 && extent != BlockSize::kWhole)
        refuse("positive rows and columns, or -1 for a whole axis");
    }
    return block;
  }
  if (block.rows != 1 || block.cols < least || block.cols > most ||
      !std::has_single_bit(static_cast<uint64_t>(block.cols))) {
    refuse(least == most ? text("only blocks of {}", usual)
                         : text("one row of a power of two from {} to {}", least, most));
  }
  return block;
}

/// `values` is the type of what was quantized.
DType scale_dtype(ScaleKind kind, DType values) {
  switch (kind) {
    case ScaleKind::kE4M3:
      return DType::kFloat8E4M3;
    case ScaleKind::kE8M0:
      return DType::kUInt8;
    case ScaleKind::kFloat32:
      return DType::kFloat32;
    case ScaleKind::kFloating:
      break;
  }
  return values;
}

struct PartShapes {
  Shape codes;
  Shape scales;
};

PartShapes part_shapes(const QuantizedTensor& q, const FormatFacts& facts) {
  const int64_t cols = q.shape.back();
  const int64_t blocks_per_row = ceil_div(cols, cut_to(q.block_size.cols, cols));
  switch (facts.blocking) {
    case Blocking::kAlongRows: {
      const Shape rows = leading(q.shape, 1);
      return {appended(rows, blocks_per_row * q.block_size.cols * facts.code_bits / 8),
              q.scale_layout == ScaleLayout::kSwizzled
                  ? Shape{round_up(checked_numel(rows), 128), round_up(blocks_per_row, 4)}
                  : appended(rows, blocks_per_row)};
    }
    case Blocking::kFlat: {
      const int64_t numel = checked_numel(q.shape);
      return {facts.code_bits == 8 ? q.shape : Shape{ceil_div(numel, 2)},
              {ceil_div(numel, q.block_size.cols)}};
    }
    case Blocking::kRectangles:
      break;
  }
  const int64_t rows = matrix_rows(q.shape);
  Shape block_rows = leading(q.shape, 2);
  if (q.shape.size() > 1) block_rows.push_back(ceil_div(rows, cut_to(q.block_size.rows, rows)));
  return {appended(leading(q.shape, 1), ceil_div(cols * facts.code_bits, 8)),
          appended(block_rows, blocks_per_row)};
}

void outline_parts(QuantizedTensor& q, const FormatFacts& facts, DType dtype, bool double_quant) {
  const auto [codes, scales] = part_shapes(q, facts);
  q.codes = spec(facts.code_dtype, codes);
  q.scales = spec(double_quant ? DType::kUInt8 : scale_dtype(facts.scale, dtype), scales);
  if (facts.has_global_scale) q.global_scale = spec(DType::kFloat32, {});
  if (double_quant) {
    q.nested_scales = spec(DType::kFloat32, {ceil_div(q.scales.numel(), NestedScales::kBlockSize)});
    q.nested_offset = spec(DType::kFloat32, {});
  }
  if (double_quant || facts.element == ElementKind::kStoredBook) q.code_book = spec(DType::kFloat32, {256});
}

/// Throws if an option `is_set` for a format of which `fact` is false.
void check_option(std::string_view operation, Format format, bool is_set, std::string_view option,
                  bool FormatFacts::* fact) {
  if (!is_set || facts_of(format).*fact) return;
  std::vector<std::string_view> takers;
  for (int i = 0; i < kFormatCount; ++i) {
    if (const FormatFacts other = facts_of(static_cast<Format>(i)); other.*fact) takers.push_back(other.name);
  }
  fail("{}: {} is for {}, but `format` is {}", operation, option, fmt::join(takers, ", "), name_of(format));
}

void check_global_scale(std::string_view operation, const Tensor& scale, const Shape& shape) {
  if (scale.dtype() != DType::kFloat32) {
    fail("{}: `global_scale` is {}; use float32", operation, name_of(scale.dtype()));
  }
  for (const Shape& allowed : {Shape{}, leading(shape, 1), leading(shape, 2)}) {
    if (same_but_for_ones(scale.shape(), allowed)) return;
  }
  fail(
      "{}: `global_scale` has shape {}; for a tensor of shape {}, give one number, one per row ({}) or one "
      "per matrix ({})",
      operation, scale.shape(), shape, leading(shape, 1), leading(shape, 2));
}

/// Compares the parts that a tensor has with those that it should have.
struct PartCheck {
  std::string_view operation;
  std::string_view argument;  ///< Empty if the parts are arguments themselves.
  const QuantizedTensor& q;

  void operator()(std::string_view part, const std::optional<Tensor>& found,
                  const std::optional<Tensor>& wanted, bool may_be_flat = false) const {
    if (!found && !wanted) return;
    const auto path = [&] { return argument.empty() ? std::string(part) : text("{}.{}", argument, part); };
    if (!wanted) {
      fail("{}: `{}` is given, but this {} tensor has no use for it; leave it out", operation, path(),
           name_of(q.format));
    }
    if (!found) {
      fail("{}: `{}` is absent; {} needs {} of shape {}", operation, path(), name_of(q.format),
           name_of(wanted->dtype()), wanted->shape());
    }
    const DType dtype = found->dtype();
    // Unsigned 8-bit integers are usually offset by 128, so they do not pass for signed ones.
    const bool raw_bytes = dtype == DType::kUInt8 && is_float8(wanted->dtype());
    const bool exponents =
        dtype == DType::kFloat8E8M0 && facts_of(q.format).scale == ScaleKind::kE8M0 && part == "scales";
    const bool dtype_fits = dtype == wanted->dtype() || raw_bytes || exponents;
    const bool shape_fits = same_but_for_ones(found->shape(), wanted->shape()) ||
                            (may_be_flat && same_but_for_ones(found->shape(), {wanted->numel()}));
    if (!dtype_fits || !shape_fits) {
      fail("{}: `{}` is {} of shape {}, but {} of shape {} in blocks of {} x {} needs {} of shape {}",
           operation, path(), name_of(dtype), found->shape(), name_of(q.format), q.shape, q.block_size.rows,
           q.block_size.cols, name_of(wanted->dtype()), wanted->shape());
    }
  }
};

}  // namespace

Shape group_index_shape(const Shape& shape) { return appended(leading(shape, 2), shape.back()); }

QuantizedTensor outline(std::string_view operation, Format format, const Shape& shape, DType dtype,
                        const QuantizeOptions& options) {
  const ScaleRule rule = options.scale_rule;
  const FormatFacts facts = facts_of(format);
  if (shape.empty()) fail("{}: `shape` is []; give it at least one axis", operation);
  checked_numel(shape);
  if (rule != ScaleRule::kAbsmax) {
    check_option(operation, format, true, text("`scale_rule` {}", name_of(rule)),
                 rule == ScaleRule::kSearch ? &FormatFacts::may_search : &FormatFacts::has_exponent_rules);
  }
  check_option(operation, format, options.global_scale || options.global_scale_divides, "`global_scale`",
               &FormatFacts::has_global_scale);
  check_option(operation, format, options.double_quant, "`double_quant`", &FormatFacts::may_nest_scales);
  check_option(operation, format, options.scale_layout == ScaleLayout::kSwizzled, "a swizzled `scale_layout`",
               &FormatFacts::may_swizzle_scales);
  const bool has_zero_points = !options.symmetric || options.zero_points;
  check_option(operation, format, has_zero_points,
               options.zero_points ? "`zero_points`" : "`symmetric` set to false",
               &FormatFacts::may_have_zero_points);
  check_option(operation, format, options.group_index.has_value(), "`group_index`",
               &FormatFacts::may_reorder_groups);

  QuantizedTensor q{.format = format,
                    .shape = shape,
                    .global_scale_divides = options.global_scale_divides,
                    .scale_layout = options.scale_layout};
  q.block_size = resolve_block_size(operation, facts, options.block_size);
  outline_parts(q, facts, dtype, options.double_quant);
  if (has_zero_points) q.zero_points = spec(facts.code_dtype, q.scales.shape());
  if (options.group_index) q.group_index = spec(DType::kInt32, group_index_shape(shape));
  if (options.global_scale) {
    check_global_scale(operation, *options.global_scale, shape);
    q.global_scale = spec(DType::kFloat32, options.global_scale->shape());
  }
  return q;
}

QuantizedTensor check_parts(std::string_view operation, std::string_view argument, QuantizedTensor q) {
  if (blocking_of(q.format) == Blocking::kRectangles && q.block_size == BlockSize{} &&
      matrix_rows(q.shape) > 1 && same_but_for_ones(q.scales.shape(), leading(q.shape, 2))) {
    q.block_size = {BlockSize::kWhole, BlockSize::kWhole};
  }
  const QuantizedTensor wanted = outline(operation, q.format, q.shape,
                                         is_floating(q.scales.dtype()) ? q.scales.dtype() : DType::kFloat32,
                                         {.block_size = q.block_size,
                                          .global_scale = q.global_scale,
                                          .global_scale_divides = q.global_scale_divides,
                                          .double_quant = q.nested_scales.has_value(),
                                          .scale_layout = q.scale_layout,
                                          .zero_points = q.zero_points,
                                          .group_index = q.group_index});
  q.block_size = wanted.block_size;
  const PartCheck check{operation, argument, q};
  check("codes", q.codes, wanted.codes, blocking_of(q.format) == Blocking::kFlat);
  check("scales", q.scales, wanted.scales, q.scale_layout == ScaleLayout::kSwizzled);
  for (const auto& [name, member] : kOptionalParts) check(name, q.*member, wanted.*member);
  return q;
}

QuantizedTensor dense_parts(const Operation& op, std::string_view argument, const QuantizedTensor& q) {
  QuantizedTensor result = check_parts(op.name, argument, q);
  for_each_part(result, [&](std::string_view part, Tensor& tensor) {
    op.check_present(text("{}.{}", argument, part), tensor);
    tensor = op.dense(tensor);
  });
  return result;
}

QuantizedView view_of(const QuantizedTensor& q) {
  const auto floats = [](const std::optional<Tensor>& part) { return part ? part->data<float>() : nullptr; };
  QuantizedView view{.format = q.format,
                     .matrices = checked_numel(leading(q.shape, 2)),
                     .rows = matrix_rows(q.shape),
                     .cols = q.shape.back(),
                     .block_cols = q.block_size.cols,
                     .codes = q.codes.data<uint8_t>(),
                     .scales = q.scales.data(),
                     .scale_dtype = is_floating(q.scales.dtype()) ? q.scales.dtype() : DType::kUInt8,
                     .swizzled = q.scale_layout == ScaleLayout::kSwizzled,
                     .global = {.data = floats(q.global_scale), .divides = q.global_scale_divides},
                     .nested_scales = floats(q.nested_scales),
                     .nested_offset = floats(q.nested_offset),
                     .code_book = floats(q.code_book),
                     .has_zero_points = q.zero_points.has_value(),
                     .zero_points = q.zero_points ? q.zero_points->data<uint8_t>() : nullptr,
                     .group_index = q.group_index ? q.group_index->data<int32_t>() : nullptr};
  if (blocking_of(q.format) == Blocking::kRectangles) {
    view.block_rows = cut_to(q.block_size.rows, view.rows);
    view.block_cols = cut_to(q.block_size.cols, view.cols);
  }
  if (q.global_scale && q.global_scale->numel() > 1) {
    view.global.rows_each = view.total_rows() / q.global_scale->numel();
  }
  return view;
}

}  // namespace nybble
