#pragma once

// How int4 and int8 are encoded. `absmax` is compressed-tensors' min-max observer, bit for bit, which rounds
// every step to the weight's own type. `search` also tries that rule on a block's range stretched or shrunk.
//
// A block may be a whole matrix, so nothing here depends on the order of its values: extremes are maxima, and
// errors are integers.

#include "formats/quantized_view.hpp"

namespace nybble::affine {

/// How far a block reaches on each side of zero, as magnitude_bits. NaN counts on either.
struct Extremes {
  uint32_t below = 0;
  uint32_t above = 0;

  constexpr void add(float x) {
    const bool is_negative = bits_of(x) >> 31 != 0;
    add({is_negative ? magnitude_bits(x) : 0, is_negative ? 0 : bits_of(x)});
  }
  constexpr void add(Extremes other) { *this = {greater(below, other.below), greater(above, other.above)}; }

  [[nodiscard]] constexpr float absmax() const { return float_of(greater(below, above)); }
};

/// A block's scale and its zero point, as a signed integer.
struct Fit {
  float scale = kNan;
  float zero = 0;

  /// Whether every value gets the zero point for its code.
  [[nodiscard]] constexpr bool is_blank() const { return scale == 0 || !is_finite(scale); }
};

/// The rounded errors of up to this many values fit 32 bits together.
inline constexpr int kMaxErrorTerms = 256;
/// How many fits `search` tries. The first is that of `absmax`.
inline constexpr int kCandidates = 16;

template <HasIntegerCodes F>
class Encoder {
 public:
  /// `values` is the type of what is quantized. Under scales of another type, arithmetic is float32's.
  constexpr Encoder(const QuantizedView& q, DType values)
      : dtype_(q.scale_dtype == values ? values : DType::kFloat32),
        dropped_bits_(23 - mantissa_bits(dtype_)),
        is_symmetric_(q.zero_points == nullptr) {}

  [[nodiscard]] constexpr Fit fit(Extremes block, int candidate = 0) const {
    if (!is_finite(block.absmax())) return {};
    const float largest = largest_of(dtype_);
    const float below = lesser(float_of(block.below) * stretch(candidate), largest);
    const float above = lesser(float_of(block.above) * stretch(candidate), largest);
    if (is_symmetric_) return {nonzero(round_to(dtype_, greater(below, above) / (kSteps / 2))), 0};
    // Where the width overflows the peer has an infinite scale, and nothing to agree with.
    const float width = round_to(dtype_, below + above);
    const float scale = round_to(dtype_, is_finite(width) ? width / kSteps : below / kSteps + above / kSteps);
    if (scale == 0) return {nonzero(scale), below == 0 ? 0.0F : F::kMost};
    return {scale, rounded(below / scale, F::kLeast) - kRounder};
  }

  /// For a value that is `quotient` times its scale.
  [[nodiscard]] constexpr uint32_t code(float quotient, float zero) const {
    return F::encode(static_cast<int>(bits_of(rounded(quotient, zero)) - bits_of(kRounder)));
  }

  /// The squared error of `x` under `fit`, in 2^-16 of a squared step of the first candidate. `unit` is the
  /// reciprocal of that step.
  [[nodiscard]] constexpr uint32_t error(float x, float quotient, Fit fit, float unit) const {
    const float steps = (x - (rounded(quotient, fit.zero) - kRounder - fit.zero) * fit.scale) * unit;
    const float squared = steps * steps;
    return static_cast<uint32_t>(static_cast<int>((squared < 255 ? squared : 255) * 0x1p16F));
  }

  /// The fit that `q` holds for block `index`, or NaN if no code could stand for one of its values.
  static constexpr Fit given(const QuantizedView& q, int64_t index, Extremes block) {
    return {is_finite(block.absmax()) ? q.scale<F>(index) : kNan, q.zero<F>(index)};
  }

  static constexpr void store(const QuantizedView& q, int64_t index, Fit fit) {
    store_float(q.scales, q.scale_dtype, index, fit.scale);
    if (q.zero_points != nullptr)
      q.zero_points[index] = static_cast<uint8_t>(F::encode(static_cast<int>(fit.zero)));
  }

 private:
  static constexpr float kSteps = F::kMost - F::kLeast;
  /// Adding this rounds to a whole number, and leaves it in the low bits.
  static constexpr float kRounder = 0x1.8p23F;

  /// The signed integer nearest to `quotient + zero`, plus kRounder.
  [[nodiscard]] constexpr float rounded(float quotient, float zero) const {
    const float shifted = narrowed(narrowed(quotient) + zero);
    return lesser<float>(greater<float>(shifted, F::kLeast), F::kMost) + kRounder;
  }

  /// 1, then from 1.075 down to 0.7 for int4. int8's steps are so fine that little is worth clipping.
  static constexpr float stretch(int candidate) {
    const int notches = candidate <= 3 ? candidate : 3 - candidate;
    return 1 + static_cast<float>(notches) * (F::kBits == 4 ? 0.025F : 0x1p-8F);
  }

  [[nodiscard]] constexpr float nonzero(float scale) const {
    return scale == 0 ? power_of_two(-mantissa_bits(dtype_)) : scale;
  }

  /// `round_to(dtype_, x)` without its branches. It ignores the type's range, which no code depends on.
  [[nodiscard]] constexpr float narrowed(float x) const {
    const uint32_t dropped = (1U << dropped_bits_) - 1;
    return float_of((bits_of(x) + dropped / 2 + (bits_of(x) >> dropped_bits_ & dropped & 1)) & ~dropped);
  }

  DType dtype_;
  int dropped_bits_;
  bool is_symmetric_;
};

/// The candidate with the least `error_of(candidate)`, a sum over `count` values. Of equals the earliest
/// stays, and the first must be beaten by more than the terms' rounding, so the winner is never worse.
template <class ErrorOf>
constexpr int best_candidate(int64_t count, ErrorOf error_of) {
  int best = 0;
  uint64_t least = 0;
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    const uint64_t error = error_of(candidate) + (candidate == 0 ? 0 : 2 * static_cast<uint64_t>(count));
    if (candidate > 0 && error >= least) continue;
    best = candidate;
    least = error;
  }
  return best;
}

}  // namespace nybble::affine
