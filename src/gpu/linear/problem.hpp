#pragma once

// What a multiply kernel is given.

#include "gpu/linear/input_blocks.hpp"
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
  /// 2 if neighbouring items, which have the same tokens, go to a cluster that fetches those once for both.
  int together = 1;
  /// The last so many items, or pairs of them, are laid end to end and cut evenly among the blocks.
  uint32_t spread = 0;

  [[nodiscard]] constexpr int64_t items() const { return int64_t{row_tiles} * token_tiles; }

  /// For small numbers.
  [[nodiscard]] constexpr int divide_by_split(int n) const { return n * split_reciprocal >> 16; }
};

/// Where the codes and scales of some rows lie.
struct TileAddress {
  const uint8_t* codes;
  const uint8_t* scales;
};

/// A weight, with all that a kernel needs of it.
struct Piece {
  PackedView w;
  TileLayout layout;
  /// In the weight's Summary. Null for a kernel that takes weights at their own magnitude.
  const Rescaling* rescaling = nullptr;
  const uint8_t* notes = nullptr;  ///< Each row's RowNote, if the kernel must heed them.
  Ending ending;  ///< Column n of its `y` belongs to row n of the weight, unless a gate halves them.
  int index = 0;  ///< Among the weights that are joined.

  /// The first tile of the strip that begins at `row`. Past the last panel, it is that panel's.
  [[nodiscard]] constexpr TileAddress strip_at(int matrix, int row) const {
    const int panel = matrix * layout.panels + lesser(row >> floor_log2(kPanelRows), layout.panels - 1);
    const int strip = (row & (kPanelRows - 1)) / kStripRows;
    return {w.tiles + layout.code_offset(panel, 0) + strip * kStripBytes,
            w.tiles + layout.scale_offset(panel, 0) + strip * layout.scale_strip_bytes};
  }

  /// Sets `rescaling` and `notes` to those of a 16-bit type that the weight has a Fit for.
  void find_facts(DType dtype) {
    const Fit fit = w.hints.fit(dtype);
    rescaling =
        reinterpret_cast<const Rescaling*>(w.tiles + layout.summary_start) + Summary::index_of(dtype, fit);
    notes = fit == Fit::kWhole ? nullptr : w.tiles + layout.notes_start(dtype);
  }
};

/// Activations in 8 bits. See rounding.hpp.
struct RoundedInput {
  Rows codes;
  const float* scales = nullptr;  ///< For each token.
};

inline constexpr int kMostTerms = 3;

/// See terms.hpp.
struct Terms {
  int count = 1;
  int tokens = 0;  ///< For a kernel that folds terms: those of `x`. The problem's are then the terms...
  Rows values;     ///< ...which lie here.
};

/// Kernels count tokens in 32 bits.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;

struct Fusion;

/// A Linear, or the first weight of a FusedLinear. Every kernel squares and adds the residual.
struct Problem : Piece {
  std::array<float, 16> nibble_values{};  ///< What the codes stand for, if they have 4 bits.
  int64_t tokens = 0;
  Input x;
  Activations activations = Activations::kExact;  ///< What `x` may be rounded to.
  RoundedInput rounded;                           ///< For a kernel that reads this in place of `x`.
  Groups groups;
  const int32_t* sources = nullptr;  ///< If set, token i is row sources[i] of `x`.
  Rows residual;
  const Fusion* fusion = nullptr;  ///< In host memory.
  Schedule schedule;
  bool squares = false;
  /// This launch is the first half of a split through memory. It writes bare float32 sums as
  /// [split][tokens][rows], and leaves the ending to `sum_splits`.
  bool writes_parts = false;
  /// `y` and the residual have a 16-bit type that the kernel rounds to, their columns come in aligned pairs,
  /// and any scales of the tokens' own are plain multipliers.
  bool stores_pairs = false;
  bool weights_read_once = false;
  /// `x` has more bits than bfloat16, so a weight that is usually rounded to that must not be.
  bool keeps_weights = false;
  Terms terms;
  InputBlocks x_blocks;

  /// What the tensor cores would multiply in.
  [[nodiscard]] constexpr DType narrow_type() const {
    return terms.count > 1 ? DType::kBFloat16 : x.values.dtype;
  }

  /// A code book that must not be rounded goes in terms too.
  [[nodiscard]] int weight_terms() const {
    return keeps_weights && facts_of(w.quantized.format).has_code_book() ? kMostTerms : 1;
  }

  /// Whether the scale of the sums changes in the middle of a tile.
  [[nodiscard]] constexpr bool halves_tiles() const {
    return layout.scale_bytes == 0 && w.quantized.block_cols < lesser<int64_t>(w.quantized.cols, kTileCols);
  }

  /// In each of its rows.
  [[nodiscard]] constexpr int scales_in_tile() const { return halves_tiles() ? 2 : layout.blocks_per_tile; }

  /// Of `x`, once it has values.
  [[nodiscard]] constexpr const uint8_t* row_of_token(int token, int element_bytes) const {
    return static_cast<const uint8_t*>(x.values.data) +
           (sources != nullptr ? sources[token] : token) * x.values.stride * element_bytes;
  }

  /// The conditions of `stores_pairs`, but for the type of `y`.
  [[nodiscard]] bool has_paired_rows() const;
};

/// A Linear as a Problem that has no plan yet.
Problem problem_of(const Linear& linear);

/// Adds the float32 `parts`, [split][tokens][terms][rows], in order, and applies the problem's ending.
void sum_splits(const Problem& problem, const float* parts, int split, const Stream& stream);

/// After a kernel that has heeded the notes. It serves each joined weight whose hints speak of odd rows.
void compute_odd_rows(const Problem& problem, const Stream& stream);

}  // namespace nybble::gpu
