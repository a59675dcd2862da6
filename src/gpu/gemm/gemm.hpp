#pragma once

// What gemm's kernels share: how the result is cut into tiles and K into parts.

#include "gpu/primitives.hpp"

namespace nybble::gpu {

NYBBLE_DEVICE uint32_t round_pair_to(DType dtype, float low, float high) {
  return dtype == DType::kBFloat16 ? round_pair<BFloat16>(low, high) : round_pair<Float16>(low, high);
}

struct GemmShape {
  int rows;
  int cols;
  int depth;
  int resident;  ///< Blocks on one multiprocessor.
};

/// One block's share.
struct GemmTile {
  int64_t first_row;
  int64_t first_col;
  int64_t first_k;
  int64_t end_k;
  int64_t part;
};

/// Under a split, `c` is float32 [split_k][rows][cols], and a second kernel adds the parts in order.
struct GemmGrid : Gemm {
  uint32_t row_tiles;
  uint32_t col_tiles;
  int64_t part_depth;

  /// A band of rows passes over all columns before the next one starts, and meanwhile stays in the cache.
  [[nodiscard]] NYBBLE_DEVICE GemmTile tile(GemmShape shape, uint32_t item = block_index()) const {
    constexpr uint32_t kBandTiles = 8;
    const uint32_t part = item / (row_tiles * col_tiles);
    item -= part * row_tiles * col_tiles;
    const uint32_t first_row_tile = item / col_tiles / kBandTiles * kBandTiles;
    const uint32_t height = lesser(uint32_t{kBandTiles}, row_tiles - first_row_tile);
    item -= first_row_tile * col_tiles;
    return {int64_t{first_row_tile + item % height} * shape.rows, int64_t{item / height} * shape.cols,
            part * part_depth, lesser((part + 1) * part_depth, depth), part};
  }

  /// Two neighbours in a row, either of which may lie outside the result.
  NYBBLE_DEVICE void store(int64_t part, int64_t row, int64_t col, float first, float second) const {
    if (row >= a.lines || col >= b.lines) return;
    const bool both = col + 1 < b.lines;
    const int64_t index = (part * a.lines + row) * c.stride + col;
    first = scaled(first, row, col);
    second = both ? scaled(second, row, col + 1) : 0;
    if (c.dtype == DType::kFloat32) {
      at<float>(c.data, index * 4) = first;
      if (both) at<float>(c.data, index * 4 + 4) = second;
      return;
    }
    const uint32_t pair = round_pair_to(c.dtype, first, second);
    at<uint16_t>(c.data, index * 2) = static_cast<uint16_t>(pair);
    if (both) at<uint16_t>(c.data, index * 2 + 2) = static_cast<uint16_t>(pair >> 16);
  }
};

/// Plans the split, and calls `launch_blocks` with the problem and the count of blocks.
void run_gemm(const Gemm& problem, GemmShape shape, const Stream& stream,
              const std::function<void(const GemmGrid&, int64_t)>& launch_blocks);

/// On tensor cores. Returns false, having done nothing, for types that they cannot take exactly.
bool gemm_mma(const Gemm& problem, const Stream& stream);

}  // namespace nybble::gpu
