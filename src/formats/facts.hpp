#pragma once

// What a format states about itself. Code asks for the one fact that it needs, and never infers it from the
// format's name or from another fact.

#include <cstdint>
#include <string_view>

#include "nybble/tensor.hpp"

namespace nybble {

/// Where a format's blocks lie, and so how its codes and scales are indexed.
enum class Blocking : std::uint8_t {
  kAlongRows,   ///< A fixed length within a row, which is padded to whole blocks.
  kFlat,        ///< Over the flattened tensor; the last block may be short.
  kRectangles,  ///< Rows by columns of each matrix; blocks at the edges may be short.
};

/// What a code stands for, before any scale.
enum class ElementKind : std::uint8_t {
  kE2M1,
  kE4M3,
  kE5M2,
  kFixedBook,   ///< An entry of a table that the format defines.
  kStoredBook,  ///< An entry of the tensor's own `code_book`.
  kInteger,     ///< Itself, less its block's zero point.
};

/// How a block's scale is stored.
enum class ScaleKind : std::uint8_t {
  kE4M3,
  kE8M0,
  kFloat32,
  kFloating,  ///< In the type of the values that were quantized.
};

/// The lengths that a block may have: the powers of two in a range. A rectangle may have any size, unless
/// `least` is set: then it is a multiple of that within a row, a whole row or a whole matrix. Its `usual`
/// length of 0 is a whole row.
struct BlockLengths {
  int least = 0;
  int usual = 0;
  int most = 0;
};

struct FormatFacts {
  std::string_view name;

  ElementKind element;
  int code_bits;
  DType code_dtype;
  bool high_nibble_first = false;  ///< Whether the first of two 4-bit codes is in the top of their byte.

  Blocking blocking;
  BlockLengths block_lengths;
  ScaleKind scale;
  bool has_global_scale = false;
  bool may_nest_scales = false;  ///< `double_quant`
  bool may_swizzle_scales = false;
  bool may_have_zero_points = false;
  bool may_reorder_groups = false;  ///< `group_index`

  bool may_search = false;          ///< Whether it takes the scale rule `search`...
  bool has_exponent_rules = false;  ///< ...and `floor`, `ceil`, `even` and `rceil`.

  bool multiplies = true;  ///< Whether `pack` and `linear` take it.
  /// Whether the GPUs have tiles and decoders for it. Which weights get tiles is up to Backend::tile_bytes.
  bool is_tiled = false;
  /// Whether an element times its block's scale fits bfloat16. If not, a multiply either rounds that
  /// product...
  bool exact_in_bfloat16 = false;
  /// ...or keeps the scales out of the tiles, and applies them to its sums.
  bool scales_sums = false;

  [[nodiscard]] constexpr bool has_code_book() const {
    return element == ElementKind::kFixedBook || element == ElementKind::kStoredBook;
  }
  /// Whether a scale is a code of one byte, rather than a float.
  [[nodiscard]] constexpr bool has_byte_scales() const {
    return scale == ScaleKind::kE4M3 || scale == ScaleKind::kE8M0;
  }
  [[nodiscard]] constexpr bool rounds_weights() const { return !exact_in_bfloat16 && !scales_sums; }
};

/// Ends a chain of `if constexpr` over formats, so that a new format cannot fall into another's branch.
template <class F>
inline constexpr bool kIsHandled = false;

}  // namespace nybble
