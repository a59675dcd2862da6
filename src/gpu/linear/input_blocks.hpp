#pragma once

// A quantized `x` with several blocks in each token, at the cost of one term.
//
// A block's scale is cut into a power of two, which enters with the elements and leaves them exact in
// bfloat16, and the rest, its *mantissa*. A token's sums are kept in units of the mantissa at hand. Where a
// block ends, they are multiplied by the *ratio* of its mantissa to the next, and after the last tile by the
// mantissa.

#include "gpu/runtime.hpp"

namespace nybble::gpu {

struct InputBlocks {
  static constexpr int kRun = 16;  ///< Tokens whose factors are shuffled among themselves.

  int shift = 0;   ///< A block has 2 to this power columns, and at least a tile. 0 if there are none.
  int tokens = 0;  ///< In whole runs.
  float* mantissas = nullptr;  ///< [block][token], as is the next.
  float* ratios = nullptr;

  [[nodiscard]] constexpr bool exist() const { return shift > 0; }

  /// The four tokens of a run that a lane has sums of lie together.
  [[nodiscard]] constexpr int64_t place_of(int64_t token, int64_t col) const {
    return (col >> shift) * tokens + (token & ~14) + (token & 6) * 2 + (token & 8) / 4;
  }
};

}  // namespace nybble::gpu
