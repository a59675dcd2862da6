// Reads codes and block scales, which most dialects store alike. No tensor records the size of its blocks, so
// that is found from the config and from the scales' exact shape, which must agree.

#include <algorithm>

#include "checkpoint/dialects/common.hpp"

namespace nybble::checkpoint {
namespace {

/// Trying every block size on every layer would otherwise take quadratic time.
constexpr size_t kMaxBlockSizes = 256;

bool holds_exponents(const Tensor& scales) {
  return scales.dtype() == DType::kUInt8 || scales.dtype() == DType::kFloat8E8M0;
}

/// The shape of stored scales, with one length for each of the weight's `rank` axes.
Shape counts_of_blocks(const Tensor& scales, size_t rank) {
  Shape shape = scales.shape();
  // ModelOpt follows the count of each axis with an axis of length 1.
  if (shape.size() == rank + 2 && shape[rank - 1] == 1 && shape[rank + 1] == 1)
    shape[rank - 1] = shape[rank];
  else if (shape.size() > rank && scales.numel() > 1)
    return shape;
  shape.resize(rank, 1);
  return shape;
}

/// The rows and columns of a block, cut to the matrix.
std::pair<int64_t, int64_t> extent_in(const Shape& shape, BlockSize block) {
  const auto cut = [](int64_t extent, int64_t length) {
    return extent == BlockSize::kWhole ? length : lesser(extent, length);
  };
  return {cut(block.rows, row_count(shape)), cut(block.cols, shape.back())};
}

Shape scales_shape(const Shape& shape, BlockSize block) {
  const auto [rows, cols] = extent_in(shape, block);
  return appended(appended(leading(shape, 2), ceil_div(row_count(shape), rows)),
                  ceil_div(shape.back(), cols));
}

/// For a format whose blocks have one length. Stored blocks may be several times as long, and each scale is
/// then repeated, which changes no value.
Layer with_block_scales(Parts& parts, const std::string& name, QuantizedTensor q,
                        const std::string& scales_name, const std::vector<BlockSize>& usual) {
  const BlockSize block = block_size_of(parts, parts.scheme_of(name, q.format), scales_name, q.shape, usual);
  const auto [rows, cols] = extent_in(q.shape, block);
  if (rows != 1 || cols % q.block_size.cols != 0 || q.shape.back() % cols != 0) {
    Parts::refuse(scales_name,
                  text("is for blocks of {} x {}, but {} needs whole blocks of 1 x {}, or of a multiple "
                       "of that",
                       rows, cols, name_of(q.format), q.block_size.cols));
  }
  const Tensor stored = parts.take(scales_name, {nullptr, q.scales.dtype(), scales_shape(q.shape, block)});
  if (cols == q.block_size.cols) q.scales = stored;
  Layer layer{.name = name, .weight = q};
  if (cols == q.block_size.cols) return layer;
  layer.stored_scales = stored;
  layer.repack = [q, stored, repeats = cols / q.block_size.cols] {
    QuantizedTensor whole = q;
    const Tensor repeated = elements_of(stored, 0, {stored.numel(), repeats}, {1, 0}).to({});
    whole.scales = elements_of(repeated, 0, q.scales.shape());
    return whole;
  };
  return layer;
}

}  // namespace

BlockSize block_size_of(const Parts& parts, const Scheme& scheme, const std::string& scales_name,
                        const Shape& shape, const std::vector<BlockSize>& usual) {
  const Tensor& scales = parts.tensors().at(scales_name);
  const Shape counts = counts_of_blocks(scales, shape.size());
  const auto fits = [&](BlockSize block) { return scales_shape(shape, block) == counts; };
  if (scheme.blocks.size() > kMaxBlockSizes) {
    Parts::refuse(scales_name,
                  text("may have any of {} block sizes, more than the limit of {}; name its layer in "
                       "the targets of its config group",
                       scheme.blocks.size(), kMaxBlockSizes));
  }
  std::optional<BlockSize> found;
  for (const auto& [rows, cols] : scheme.blocks) {
    if (!fits({rows, cols})) continue;
    if (found && extent_in(shape, *found) != extent_in(shape, {rows, cols})) {
      Parts::refuse(scales_name,
                    text("fits blocks of both {} x {} and {} x {}; name its layer in the targets of its "
                         "config group",
                         found->rows, found->cols, rows, cols));
    }
    found = found.value_or(BlockSize{rows, cols});
  }
  if (found) return *found;
  if (!scheme.leaves_blocks_open) {
    const auto [rows, cols] = *scheme.blocks.begin();
    Parts::refuse(scales_name,
                  text("has shape {}, but the blocks that the config names need {} for a weight of shape {}",
                       scales.shape(), scales_shape(shape, {rows, cols}), shape));
  }
  const auto first = std::ranges::find_if(usual, fits);
  if (first == usual.end()) {
    Parts::refuse(scales_name,
                  text("has shape {}, which fits no usual blocks of a weight of shape {}; a config must "
                       "name any others",
                       scales.shape(), shape));
  }
  return *first;
}

Layer read_e2m1(Parts& parts, const std::string& layer, const std::string& codes_name,
                const std::string& global_scale_name, bool divides) {
  Shape shape = matrix_shape(codes_name, parts.take(codes_name));
  shape.back() *= 2;
  // Some writers store nvfp4's scales as plain bytes too, but only for blocks of 16.
  const Tensor& scales = parts.take(layer + "_scale");
  const bool has_mx_blocks = scales.numel() * Mxfp4::kBlockSize == checked_numel(shape);
  const bool mx = holds_exponents(scales) && (has_mx_blocks || parts.find(global_scale_name) == nullptr);
  QuantizedTensor q = outline("load", mx ? Format::kMxfp4 : Format::kNvfp4, shape, DType::kFloat32, {});
  q.codes = parts.take(codes_name, q.codes);
  if (q.global_scale) {
    const Tensor& stored = parts.take(global_scale_name);
    // Quark may store it in the model's type.
    const bool is_narrow = parts.method() == kQuark.method && is_floating(stored.dtype());
    q.global_scale = parts.take(global_scale_name, {nullptr, is_narrow ? stored.dtype() : DType::kFloat32,
                                                    stored.numel() == 1 ? Shape{} : leading(shape, 2)});
    if (is_narrow) q.global_scale = widened(*q.global_scale);
    q.global_scale_divides = divides;
  }
  // Two of ModelOpt's own recipes give nvfp4 blocks of 32.
  return with_block_scales(parts, layer, q, layer + "_scale", {q.block_size, {1, 32}});
}

Layer read_mxfp4(Parts& parts, const std::string& layer, const std::string& scales_name) {
  const Tensor& codes = parts.take(layer);
  Shape shape = matrix_shape(layer, codes);
  shape.back() *= 2;
  QuantizedTensor q = outline("load", Format::kMxfp4, shape, DType::kFloat32, {});
  q.codes = view_as(codes, q.codes.dtype(), q.codes.shape());
  return with_block_scales(parts, layer, q, scales_name, {q.block_size});
}

Layer read_e4m3(Parts& parts, const std::string& layer, const std::string& scales_name) {
  const Tensor& codes = parts.take(layer);
  const Shape& shape = matrix_shape(layer, codes);
  const Tensor& scales = parts.take(scales_name);
  QuantizedTensor q = outline("load", Format::kMxfp8, shape, DType::kFloat32, {});
  if (scales.dtype() == DType::kUInt8 || (holds_exponents(scales) && scales.shape() == q.scales.shape())) {
    q.codes = parts.take(layer, q.codes);
    return with_block_scales(parts, layer, q, scales_name, {q.block_size});
  }
  const BlockSize block =
      block_size_of(parts, parts.scheme_of(layer, Format::kFp8), scales_name, shape,
                    {{BlockSize::kWhole, BlockSize::kWhole}, {1, BlockSize::kWhole}, {128, 128}});
  const DType dtype =
      is_floating(scales.dtype()) || holds_exponents(scales) ? scales.dtype() : DType::kFloat32;
  q = outline("load", Format::kFp8, shape, dtype, {.block_size = block});
  q.codes = codes;
  q.scales = parts.take(scales_name, q.scales);
  if (!is_floating(dtype)) q.scales = widened(q.scales);
  return {.name = layer, .weight = q};
}

}  // namespace nybble::checkpoint
