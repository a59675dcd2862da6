// Cutting and joining. No code or scale is ever computed anew, which is why no value changes.

#include "ops/slice.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/fail.hpp"
#include "core/views.hpp"
#include "nybble/ops.hpp"
#include "ops/column_order.hpp"
#include "ops/grid.hpp"
#include "ops/scales.hpp"

namespace nybble {
namespace {

/// `q` with its zero points in place of its scales, since the two are cut and joined alike. If it has none,
/// they are written out.
QuantizedTensor with_zero_points_for_scales(const Operation& op, QuantizedTensor q) {
  if (!q.zero_points) {
    const Tensor middle = Tensor::empty(q.codes.dtype(), q.scales.shape(), {}, op.call.context);
    std::fill_n(middle.data<uint8_t>(), middle.numel(),
                visit_integers(q.format, []<class F>(F) { return F::encode(0); }));
    q.zero_points = middle.to(op.call.device, op.call.context);
  }
  q.scales = *q.zero_points;
  return q;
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
  QuantizedTensor q = outline(op.name, like.format, shape, DType::kFloat32,
                              {.block_size = like.block_size,
                               .global_scale_divides = like.global_scale_divides,
                               .symmetric = !like.zero_points});
  for_each_part(q, [&](std::string_view, Tensor& part) { part = op.empty(part.dtype(), part.shape()); });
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

Tensor joined_zero_points(const Operation& op, const std::vector<QuantizedTensor>& pieces, const Grid& grid) {
  std::vector<Tensor> each(pieces.size());
  std::ranges::transform(pieces, each.begin(), [&](const QuantizedTensor& piece) {
    return scales_in_blocks_of(op, with_zero_points_for_scales(op, piece), Grid(piece, grid.axis),
                               grid.block);
  });
  return joined(op, each, grid.axis);
}

/// For `whole`, which the pieces make up along `axis`.
Tensor joined_group_index(const Operation& op, const std::vector<QuantizedTensor>& pieces, size_t axis,
                          const QuantizedTensor& whole) {
  const size_t last = whole.shape.size() - 1;
  std::vector<Tensor> each;
  int64_t first_col = 0;
  for (const QuantizedTensor& piece : pieces) {
    each.push_back(
        regrouped(op, "pieces", piece, 0, piece.shape[last], view_of(whole).block_cols, first_col));
    if (axis == last) first_col += piece.shape[last];
  }
  if (axis + 1 != last) return joined(op, each, lesser(axis, each.front().shape().size() - 1));
  if (!std::ranges::all_of(each, [&](const Tensor& index) { return same_bits(op, index, each.front()); })) {
    fail(
        "{}: the pieces differ in `group_index`, but a matrix can have only one; keep them apart, or "
        "quantize them with one `group_index`",
        op.name);
  }
  return each.front();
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
  const auto any_has = [&](auto part) {
    return std::ranges::any_of(pieces,
                               [&](const QuantizedTensor& piece) { return (piece.*part).has_value(); });
  };
  if (any_has(&QuantizedTensor::zero_points)) q.zero_points = joined_zero_points(op, pieces, grid);
  if (any_has(&QuantizedTensor::group_index)) q.group_index = joined_group_index(op, pieces, axis, q);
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
  piece.check_byte_ends_at(op, q, begin);
  if (end != q.shape[axis] && !whole.is_flat()) piece.check_byte_ends_at(op, q, end);

  const int64_t finer = piece.block[whole.axis];
  const auto scales_of = [&](const QuantizedTensor& from) {
    return whole.rows_share_blocks() ? narrowed(scales_in_blocks_of(op, from, whole, piece.block), 1,
                                                first / finer, (last - first) / finer)
                                     : refined(op, scales_between(op, from, whole, first, last), whole.axis,
                                               extent, finer, first, last);
  };
  const Tensor all_codes = elements_of(q.codes, 0, whole.codes_shape());
  const Tensor codes = whole.runs_along_blocks() ? narrowed(all_codes, whole.axis, whole.code_bytes(first),
                                                            whole.code_bytes(last - first))
                                                 : narrowed(all_codes, whole.axis, first, last - first);
  QuantizedTensor result = assembled(op, q, shape, piece.block, codes, scales_of(q));
  if (q.zero_points) result.zero_points = op.dense(scales_of(with_zero_points_for_scales(op, q)));
  if (q.group_index && whole.runs_along_blocks() && shape != q.shape) {
    result.group_index = regrouped(op, "q", q, begin, end, view_of(result).block_cols, 0);
  } else if (q.group_index) {
    const Tensor index = elements_of(*q.group_index, 0, group_index_shape(q.shape));
    result.group_index =
        axis + 2 < shape.size() ? op.dense(narrowed(index, axis, begin, end - begin)) : index;
  }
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
