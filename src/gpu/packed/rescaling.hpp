#pragma once

// Tensor cores take a weight as 16-bit numbers. An element's bits, moved into such a number's fields, are
// worth the element times a small power of two; one multiply by a rescaled block scale then gives the weight
// times 1 / restore. `pack` finds those powers from the range of the weight's scales.

#include <optional>

#include "gpu/runtime.hpp"

namespace nybble::gpu {

constexpr uint32_t both_halves(int value) { return static_cast<uint32_t>(value) * 0x10001U; }

/// bfloat16 or float16.
struct NarrowType {
  bool is_bf16;
  int mantissa_bits = is_bf16 ? 7 : 10;
  int bias = is_bf16 ? 127 : 15;  ///< Also the greatest exponent.

  /// The exponent of the largest multiplier: all that fits, short of taking an element past float16's range.
  template <class Element>
  [[nodiscard]] constexpr int top_multiplier() const {
    return lesser(bias, bias - Element::kBias + 15 - Element::kMaxExponent);
  }

  /// Under the largest multiplier, a decoded element is worth 2^gain of itself.
  template <class Element>
  [[nodiscard]] constexpr int gain() const {
    return top_multiplier<Element>() - (bias - Element::kBias);
  }
};

/// An integer's bits, read as a subnormal number, are worth it times a tiny power of two. float16 has too
/// little range to leave it there, so its decoder multiplies by 2 to this power.
constexpr int integer_lift(NarrowType type) { return type.is_bf16 ? 0 : type.bias; }

/// For 8-bit activations, nvfp4 and mxfp4 enter as E4M3. Their largest scale then has this exponent, or
/// nvfp4's the one above.
template <class F>
inline constexpr int kTopByteExponent = HasExponentScales<F> ? 6 : 7;
/// So many binades below that, mxfp4 is still exact.
inline constexpr int kExactByteBinades = 14;

/// For one weight and one NarrowType.
struct alignas(16) Rescaling {
  uint32_t scale_bias = 0;   ///< A pair, added to power-of-two scales once they are shifted into place.
  uint32_t scale_floor = 0;  ///< A pair: the least such scale that has a multiplier.
  /// Multiplies float scales, and byte scales on their way into E4M3. It is negated if a row would be lost
  /// there.
  float normalize = 1;
  /// The power of two that a decoded weight falls short by. It is NaN if the launch is not ready for the
  /// weight, which was overwritten under a graph: every output is then NaN at first, and so gets mended.
  float restore = kNan;

  /// Whether a launch with 8-bit activations is ready for the weight.
  [[nodiscard]] constexpr bool serves_bytes() const { return is_finite(restore) && normalize > 0; }
};

struct ExponentRange {
  int top = 0;   ///< Of the largest block scale.
  int span = 0;  ///< From that down to the least scale that matters.
};

/// Nothing if the GPU's tensor cores cannot take such scales exactly in that type. The Rescaling itself
/// depends only on their top.
std::optional<Rescaling> rescaling_for(const QuantizedView& q, ExponentRange scales, NarrowType type,
                                       device::Target code);

}  // namespace nybble::gpu
