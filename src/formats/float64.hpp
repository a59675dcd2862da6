#pragma once

// Double precision for code that a GPU may run. Many of Intel's GPUs have none, and refuse a whole kernel if
// any branch of it holds a `double`. The uses are few and cold, so SYCL's kernels compute them with integers,
// to the same bits.

#include <bit>

#include "formats/elements.hpp"

namespace nybble {

/// IEEE 754's binary64, in a `double`'s own bytes. It rounds to nearest, ties to even, and has subnormals.
class SoftFloat64 {
 public:
  SoftFloat64() = default;
  constexpr SoftFloat64(float x) : bits_(Double::pack(Single::unpack(bits_of(x)))) {}
  /// For constants and codes, which a float holds exactly.
  constexpr SoftFloat64(int small) : SoftFloat64(static_cast<float>(small)) {}

  constexpr explicit operator float() const { return float_of(static_cast<uint32_t>(Single::pack(parts()))); }

  friend constexpr bool operator==(SoftFloat64 a, SoftFloat64 b) {
    return a.bits_ == b.bits_ ? a.parts().kind != Kind::kNotANumber : (a.bits_ | b.bits_) << 1 == 0;
  }

  friend constexpr SoftFloat64 operator+(SoftFloat64 a, SoftFloat64 b) {
    const bool is_ordered = a.bits_ << 1 >= b.bits_ << 1;
    return of(add((is_ordered ? a : b).parts(), (is_ordered ? b : a).parts()));
  }
  friend constexpr SoftFloat64 operator-(SoftFloat64 a, SoftFloat64 b) {
    b.bits_ ^= uint64_t{1} << 63;
    return a + b;
  }
  friend constexpr SoftFloat64 operator*(SoftFloat64 a, SoftFloat64 b) {
    return of(multiply(a.parts(), b.parts()));
  }
  friend constexpr SoftFloat64 operator/(SoftFloat64 a, SoftFloat64 b) {
    return of(divide(a.parts(), b.parts()));
  }
  constexpr void operator+=(SoftFloat64 other) { *this = *this + other; }
  constexpr void operator*=(SoftFloat64 other) { *this = *this * other; }

 private:
  enum class Kind : uint8_t { kFinite, kInfinite, kNotANumber };

  /// A finite number is `significand` * 2^(exponent - 62). Unpacked, its leading one is bit 62, which leaves
  /// room for a carry. A result that drops any bits sets its lowest, so that it is never taken for a tie.
  struct Parts {
    Kind kind = Kind::kFinite;
    bool is_negative = false;
    int exponent = 0;
    uint64_t significand = 0;

    [[nodiscard]] constexpr bool is_zero() const { return kind == Kind::kFinite && significand == 0; }

    [[nodiscard]] constexpr Parts normalized() const {
      if (significand == 0) return *this;
      const int spare = std::countl_zero(significand) - 1;
      return {kind, is_negative, exponent - spare,
              spare < 0 ? shifted(significand, 1) : significand << spare};
    }
  };

  template <int kExponentBits, int kMantissaBits>
  struct Layout {
    static constexpr int kSpecial = (1 << kExponentBits) - 1;
    static constexpr int kBias = kSpecial / 2;
    static constexpr int kDropped = 62 - kMantissaBits;
    static constexpr uint64_t kOne = uint64_t{1} << kMantissaBits;
    static constexpr uint64_t kSign = kOne << kExponentBits;
    static constexpr uint64_t kInfinity = kSign - kOne;

    static constexpr Parts unpack(uint64_t bits) {
      const int field = static_cast<int>(bits >> kMantissaBits) & kSpecial;
      const uint64_t mantissa = bits % kOne;
      if (field == kSpecial) return {mantissa == 0 ? Kind::kInfinite : Kind::kNotANumber, bits >= kSign};
      const uint64_t significand = (field == 0 ? mantissa : kOne + mantissa) << kDropped;
      return Parts{Kind::kFinite, bits >= kSign, greater(field, 1) - kBias, significand}.normalized();
    }

    static constexpr uint64_t pack(Parts parts) {
      if (parts.kind == Kind::kNotANumber) return kInfinity + kOne / 2;
      const uint64_t sign = parts.is_negative ? kSign : 0;
      if (parts.is_zero()) return sign;
      parts = parts.normalized();
      const int field = parts.exponent + kBias;
      if (parts.kind == Kind::kInfinite || field >= kSpecial) return sign | kInfinity;
      const uint64_t exact = shifted(parts.significand, greater(1 - field, 0));
      const uint64_t under_half = (uint64_t{1} << (kDropped - 1)) - 1;
      const uint64_t rounded = (exact + under_half + (exact >> kDropped) % 2) >> kDropped;
      // The leading one adds to the exponent, and so does a carry out of the mantissa.
      return sign | (greater(field - 1, 0) * kOne + rounded);
    }
  };
  using Single = Layout<8, 23>;
  using Double = Layout<11, 52>;

  [[nodiscard]] constexpr Parts parts() const { return Double::unpack(bits_); }
  static constexpr SoftFloat64 of(Parts parts) { return std::bit_cast<SoftFloat64>(Double::pack(parts)); }

  /// To the right, with the lowest bit set if any is lost.
  static constexpr uint64_t shifted(uint64_t bits, int distance) {
    distance = lesser(distance, 63);
    const uint64_t kept = bits >> distance;
    return kept | (kept << distance != bits ? 1 : 0);
  }

  /// Ordered by their bits without the sign, so that NaN or infinity is `large`.
  static constexpr Parts add(Parts large, Parts small) {
    const bool subtracts = large.is_negative != small.is_negative;
    if (large.kind != Kind::kFinite)
      return subtracts && small.kind != Kind::kFinite ? Parts{Kind::kNotANumber} : large;
    const uint64_t aligned = shifted(small.significand, greater(large.exponent - small.exponent, 0));
    large.significand = subtracts ? large.significand - aligned : large.significand + aligned;
    return subtracts && large.is_zero() ? Parts{} : large;
  }

  static constexpr Parts multiply(Parts a, Parts b) {
    const bool is_negative = a.is_negative != b.is_negative;
    if (const Kind kind = greater(a.kind, b.kind); kind != Kind::kFinite)
      return {a.is_zero() || b.is_zero() ? Kind::kNotANumber : kind, is_negative};
    const auto high = [](uint64_t bits) { return bits >> 32; };
    const auto low = [](uint64_t bits) { return bits & 0xFFFFFFFF; };
    const uint64_t bottom = low(a.significand) * low(b.significand);
    const uint64_t middle =
        high(a.significand) * low(b.significand) + low(a.significand) * high(b.significand) + high(bottom);
    const uint64_t top = high(a.significand) * high(b.significand) + high(middle);
    return {Kind::kFinite, is_negative, a.exponent + b.exponent + 2,
            top | (low(middle | bottom) != 0 ? 1 : 0)};
  }

  static constexpr Parts divide(Parts a, Parts b) {
    const bool is_negative = a.is_negative != b.is_negative;
    if (a.kind == Kind::kNotANumber || b.kind == Kind::kNotANumber) return {Kind::kNotANumber};
    if (b.kind == Kind::kInfinite)
      return {a.kind == Kind::kInfinite ? Kind::kNotANumber : Kind::kFinite, is_negative};
    if (a.kind == Kind::kInfinite || b.is_zero())
      return {a.is_zero() ? Kind::kNotANumber : Kind::kInfinite, is_negative};
    uint64_t quotient = 0;
    uint64_t rest = a.significand;
    for (int bit = 0; bit <= 62; ++bit) {
      const bool fits = rest >= b.significand;
      quotient = quotient * 2 + (fits ? 1 : 0);
      rest = (fits ? rest - b.significand : rest) * 2;
    }
    return {Kind::kFinite, is_negative, a.exponent - b.exponent, quotient | (rest != 0 ? 1 : 0)};
  }

  uint64_t bits_;
};

#ifdef __SYCL_DEVICE_ONLY__
using Float64 = SoftFloat64;
#else
using Float64 = double;
#endif

}  // namespace nybble
