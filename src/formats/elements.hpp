#pragma once

// Number types narrower than float32. Everything in formats/ is constexpr so that host and device compile
// the same arithmetic. It must be built without fused or fast math: each operation rounds as written.

#include <bit>
#include <limits>

#include "core/math.hpp"
#include "nybble/tensor.hpp"

namespace nybble {

inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
inline constexpr uint32_t kInfinityBits = 0x7F800000;

constexpr uint32_t bits_of(float x) { return std::bit_cast<uint32_t>(x); }
constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

/// Ordered as |x| is, with NaN above infinity: a maximum over these never loses a NaN.
constexpr uint32_t magnitude_bits(float x) { return bits_of(x) & 0x7FFFFFFF; }
constexpr bool is_finite(float x) { return magnitude_bits(x) < kInfinityBits; }

/// 2^exponent, for exponents in [-126, 127].
constexpr float power_of_two(int exponent) { return float_of(static_cast<uint32_t>(exponent + 127) << 23); }

enum class Specials : uint8_t {
  kNone,  ///< Every code is a number.
  kIeee,  ///< The top exponent holds infinity and NaN.
  kFn,    ///< No infinity; all ones is NaN.
  kFnuz,  ///< No infinity; negative zero's code is NaN.
};

/// A sign bit, an exponent and a mantissa, with subnormals. Conversions round to nearest, ties to even.
template <int kExponent, int kMantissa, int kExponentBias, Specials kSpecials>
struct Minifloat {
  static constexpr int kExponentBits = kExponent;
  static constexpr int kMantissaBits = kMantissa;
  static constexpr int kBias = kExponentBias;
  static constexpr int kBits = 1 + kExponent + kMantissa;
  static constexpr uint32_t kSignBit = 1U << (kBits - 1);
  static constexpr uint32_t kMaxCode = kSpecials == Specials::kIeee ? kSignBit - (1U << kMantissa) - 1
                                       : kSpecials == Specials::kFn ? kSignBit - 2
                                                                    : kSignBit - 1;
  static constexpr uint32_t kNanCode = kSpecials == Specials::kFnuz ? kSignBit : kSignBit - 1;
  static constexpr int kMaxExponent = static_cast<int>(kMaxCode >> kMantissa) - kBias;
  static constexpr float kMax = float_of((kMaxCode << (23 - kMantissa)) + (uint32_t{127 - kBias} << 23));

  static constexpr float decode(uint32_t code) {
    const uint32_t magnitude = code & (kSignBit - 1);
    const uint32_t sign = (code & kSignBit) << (32 - kBits);
    if (kSpecials == Specials::kFnuz && code == kNanCode) return kNan;
    if (kSpecials == Specials::kIeee && magnitude == kMaxCode + 1) return float_of(sign | kInfinityBits);
    if (magnitude > kMaxCode) return kNan;
    // Float32's subnormals line up with ours, so only the bias is left to correct.
    return float_of(sign | magnitude << (23 - kMantissa)) * power_of_two(127 - kBias);
  }

  /// Overflow gives infinity or NaN, if the type has one.
  static constexpr uint32_t encode(float x) {
    if (kSpecials == Specials::kNone || magnitude_bits(x) > kInfinityBits) return saturate(x);
    const uint32_t code = round(lesser(magnitude_bits(x), bits_of(2 * kMax)));
    if (code <= kMaxCode) return with_sign(code, x);
    return kSpecials == Specials::kFnuz ? kNanCode : with_sign(kMaxCode + 1, x);
  }

  /// Overflow gives the largest number. So does NaN, if the type has none.
  static constexpr uint32_t saturate(float x) {
    if (kSpecials != Specials::kNone && magnitude_bits(x) > kInfinityBits) return kNanCode;
    return with_sign(round(lesser(magnitude_bits(x), bits_of(kMax))), x);
  }

 private:
  // Adding a float whose last place is one of our steps makes the adder round, and leaves the count of
  // steps in the low bits. A carry into the next binade needs no special case.
  static constexpr uint32_t round(uint32_t magnitude) {
    constexpr uint32_t kLeastNormal = uint32_t{128 - kBias} << 23;
    const uint32_t binade = greater(magnitude & kInfinityBits, kLeastNormal);
    const uint32_t magic = binade + (uint32_t{23 - kMantissa} << 23);
    const uint32_t steps = bits_of(float_of(magnitude) + float_of(magic)) - magic;
    return ((binade - kLeastNormal) >> (23 - kMantissa)) + steps;
  }

  static constexpr uint32_t with_sign(uint32_t code, float x) {
    if (kSpecials == Specials::kFnuz && code == 0) return 0;
    return code | (bits_of(x) >> (32 - kBits) & kSignBit);
  }
};

using E2M1 = Minifloat<2, 1, 1, Specials::kNone>;
using E4M3 = Minifloat<4, 3, 7, Specials::kFn>;
using E5M2 = Minifloat<5, 2, 15, Specials::kIeee>;
using E4M3Fnuz = Minifloat<4, 3, 8, Specials::kFnuz>;
using E5M2Fnuz = Minifloat<5, 2, 16, Specials::kFnuz>;
using Float16 = Minifloat<5, 10, 15, Specials::kIeee>;

/// The upper half of a float32.
struct BFloat16 {
  static constexpr float decode(uint32_t code) { return float_of(code << 16); }

  static constexpr uint32_t encode(float x) {
    if (magnitude_bits(x) > kInfinityBits) return 0x7FFF;
    return (bits_of(x) + 0x7FFF + (bits_of(x) >> 16 & 1)) >> 16;
  }
};

/// An unsigned power of two, 2^(code - 127). There is no zero.
struct E8M0 {
  static constexpr uint32_t kNanCode = 0xFF;

  static constexpr float decode(uint32_t code) {
    if (code == kNanCode) return kNan;
    return float_of(code == 0 ? 1U << 22 : code << 23);  // 2^-127 is a float32 subnormal
  }

  /// To the nearest, ties up. Zero, negative and too large numbers give NaN.
  static constexpr uint32_t encode(float x) {
    if (!(x > 0) || !is_finite(x)) return kNanCode;
    return bits_of(x) <= 1U << 22 ? 0 : (bits_of(x) + (1U << 22)) >> 23;
  }
};

constexpr bool is_floating(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

/// Of a floating type.
constexpr int mantissa_bits(DType dtype) {
  return dtype == DType::kFloat32 ? 23 : dtype == DType::kFloat16 ? 10 : 7;
}

/// Element `index` of an array whose type is floating.
constexpr float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint32_t code = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? Float16::decode(code) : BFloat16::decode(code);
}

constexpr void store_float(void* data, DType dtype, int64_t index, float x) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = x;
  } else {
    const uint32_t code = dtype == DType::kFloat16 ? Float16::encode(x) : BFloat16::encode(x);
    static_cast<uint16_t*>(data)[index] = static_cast<uint16_t>(code);
  }
}

/// `x` rounded to a floating type.
constexpr float round_to(DType dtype, float x) {
  if (dtype == DType::kFloat32) return x;
  return dtype == DType::kFloat16 ? Float16::decode(Float16::encode(x))
                                  : BFloat16::decode(BFloat16::encode(x));
}

}  // namespace nybble
