#pragma once

// The shapes of the kernel in pipeline.hpp.

#include "gpu/linear/decoding.hpp"
#include "gpu/linear/rounding.hpp"

namespace nybble::gpu {

inline constexpr int kMaxWgmmaStages = 15;
inline constexpr int kBoxRowBytes = 128;  ///< Of one token, in one copy of activations.

struct WgmmaShape {
  static constexpr int kGroups = 2;  ///< Warpgroups that multiply, a panel each.
  static constexpr int kWarps = kGroups * 4;
  static constexpr int kRows = kGroups * kPanelRows;

  int tokens;  ///< The most in a tile.
  Activations rounding = Activations::kExact;
  bool has_tables = false;    ///< A code book's, whose loop needs more memory and registers.
  bool has_x_blocks = false;  ///< A stage is then one tile, and ends with a factor for each token.

  [[nodiscard]] constexpr bool rounds() const { return rounding != Activations::kExact; }
  /// Narrow kernels are bound by weight traffic: their stages are long, and two blocks can share a
  /// multiprocessor. Wide ones are bound by the tensor cores, and do more to keep those busy.
  [[nodiscard]] constexpr bool is_wide() const { return tokens > 64; }
  [[nodiscard]] constexpr int most_resident() const { return tokens > (has_tables ? 32 : 64) ? 1 : 2; }
  [[nodiscard]] constexpr int stage_tiles() const {
    return rounds() ? kSpanTiles : tokens <= 16 && !has_tables ? 4 : tokens <= 128 ? 2 : 1;
  }
  /// The tiles that one copy of activations covers. K is never cut within those.
  [[nodiscard]] constexpr int box_tiles() const { return rounds() ? kSpanTiles : 1; }
  /// One warp cannot gather rows as fast as wider kernels use them.
  [[nodiscard]] constexpr bool gathers() const { return tokens <= 32; }

  // An item pays only for the tokens that it has: there is a main loop for each of several widths.
  [[nodiscard]] constexpr int width_step() const { return rounds() ? 32 : 16; }
  [[nodiscard]] constexpr int least_width() const {
    return is_wide() ? tokens - 3 * width_step() : lesser(tokens, 48);
  }

  /// Whether tiles with that many scales in a row take apart_loop.hpp, which needs registers for their sums.
  [[nodiscard]] constexpr bool sums_apart(Decoding decoding, int width, int scales) const {
    if (scales == 1) return decoding == Decoding::kCodeBook && width <= 192;
    return scales == 2 && (decoding == Decoding::kCodeBook || decoding == Decoding::kFp8) &&
           width <= (most_resident() == 1 ? 64 : 16);
  }

  /// Of each thread's CarriedSums: those for which it has no registers.
  [[nodiscard]] constexpr int parked_chunks() const {
    return rounding == Activations::kFp8 && tokens > 128 ? 6 : 0;
  }
  [[nodiscard]] constexpr int parked_at() const { return 3072 + (rounds() ? tokens * 8 : 0); }

  /// For barriers, plans and parked sums. Like the next two, a multiple of the swizzle's period.
  [[nodiscard]] constexpr int header_bytes() const {
    return parked_at() + parked_chunks() * kGroups * 128 * 16;
  }

  /// The most warps that send their sums to one block of a split. See exchange.hpp.
  static constexpr int senders(int split) { return ceil_div(kWarps, split) * (split - 1); }
  /// For those sums. They take the stages' place.
  [[nodiscard]] constexpr int exchanged_bytes(int split) const {
    return senders(split) * kStripRows * tokens * static_cast<int>(sizeof(float));
  }

  [[nodiscard]] constexpr int panels_bytes(const TileLayout& layout) const {
    return round_up(stage_tiles() * kGroups * (layout.code_tile_bytes + layout.scale_tile_bytes()), 1024);
  }

  [[nodiscard]] constexpr int stage_bytes(const TileLayout& layout) const {
    return panels_bytes(layout) + stage_tiles() / box_tiles() * tokens * kBoxRowBytes +
           (has_x_blocks ? round_up(tokens * 4, 1024) : 0);
  }
};

}  // namespace nybble::gpu
