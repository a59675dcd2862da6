#pragma once

// The scale rule `search`: each block tries a short fixed list of scales and keeps the one with the least
// squared error. It is then encoded as usual under that scale.
//
// Every back end must choose alike, so a block's error is defined to the bit: the float32 sum of
// `squared_error` over a balanced tree of adjacent pairs, ((e0 + e1) + (e2 + e3)) + ..., with zeros for
// padding. Lanes that hold consecutive values get it from xor shuffles at distances 1, 2, 4, ...
//
// Blocks that are all zero, have a NaN scale, or are the short last block of nf4 or fp4 are not searched.
// The integer formats have a search of their own, in affine.hpp.

#include <type_traits>

#include "formats/block_formats.hpp"

namespace nybble::search {

template <class F>
concept Searchable = F::facts().may_search && !HasIntegerCodes<F>;

/// A block's scale as it is stored: a code or a float.
template <class F>
using Scale = std::conditional_t<F::facts().has_byte_scales(), uint32_t, float>;

/// How many scales are tried beside the absmax choice.
template <Searchable F>
inline constexpr int kRivals = HasExponentScales<F> ? 1
                               : HasE4M3Scales<F>   ? 8
                                                    : 13;

/// For a power of two, the next one. For E4M3, the codes from 2 below to 6 above, which reach from clipping
/// the largest value to mapping it to 4. For a float, 0.84 to 1.10 times the first choice.
template <Searchable F>
constexpr Scale<F> rival(Scale<F> first, int index) {
  if constexpr (HasExponentScales<F>) {
    return first + 1;
  } else if constexpr (HasE4M3Scales<F>) {
    const int code = static_cast<int>(first) + index - (index < 2 ? 2 : 1);
    return static_cast<uint32_t>(lesser<int>(greater(code, 1), E4M3::kMaxCode));
  } else {
    static_assert(F::facts().scale == ScaleKind::kFloat32, "other types need their rivals rounded");
    return first * (static_cast<float>(42 + index + (index >= 8 ? 1 : 0)) / 50);
  }
}

/// What one unit of an element is worth.
template <Searchable F>
constexpr float step(Scale<F> scale, Global global) {
  if constexpr (F::facts().has_global_scale) {
    return F::step(scale, global);
  } else if constexpr (F::facts().has_byte_scales()) {
    return F::Scale::decode(scale);
  } else {
    return scale;
  }
}

/// What the encoder rounds to an element. For MX, multiplying by `F::inverse` gives the same bits.
template <Searchable F>
constexpr float quotient(float x, float step) {
  if constexpr (HasCodeBook<F>) return F::normalize(x, step, false);
  return x / step;
}

/// `Element::decode(Element::saturate(x))`, without making the code.
template <class Element>
constexpr float nearest(float x) {
  constexpr uint32_t kLeastNormal = uint32_t{128 - Element::kBias} << 23;
  const uint32_t magnitude = lesser(magnitude_bits(x), bits_of(Element::kMax));
  const uint32_t binade = greater(magnitude & kInfinityBits, kLeastNormal);
  const float magic = float_of(binade + (uint32_t{23 - Element::kMantissaBits} << 23));
  return float_of(bits_of((float_of(magnitude) + magic) - magic) | (bits_of(x) & 0x80000000));
}

/// A power of two that brings a block's errors near 1, where their squares neither overflow nor vanish.
constexpr float error_unit(float absmax) {
  return float_of((254 - lesser(greater(bits_of(absmax) >> 23, 1U), 253U)) << 23);
}

/// `element` is the value of the code that `quotient(x, step)` gets.
constexpr float squared_error(float x, float element, float step, float unit) {
  const float error = (x - element * step) * unit;
  return error * error;
}

/// The best scale so far. Of equals, the earliest stays.
template <class ScaleType>
struct Choice {
  ScaleType scale;
  float error;

  /// A rival must beat the absmax choice by more than the sums' rounding, so the winner is never worse.
  static constexpr Choice first(ScaleType scale, float error) { return {scale, error * (1 - 0x1p-16F)}; }

  constexpr void consider(ScaleType other, float other_error) {
    scale = other_error < error ? other : scale;
    error = other_error < error ? other_error : error;
  }
};

/// `first` is the absmax choice, and `block_error(step)` the block's error as defined above.
template <Searchable F, class BlockError>
constexpr Scale<F> best_scale(Scale<F> first, Global global, BlockError block_error) {
  auto choice = Choice<Scale<F>>::first(first, block_error(step<F>(first, global)));
  for (int index = 0; index < kRivals<F>; ++index) {
    const Scale<F> other = rival<F>(first, index);
    choice.consider(other, block_error(step<F>(other, global)));
  }
  return choice.scale;
}

}  // namespace nybble::search
