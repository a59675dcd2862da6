#pragma once

// What a multiply kernel is given.

#include "gpu/packed/tile_layout.hpp"

namespace nybble::gpu {

/// How the output is cut into items, and each item's K among blocks.
struct Schedule {
  int tile_rows = 0;
  int tile_tokens = 0;  ///< The most in one item.
  int split = 1;
  int split_reciprocal = 0;  ///< 2^16 / split, rounded up.
  uint32_t row_tiles = 0;
  uint32_t token_tiles = 0;  ///< With experts, an upper bound.
  uint32_t band = 0;         ///< Row tiles that pass over all tokens before the next ones start.

  [[nodiscard]] constexpr int64_t items() const { return int64_t{row_tiles} * token_tiles; }

  /// For small numbers.
  [[nodiscard]] constexpr int divide_by_split(int n) const { return n * split_reciprocal >> 16; }
};

struct Problem : Linear {
  TileLayout layout;
  Schedule schedule;
  /// In the weight's Summary. Null for a kernel that takes weights at their own magnitude.
  const Rescaling* rescaling = nullptr;
  std::array<float, 16> nibble_values{};  ///< What the codes stand for, if they have 4 bits.
  /// If not 0, this launch is the first half of a split through memory. It writes bare float32 sums as
  /// [split][tokens][rows], and leaves the ending to `sum_splits`.
  int64_t split_stride = 0;
  /// `y` has a 16-bit type that the kernel rounds to, its rows come in aligned pairs, and no token has a
  /// scale of its own.
  bool stores_pairs = false;
  bool weights_read_once = false;

  [[nodiscard]] constexpr bool writes_parts() const { return split_stride != 0; }

  /// The conditions of `stores_pairs`, apart from the type.
  [[nodiscard]] bool has_paired_rows() const {
    const Rows& y = ending.y;
    return w.quantized.rows % 2 == 0 && y.stride % 2 == 0 &&
           reinterpret_cast<std::uintptr_t>(y.data) % 4 == 0 && y.stride <= std::numeric_limits<int>::max() &&
           x.scale.rows_each == 0;
  }
};

/// Adds the float32 `parts` in order, and applies the problem's ending.
void sum_splits(const Problem& problem, const float* parts, const Stream& stream);

}  // namespace nybble::gpu
