#pragma once

// An optimizer's moments in 8 bits, and the stochastic rounding that they share with 16-bit parameters.
//
// A moving average changes by less than a code's step in most updates. Rounded to the nearest it would stay
// where it is; rounded up with a chance equal to the fraction, it moves as it should on average.

#include "formats/elements.hpp"

namespace nybble {

/// So many neighbouring elements of a flattened parameter share each moment's scale: its largest magnitude.
inline constexpr int kMomentBlock = 256;

/// A bijection in which each bit of the result depends on all of `x`. It is MurmurHash3's last stage.
constexpr uint32_t scramble(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

/// A number in [-1, 1] or [0, 1] as a byte that is proportional to the fourth root of its magnitude. Steps
/// are a few percent near 1, and still serve a millionth. Quartering a float's bits, exponent and mantissa
/// together, is near enough to that root, is linear between powers of two, and is undone by a shift.
template <bool kIsSigned>
struct RootCode {
  static constexpr uint32_t kTop = kIsSigned ? 127 : 255;

  static constexpr float decode(uint32_t code) {
    const uint32_t root = bits_of(static_cast<float>(static_cast<int>(code & kTop)) * (1.0F / kTop));
    return float_of((greater(root, kRootOfZero) - kRootOfZero) << 2 | (code & ~kTop) << 24);
  }

  /// `x` must lie in the code's range. `noise` is 15 random bits.
  static constexpr uint32_t encode(float x, uint32_t noise) {
    const float root = float_of(((kIsSigned ? magnitude_bits(x) : bits_of(x)) >> 2) + kRootOfZero);
    // From 256 on, a float's mantissa is 8 bits of integer and 15 of fraction.
    const uint32_t code = (bits_of(root * kTop + 256) + noise) >> 15 & 0xFF;
    return code | (bits_of(x) >> 24 & ~kTop);
  }

 private:
  static constexpr uint32_t kRootOfZero = bits_of(1.0F) - (bits_of(1.0F) >> 2);
};

using MeanCode = RootCode<true>;
using SquareCode = RootCode<false>;

static_assert(MeanCode::decode(0) == 0 && MeanCode::decode(127) == 1 && MeanCode::decode(255) == -1);
static_assert(SquareCode::decode(0) == 0 && SquareCode::decode(255) == 1);

/// The bits of `x` in a floating type, rounded stochastically. `noise` is 16 random bits.
template <DType kType>
constexpr uint32_t round_at_random(float x, uint32_t noise) {
  if (kType == DType::kFloat32) return bits_of(x);
  if (magnitude_bits(x) > kInfinityBits) return 0x7FFF;
  if (kType == DType::kBFloat16) return (bits_of(x) + noise) >> 16;
  // Under float16's bias, its subnormals line up with float32's.
  const uint32_t magnitude = magnitude_bits(x * power_of_two(Float16::kBias - 127));
  return lesser((magnitude + (noise >> 3)) >> 13, Float16::kMaxCode + 1) |
         (bits_of(x) >> 16 & Float16::kSignBit);
}

}  // namespace nybble
