#pragma once

// Cutting and joining see a weight as a grid: its codes and its scales get the same axes, so that each is cut
// in proportion. Where a cut falls inside a block and the format allows smaller ones, the block's scale is
// repeated over those.

#include "ops/operands.hpp"

namespace nybble {

/// As a block's extent: the whole axis. Zero leaves a greatest common divisor as it is.
inline constexpr int64_t kWholeAxis = 0;

/// How a weight is laid out, for work along one of its axes. It has the weight's own axes, unless blocks run
/// over the flattened weight: then it has two, the axes before that one and all the others.
struct Grid {
  Format format;
  Shape shape;
  Shape block;       ///< The extent of a block along each axis.
  size_t axis;       ///< The one to cut or join along.
  int64_t step = 1;  ///< How far along it one entry of the weight's axis reaches.

  Grid(const QuantizedTensor& q, size_t weight_axis);

  [[nodiscard]] bool is_flat() const { return blocking_of(format) == Blocking::kFlat; }
  [[nodiscard]] bool runs_along_blocks() const { return axis == shape.size() - 1; }
  /// Whether the end of each row is followed by the next row, with no padding and no new block.
  [[nodiscard]] bool rows_share_blocks() const { return is_flat() && shape[0] > 1; }

  /// Bytes of codes in `length` entries along the last axis, with any padding.
  [[nodiscard]] int64_t code_bytes(int64_t length) const;
  [[nodiscard]] Shape codes_shape() const;
  [[nodiscard]] Shape scales_shape() const;

  /// Throws if an edge after `entries` entries of the weight's axis would split a byte of codes.
  void check_byte_ends_at(const Operation& op, const QuantizedTensor& q, int64_t entries) const;
  /// Shrinks the blocks until one ends there.
  void end_block_at(const Operation& op, const QuantizedTensor& q, int64_t entries);
};

/// The scales of entries [begin, end) along `axis`, in blocks of `finer`. `scales` starts with the block, of
/// extent `coarser`, that holds `begin`.
Tensor refined(const Operation& op, const Tensor& scales, size_t axis, int64_t coarser, int64_t finer,
               int64_t begin, int64_t end);

/// The scales of the blocks that entries [begin, end) along the grid's axis touch. Only the stored scales
/// between the first and the last of them are read, so that cutting a stack apart takes linear time.
Tensor scales_between(const Operation& op, const QuantizedTensor& q, const Grid& grid, int64_t begin,
                      int64_t end);

/// All the scales of `q`, whose grid is `own`, in blocks that divide its own. If its rows share blocks, the
/// new ones also divide a row.
Tensor scales_in_blocks_of(const Operation& op, const QuantizedTensor& q, Grid own, const Shape& block);

}  // namespace nybble
