// Cutting and joining. Both see a weight as a grid: its codes and its scales get the same axes, so that each
// is cut in proportion. Where a cut falls inside a block and the format allows smaller ones, the block's
// scale is repeated over those. No code or scale is ever computed anew, which is why no value changes.

#include "ops/slice.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/fail.hpp"
#include "core/views.hpp"
#include "nybble/ops.hpp"
#include "ops/parts.hpp"
#include "ops/scales.hpp"

namespace nybble {
namespace {

/// As a block's extent: the whole axis. Zero leaves a greatest common divisor as it is.
constexpr int64_t kWholeAxis = 0;

int64_t blocks_along(int64_t length, int64_t extent) {
  return extent == kWholeAxis ? 1 : ceil_div(length, extent);
}

/// The shortest block, along the last axis, that the format has.
int64_t least_block(Format format) {
  const FormatFacts facts = facts_of(format);
  return facts.blocking == Blocking::kRectangles ? 1 : facts.block_lengths.least;
}

/// How a weight is laid out, for work along one of its axes. It has the weight's own axes, unless blocks run
/// over the flattened weight: then it has two, the axes before that one and all the others.
struct Grid {
  Format format;
  Shape shape;
  Shape block;       ///< The extent of a block along each axis.
  size_t axis;       ///< The one to cut or join along.
  int64_t step = 1;  ///< How far along it one entry of the weight's axis reaches.

  Grid(const QuantizedTensor& q, size_t weight_axis) : format(q.format), shape(q.shape), axis(weight_axis) {
    if (is_flat()) {
      const int64_t outer = checked_numel(leading(q.shape, q.shape.size() - weight_axis));
      shape = {outer, checked_numel(q.shape) / outer};
      axis = 1;
      step = shape[1] / q.shape[weight_axis];
    }
    block.assign(shape.size(), 1);
    block.back() = greater(q.block_size.cols, kWholeAxis);
    if (shape.size() > 1) block[shape.size() - 2] = greater(q.block_size.rows, kWholeAxis);
  }

  [[nodiscard]] bool is_flat() const { return blocking_of(format) == Blocking::kFlat; }
  [[nodiscard]] bool runs_along_blocks() const { return axis == shape.size() - 1; }
  /// Whether the end of each row is followed by the next row, with no padding and no new block.
  [[nodiscard]] bool rows_share_blocks() const { return is_flat() && shape[0] > 1; }

  /// Bytes of codes in `length` entries along the last axis, with any padding.
  [[nodiscard]] int64_t code_bytes(int64_t length) const {
    const bool padded = blocking_of(format) == Blocking::kAlongRows;
    return ceil_div((padded ? round_up(length, block.back()) : length) * code_bits(format), 8);
  }

  [[nodiscard]] Shape codes_shape() const { return appended(leading(shape, 1), code_bytes(shape.back())); }

  [[nodiscard]] Shape scales_shape() const {
    Shape counts(shape.size());
    std::ranges::transform(shape, block, counts.begin(), blocks_along);
    return counts;
  }

  /// Shrinks the blocks until one ends after `entries` entries of the weight's axis.
  void end_block_at(const Operation& op, const QuantizedTensor& q, int64_t entries) {
    const int64_t least = runs_along_blocks() ? least_block(format) : 1;
    if (entries * step % least != 0) {
      fail(
          "{}: {} of shape {} cannot have an edge at {} along this axis, which is inside one of its blocks; "
          "use multiples of {}",
          op.name, name_of(format), q.shape, entries, least / std::gcd(least, step));
    }
    block[axis] = std::gcd(block[axis], entries * step);
  }
};

/// The scales of entries [begin, end) along `axis`, in blocks of `finer`. `scales` starts with the block, of
/// extent `coarser`, that holds `begin`.
Tensor refined(const Operation& op, const Tensor& scales, size_t axis, int64_t coarser, int64_t finer,
               int64_t begin, int64_t end) {
  if (finer == coarser) return scales;
  Shape shape = scales.shape();
  Shape strides = scales.strides();
  const int64_t count = blocks_along(end - begin, finer);
  if (shape[axis] == 1) {
    shape[axis] = count;
    strides[axis] = 0;
    return elements_of(scales, 0, shape, strides);
  }
  Shape merged = shape;
  merged[axis] *= coarser / finer;
  const auto next = static_cast<std::ptrdiff_t>(axis + 1);
  shape.insert(shape.begin() + next, coarser / finer);
  strides.insert(strides.begin() + next, 0);
  const Tensor repeated = op.dense(elements_of(scales, 0, shape, strides));
  return narrowed(elements_of(repeated, 0, merged), axis, begin % coarser / finer, count);
}

/// The scales of the blocks that entries [begin, end) along the grid's axis touch. Only the stored scales
/// between the first and the last of them are read, so that cutting a stack apart takes linear time.
Tensor scales_between(const Operation& op, const QuantizedTensor& q, const Grid& grid, int64_t begin,
                      int64_t end) {
  const int64_t extent = grid.block[grid.axis];
  const int64_t first = extent == kWholeAxis ? 0 : begin / extent;
  Shape shape = grid.scales_shape();
  const Shape strides = Tensor(nullptr, DType::kUInt8, shape).strides();
  shape[grid.axis] = blocks_along(end, extent) - first;
  int64_t span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) span += (shape[axis] - 1) * strides[axis];
  return elements_of(plain_scales(op, q, first * strides[grid.axis], span), 0, shape, strides);
}

/// All the scales of `q`, whose grid is `own`, in blocks that divide its own. If its rows share blocks, the
/// new ones also divide a row.
Tensor scales_in_blocks_of(const Operation& op, const QuantizedTensor& q, Grid own, const Shape& block) {
  if (own.rows_share_blocks()) {
    const Shape shape = {own.shape[0], own.shape[1] / block[1]};
    own.shape = {1, checked_numel(own.shape)};
    return elements_of(op.dense(scales_in_blocks_of(op, q, own, block)), 0, shape);
  }
  Tensor scales = scales_between(op, q, own, 0, own.shape[own.axis]);
  for (size_t axis = 0; axis < block.size(); ++axis) {
    scales = refined(op, scales, axis, own.block[axis], block[axis], 0, own.shape[axis]);
  }
  return scales;
}

/// A weight like `like`, from codes and scales that have a grid's axes.
QuantizedTensor assembled(const Operation& op, const QuantizedTensor& like, const Shape& shape,
                          const Shape& block, const Tensor& codes, const Tensor& scales) {
  const auto extent = [](int64_t length) { return length == kWholeAxis ? BlockSize::kWhole : length; };
  BlockSize size{block.size() > 1 ? extent(block[block.size() - 2]) : 1, extent(block.back())};
  // One scale for a matrix has one spelling, which the dialects know.
  if (size.cols == BlockSize::kWhole && size.rows > 1 && size.rows >= shape[shape.size() - 2]) {
    size.rows = BlockSize::kWhole;
  }
  QuantizedTensor q = outline(op.name, like.format, shape, DType::kFloat32,
                              {.block_size = size, .global_scale_divides = like.global_scale_divides});
  q.codes = elements_of(op.dense(codes), 0, q.codes.shape());
  q.scales = elements_of(op.dense(scales), 0, q.scales.shape());
  if (q.code_book) q.code_book = like.code_book;
  return q;
}

/// A weight like `like` with no elements.
QuantizedTensor empty_like(const Operation& op, const QuantizedTensor& like, const Shape& shape) {
  QuantizedTensor q =
      outline(op.name, like.format, shape, DType::kFloat32,
              {.block_size = like.block_size, .global_scale_divides = like.global_scale_divides});
  for (Tensor* part : {&q.codes, &q.scales}) *part = op.empty(part->dtype(), part->shape());
  if (q.code_book) q.code_book = like.code_book;
  if (q.global_scale) {
    const Tensor one = Tensor::empty(DType::kFloat32, {}, {}, op.call.context);
    *one.data<float>() = 1;
    q.global_scale = one.to(op.call.device, op.call.context);
  }
  return q;
}

Tensor copy_of(const Operation& op, const Tensor& tensor) {
  Tensor copy = op.empty(tensor.dtype(), tensor.shape());
  op.copy(tensor, copy);
  return copy;
}

QuantizedTensor copy_of(const Operation& op, QuantizedTensor q) {
  for_each_part(q, [&](std::string_view, Tensor& part) { part = copy_of(op, part); });
  return q;
}

/// Plain tensors of one element size, side by side in new memory.
Tensor joined(const Operation& op, const std::vector<Tensor>& pieces, size_t axis) {
  Shape shape = pieces.front().shape();
  shape[axis] = 0;
  for (const Tensor& piece : pieces) shape[axis] += piece.shape()[axis];
  Tensor result = op.empty(pieces.front().dtype(), shape);
  int64_t first = 0;
  for (const Tensor& piece : pieces) {
    op.copy(view_as(piece, result.dtype(), piece.shape(), 0, piece.strides()),
            narrowed(result, axis, first, piece.shape()[axis]));
    first += piece.shape()[axis];
  }
  return result;
}

bool same_bits(const Operation& op, const Tensor& a, const Tensor& b) {
  return std::memcmp(a.to({}, op.call.context).data(), b.to({}, op.call.context).data(),
                     static_cast<size_t>(a.nbytes())) == 0;
}

size_t checked_axis(const Operation& op, int axis, const Shape& shape) {
  const auto rank = static_cast<int>(shape.size());
  if (axis < -rank || axis >= rank) {
    fail("{}: `axis` is {}, but the shape is {}; give an axis from {} to {}", op.name, axis, shape, -rank,
         rank - 1);
  }
  return static_cast<size_t>(axis < 0 ? axis + rank : axis);
}

/// Throws unless `piece`, which is number `index`, can follow `first` along `axis`.
void check_joinable(const Operation& op, const QuantizedTensor& first, const QuantizedTensor& piece,
                    size_t index, size_t axis) {
  Shape shape = piece.shape;
  if (shape.size() == first.shape.size()) shape[axis] = first.shape[axis];
  if (piece.format != first.format || shape != first.shape) {
    fail(
        "{}: `pieces[{}]` is {} of shape {}, but the first is {} of shape {}; give one format, and shapes "
        "that differ only along axis {}",
        op.name, index, name_of(piece.format), piece.shape, name_of(first.format), first.shape, axis);
  }
  if (piece.global_scale_divides != first.global_scale_divides) {
    fail(
        "{}: `pieces[{}]` and the first differ in `global_scale_divides`, and inverting a scale would round "
        "it; quantize them with one convention",
        op.name, index);
  }
  if (piece.code_book && !piece.nested_scales && !same_bits(op, *piece.code_book, first.code_book.value())) {
    fail("{}: `pieces[{}]` and the first have different code books; quantize them with one", op.name, index);
  }
}

Tensor joined_global_scales(const Operation& op, const std::vector<QuantizedTensor>& pieces, size_t axis) {
  std::vector<Tensor> of_rows;
  std::ranges::transform(pieces, std::back_inserter(of_rows), global_scale_of_rows);
  if (axis + 1 < pieces.front().shape.size()) return fewest_global_scales(op, joined(op, of_rows, axis));
  if (!std::ranges::all_of(of_rows,
                           [&](const Tensor& each) { return same_bits(op, each, of_rows.front()); })) {
    fail(
        "{}: the pieces have different global scales, but a row can have only one; to join them along the "
        "last axis, quantize them with one `global_scale`",
        op.name);
  }
  return fewest_global_scales(op, of_rows.front());
}

/// Of checked, dense pieces.
QuantizedTensor concatenated(const Operation& op, std::vector<QuantizedTensor> pieces, size_t axis) {
  const QuantizedTensor first = pieces.front();
  Shape shape = first.shape;
  for (size_t index = 1; index < pieces.size(); ++index) {
    check_joinable(op, first, pieces[index], index, axis);
    shape[axis] += pieces[index].shape[axis];
  }
  if (checked_numel(shape) == 0) return copy_of(op, empty_like(op, first, shape));
  std::erase_if(pieces, [&](const QuantizedTensor& piece) { return piece.shape[axis] == 0; });
  if (pieces.size() == 1) axis = 0;

  Grid grid(pieces.front(), axis);
  for (const QuantizedTensor& piece : pieces) {
    std::ranges::transform(grid.block, Grid(piece, axis).block, grid.block.begin(),
                           std::gcd<int64_t, int64_t>);
    if (&piece != &pieces.back() || grid.rows_share_blocks()) grid.end_block_at(op, piece, piece.shape[axis]);
  }
  // Every floating type widens to float32 exactly.
  const bool widen = std::ranges::any_of(pieces, [&](const QuantizedTensor& piece) {
    return piece.scales.dtype() != pieces.front().scales.dtype();
  });
  std::vector<Tensor> codes;
  std::vector<Tensor> scales;
  for (const QuantizedTensor& piece : pieces) {
    const Grid own(piece, axis);
    codes.push_back(elements_of(piece.codes, 0, own.codes_shape()));
    scales.push_back(scales_in_blocks_of(op, piece, own, grid.block));
    if (Tensor& added = scales.back(); widen && size_of(added.dtype()) == 2) {
      added = widened(added, op.call.context).to(op.call.device, op.call.context);
    }
  }
  QuantizedTensor q =
      assembled(op, first, shape, grid.block, joined(op, codes, grid.axis), joined(op, scales, grid.axis));
  if (q.global_scale) q.global_scale = copy_of(op, joined_global_scales(op, pieces, axis));
  if (q.code_book) q.code_book = copy_of(op, *q.code_book);
  return q;
}

/// The call that joins `pieces`.
Operation joining(std::string_view name, std::span<const QuantizedTensor> pieces, const Context& context) {
  if (pieces.empty()) fail("{}: `pieces` is empty; give at least one", name);
  return {name, pieces.front().codes.device(), context};
}

std::vector<QuantizedTensor> dense_pieces(const Operation& op, std::span<const QuantizedTensor> pieces) {
  std::vector<QuantizedTensor> dense;
  for (const QuantizedTensor& piece : pieces) {
    dense.push_back(dense_parts(op, text("pieces[{}]", dense.size()), piece));
  }
  return dense;
}

}  // namespace

QuantizedTensor slice_in_place(const Operation& op, const QuantizedTensor& q, size_t axis, int64_t begin,
                               int64_t end) {
  Shape shape = q.shape;
  shape[axis] = end - begin;
  if (checked_numel(shape) == 0) return empty_like(op, q, shape);
  if (shape == q.shape && axis != 0) return slice_in_place(op, q, 0, 0, shape[0]);

  const Grid whole(q, axis);
  Grid piece = whole;
  const int64_t first = begin * whole.step;
  const int64_t last = end * whole.step;
  const int64_t extent = whole.block[whole.axis];
  const bool is_padded = blocking_of(q.format) == Blocking::kAlongRows;
  // A piece of one rectangle keeps its scale, wherever it starts.
  const bool within_rectangle = blocking_of(q.format) == Blocking::kRectangles &&
                                (extent == kWholeAxis || first / extent == (last - 1) / extent);
  if (!within_rectangle) piece.end_block_at(op, q, begin);
  if (whole.rows_share_blocks()) piece.end_block_at(op, q, q.shape[axis]);
  // Padding must be zero, so a padded row can end inside a block only where it did before.
  if (whole.rows_share_blocks() || (is_padded && end != q.shape[axis])) piece.end_block_at(op, q, end);

  const int64_t finer = piece.block[whole.axis];
  const Tensor scales =
      whole.rows_share_blocks()
          ? narrowed(scales_in_blocks_of(op, q, whole, piece.block), 1, first / finer, (last - first) / finer)
          : refined(op, scales_between(op, q, whole, first, last), whole.axis, extent, finer, first, last);
  const Tensor all_codes = elements_of(q.codes, 0, whole.codes_shape());
  const Tensor codes = whole.runs_along_blocks() ? narrowed(all_codes, whole.axis, whole.code_bytes(first),
                                                            whole.code_bytes(last - first))
                                                 : narrowed(all_codes, whole.axis, first, last - first);
  QuantizedTensor result = assembled(op, q, shape, piece.block, codes, scales);
  if (q.global_scale) {
    const Tensor of_rows = global_scale_of_rows(q);
    result.global_scale = fewest_global_scales(
        op, axis + 1 < shape.size() ? narrowed(of_rows, axis, begin, end - begin) : of_rows);
  }
  return result;
}

QuantizedTensor without_first_axis(QuantizedTensor q) {
  q.shape.erase(q.shape.begin());
  for_each_part(q, [](std::string_view, Tensor& part) {
    const Shape& shape = part.shape();
    if (shape.size() > 1 && shape[0] == 1) part = elements_of(part, 0, {shape.begin() + 1, shape.end()});
  });
  return q;
}

QuantizedTensor slice(const QuantizedTensor& q, int axis, int64_t begin, int64_t end,
                      const Context& context) {
  const Operation op("slice", q.codes.device(), context);
  const QuantizedTensor parts = dense_parts(op, "q", q);
  const size_t along = checked_axis(op, axis, q.shape);
  if (begin < 0 || begin > end || end > q.shape[along]) {
    fail(
        "slice: `begin` is {} and `end` is {}, but the shape is {}; along axis {}, give 0 <= begin <= end <= "
        "{}",
        begin, end, q.shape, axis, q.shape[along]);
  }
  return copy_of(op, slice_in_place(op, parts, along, begin, end));
}

QuantizedTensor select(const QuantizedTensor& q, int64_t index, const Context& context) {
  const Operation op("select", q.codes.device(), context);
  const QuantizedTensor parts = dense_parts(op, "q", q);
  if (q.shape.size() < 3) fail("select: `q` has shape {}; pass a stack of matrices, or use `slice`", q.shape);
  if (index < 0 || index >= q.shape[0]) {
    fail("select: `index` is {}, but the shape is {}; give 0 <= index < {}", index, q.shape, q.shape[0]);
  }
  return copy_of(op, without_first_axis(slice_in_place(op, parts, 0, index, index + 1)));
}

QuantizedTensor concatenate(std::span<const QuantizedTensor> pieces, int axis, const Context& context) {
  const Operation op = joining("concatenate", pieces, context);
  std::vector<QuantizedTensor> dense = dense_pieces(op, pieces);
  return concatenated(op, std::move(dense), checked_axis(op, axis, pieces.front().shape));
}

QuantizedTensor stack(std::span<const QuantizedTensor> pieces, const Context& context) {
  const Operation op = joining("stack", pieces, context);
  std::vector<QuantizedTensor> dense = dense_pieces(op, pieces);
  for (QuantizedTensor& piece : dense) {
    if (piece.shape != pieces.front().shape || piece.shape.size() < 2) {
      fail("stack: `pieces` have shapes {} and {}; pass matrices of one shape", pieces.front().shape,
           piece.shape);
    }
    piece.shape.insert(piece.shape.begin(), 1);
  }
  return concatenated(op, std::move(dense), 0);
}

}  // namespace nybble
