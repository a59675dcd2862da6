#include "ops/grid.hpp"

#include <algorithm>
#include <numeric>

#include "core/fail.hpp"
#include "core/views.hpp"
#include "ops/scales.hpp"

namespace nybble {
namespace {

int64_t blocks_along(int64_t length, int64_t extent) {
  return extent == kWholeAxis ? 1 : ceil_div(length, extent);
}

/// Throws unless `entries` entries of the weight's axis are a multiple of `unit` along the grid's.
void check_edge(const Operation& op, const QuantizedTensor& q, const Grid& grid, int64_t entries,
                int64_t unit, std::string_view unit_name) {
  if (!grid.runs_along_blocks() || entries * grid.step % unit == 0) return;
  fail(
      "{}: {} of shape {} cannot have an edge at {} along this axis, which is inside one of its {}; use "
      "multiples of {}",
      op.name, name_of(q.format), q.shape, entries, unit_name, unit / std::gcd(unit, grid.step));
}

}  // namespace

Grid::Grid(const QuantizedTensor& q, size_t weight_axis)
    : format(q.format), shape(q.shape), axis(weight_axis) {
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

int64_t Grid::code_bytes(int64_t length) const {
  const bool padded = blocking_of(format) == Blocking::kAlongRows;
  return ceil_div((padded ? round_up(length, block.back()) : length) * code_bits(format), 8);
}

Shape Grid::codes_shape() const { return appended(leading(shape, 1), code_bytes(shape.back())); }

Shape Grid::scales_shape() const {
  Shape counts(shape.size());
  std::ranges::transform(shape, block, counts.begin(), blocks_along);
  return counts;
}

void Grid::check_byte_ends_at(const Operation& op, const QuantizedTensor& q, int64_t entries) const {
  check_edge(op, q, *this, entries, 8 / code_bits(format), "bytes");
}

void Grid::end_block_at(const Operation& op, const QuantizedTensor& q, int64_t entries) {
  const int least = facts_of(format).block_lengths.least;
  check_edge(op, q, *this, entries, greater(least, 1), "blocks");
  block[axis] = std::gcd(block[axis], entries * step);
  // A format with a least length has no block of several rows but the whole matrix.
  if (least > 0 && shape.size() > 1 && axis >= shape.size() - 2) block[shape.size() - 2] = 1;
}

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

}  // namespace nybble
