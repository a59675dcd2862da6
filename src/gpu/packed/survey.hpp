#pragma once

// From what `pack` sees of each row's values to what the kernels are told of them.

#include <span>

#include "gpu/packed/tile_layout.hpp"

namespace nybble::gpu {

enum class Flaw : uint8_t {
  kNone,
  kMisread,  ///< The tensor cores' decoders would get a code or a scale wrong.
  kNan,      ///< A weight is NaN, and so are all of the row's outputs.
};

/// Each field is a maximum, and starts at zero.
struct RowSurvey {
  uint32_t top_exponent;  ///< The biased float32 exponent of the largest finite scale.
  uint32_t depth;         ///< 255 less that of the least scale that matters.
  uint32_t flaw;

  constexpr void add(Flaw found) { flaw = greater(flaw, static_cast<uint32_t>(found)); }

  constexpr void add_scale(float scale, bool matters) {
    if (!is_finite(scale)) return add(is_nan(scale) ? Flaw::kNan : Flaw::kMisread);
    const uint32_t exponent = magnitude_bits(scale) >> 23;
    top_exponent = greater(top_exponent, exponent);
    if (matters) depth = greater(depth, 255 - exponent);
  }
};

struct Findings {
  PackHints hints;
  bool raises_rows = false;  ///< Whether the notes say that some scales are raised, which is yet to be done.
  std::vector<uint8_t> bytes;  ///< All that follows the tiles, from the Summary on.
};

Findings findings_of(const QuantizedView& q, std::span<const RowSurvey> rows, device::Target code);

}  // namespace nybble::gpu
