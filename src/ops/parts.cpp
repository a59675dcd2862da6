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

template <class F>
BlockSize resolve_block_size(std::string_view operation, BlockSize block) {
  const auto refuse = [&](std::string_view remedy) {
    fail("{}: `block_size` is {} x {}, but {} takes {}", operation, block.rows, block.cols,
         name_of(F::kFormat), remedy);
  };
  if constexpr (F::kBlocking == Blocking::kRectangles) {
    if (block == BlockSize{}) return {1, BlockSize::kWhole};
    for (const int64_t extent : {block.rows, block.cols}) {
      if (extent < 1 && extent != BlockSize::kWhole)
        refuse("positive rows and columns, or -1 for a whole axis");
    }
  } else if (block == BlockSize{}) {
    return {1, F::kBlockSize};
  } else if constexpr (F::kBlocking == Blocking::kAlongRows) {
    if (block != BlockSize{1, F::kBlockSize}) refuse(text("only blocks of {}", F::kBlockSize));
  } else if (block.rows != 1 || block.cols < F::kMinBlockSize || block.cols > F::kMaxBlockSize ||
             !std::has_single_bit(static_cast<uint64_t>(block.cols))) {
    refuse(text("one row of a power of two from {} to {}", F::kMinBlockSize, F::kMaxBlockSize));
  }
  return block;
}

template <class F>
void outline_parts(QuantizedTensor& q, DType dtype, bool double_quant) {
  const int64_t cols = q.shape.back();
  if constexpr (F::kBlocking == Blocking::kAlongRows) {
    const Shape rows = leading(q.shape, 1);
    const int64_t blocks = ceil_div(cols, F::kBlockSize);
    const DType code_dtype = F::kBits == 4                               ? DType::kUInt8
                             : std::is_same_v<typename F::Element, E4M3> ? DType::kFloat8E4M3
                                                                         : DType::kFloat8E5M2;
    q.codes = spec(code_dtype, appended(rows, blocks * F::kBlockSize * F::kBits / 8));
    q.scales = spec(MxFormat<F> ? DType::kUInt8 : DType::kFloat8E4M3,
                    q.scale_layout == ScaleLayout::kSwizzled
                        ? Shape{round_up(checked_numel(rows), 128), round_up(blocks, 4)}
                        : appended(rows, blocks));
    if (!MxFormat<F>) q.global_scale = spec(DType::kFloat32, {});
  } else if constexpr (F::kBlocking == Blocking::kFlat) {
    const int64_t numel = checked_numel(q.shape);
    const int64_t blocks = ceil_div(numel, q.block_size.cols);
    q.codes = spec(DType::kUInt8, F::kBits == 8 ? q.shape : Shape{ceil_div(numel, 2)});
    q.scales = spec(double_quant ? DType::kUInt8 : DType::kFloat32, {blocks});
    if (double_quant) {
      q.nested_scales = spec(DType::kFloat32, {ceil_div(blocks, NestedScales::kBlockSize)});
      q.nested_offset = spec(DType::kFloat32, {});
    }
    if (double_quant || F::kBits == 8) q.code_book = spec(DType::kFloat32, {256});
  } else {
    const int64_t rows = matrix_rows(q.shape);
    Shape shape = leading(q.shape, 2);
    if (q.shape.size() > 1) shape.push_back(ceil_div(rows, cut_to(q.block_size.rows, rows)));
    q.codes = spec(DType::kFloat8E4M3, q.shape);
    q.scales = spec(dtype, appended(shape, ceil_div(cols, cut_to(q.block_size.cols, cols))));
  }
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
  std::string_view argument;
  const QuantizedTensor& q;

  void operator()(std::string_view part, const std::optional<Tensor>& found,
                  const std::optional<Tensor>& wanted, bool may_be_flat = false) const {
    if (!found && !wanted) return;
    if (!wanted) {
      fail("{}: `{}.{}` is given, but this {} tensor has no use for it; leave it out", operation, argument,
           part, name_of(q.format));
    }
    if (!found) {
      fail("{}: `{}.{}` is absent; {} needs {} of shape {}", operation, argument, part, name_of(q.format),
           name_of(wanted->dtype()), wanted->shape());
    }
    const DType dtype = found->dtype();
    const bool raw_bytes = dtype == DType::kUInt8 && size_of(wanted->dtype()) == 1;
    const bool exponents = dtype == DType::kFloat8E8M0 && is_mx(q.format) && part == "scales";
    const bool dtype_fits = dtype == wanted->dtype() || raw_bytes || exponents;
    const bool shape_fits = same_but_for_ones(found->shape(), wanted->shape()) ||
                            (may_be_flat && same_but_for_ones(found->shape(), {wanted->numel()}));
    if (!dtype_fits || !shape_fits) {
      fail("{}: `{}.{}` is {} of shape {}, but {} of shape {} in blocks of {} x {} needs {} of shape {}",
           operation, argument, part, name_of(dtype), found->shape(), name_of(q.format), q.shape,
           q.block_size.rows, q.block_size.cols, name_of(wanted->dtype()), wanted->shape());
    }
  }
};

}  // namespace

QuantizedTensor outline(std::string_view operation, Format format, const Shape& shape, DType dtype,
                        const QuantizeOptions& options) {
  const auto only_for = [&](bool refused, std::string_view option, std::string_view formats) {
    if (refused) fail("{}: {} is for {}, but `format` is {}", operation, option, formats, name_of(format));
  };
  const ScaleRule rule = options.scale_rule;
  const Blocking blocking = blocking_of(format);
  if (shape.empty()) fail("{}: `shape` is []; give it at least one axis", operation);
  checked_numel(shape);
  if (rule != ScaleRule::kAbsmax && rule != ScaleRule::kSearch) {
    only_for(!is_mx(format), text("`scale_rule` {}", name_of(rule)), "the MX formats");
  }
  only_for(rule == ScaleRule::kSearch && (format == Format::kFp8 || format == Format::kDynamic8),
           "`scale_rule` search", "nvfp4, nf4, fp4 and the MX formats");
  only_for((options.global_scale || options.global_scale_divides) && format != Format::kNvfp4,
           "`global_scale`", "nvfp4");
  only_for(options.double_quant && (blocking != Blocking::kFlat || code_bits(format) != 4), "`double_quant`",
           "nf4 and fp4");
  only_for(options.scale_layout == ScaleLayout::kSwizzled && blocking != Blocking::kAlongRows,
           "a swizzled `scale_layout`", "nvfp4 and the MX formats");

  QuantizedTensor q{.format = format,
                    .shape = shape,
                    .global_scale_divides = options.global_scale_divides,
                    .scale_layout = options.scale_layout};
  visit_format(format, [&]<class F>(F) {
    q.block_size = resolve_block_size<F>(operation, options.block_size);
    outline_parts<F>(q, dtype, options.double_quant);
  });
  if (options.global_scale) {
    check_global_scale(operation, *options.global_scale, shape);
    q.global_scale = spec(DType::kFloat32, options.global_scale->shape());
  }
  return q;
}

QuantizedTensor check_parts(std::string_view operation, std::string_view argument, QuantizedTensor q) {
  if (q.format == Format::kFp8 && q.block_size == BlockSize{} && matrix_rows(q.shape) > 1 &&
      same_but_for_ones(q.scales.shape(), leading(q.shape, 2))) {
    q.block_size = {BlockSize::kWhole, BlockSize::kWhole};
  }
  const QuantizedTensor wanted = outline(operation, q.format, q.shape,
                                         is_floating(q.scales.dtype()) ? q.scales.dtype() : DType::kFloat32,
                                         {.block_size = q.block_size,
                                          .global_scale = q.global_scale,
                                          .global_scale_divides = q.global_scale_divides,
                                          .double_quant = q.nested_scales.has_value(),
                                          .scale_layout = q.scale_layout});
  q.block_size = wanted.block_size;
  const PartCheck check{operation, argument, q};
  check("codes", q.codes, wanted.codes, blocking_of(q.format) == Blocking::kFlat);
  check("scales", q.scales, wanted.scales, q.scale_layout == ScaleLayout::kSwizzled);
  check("global_scale", q.global_scale, wanted.global_scale);
  check("nested_scales", q.nested_scales, wanted.nested_scales);
  check("nested_offset", q.nested_offset, wanted.nested_offset);
  check("code_book", q.code_book, wanted.code_book);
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
                     .code_book = floats(q.code_book)};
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
