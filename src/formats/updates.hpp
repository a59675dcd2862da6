#pragma once

// What a step of each optimizer does to one element. Every back end compiles this arithmetic, so they agree
// bit for bit. A back end takes a block at a time: `decode` and `advance` each element, find each
// moment's largest magnitude, then `encode` under those.

#include <array>
#include <concepts>

#include "formats/float64.hpp"
#include "formats/moments.hpp"

namespace nybble {

/// Correctly rounded everywhere. Device code needs it constexpr, which before C++26 only a template may
/// claim.
constexpr float square_root(std::same_as<float> auto x) { return __builtin_sqrtf(x); }

enum class UpdateRule : uint8_t { kAdam, kAdamW, kLion };

struct Hyperparameters {
  UpdateRule rule = UpdateRule::kAdamW;
  Float64 lr = 0;
  const float* lr_in_memory = nullptr;  ///< Replaces `lr`. A captured graph reads it at every replay.
  Float64 beta1 = 0;
  Float64 beta2 = 0;
  Float64 eps = 0;
  Float64 weight_decay = 0;
  uint64_t seed = 0;
};

/// The numbers of one step of one parameter.
struct alignas(16) Coefficients {
  float beta1, rest1;  ///< `rest1` is 1 - beta1, rounded once.
  float beta2, rest2;
  float eps;
  float penalty;  ///< Adam's weight decay, which adds to the gradient...
  float shrink;   ///< ...and the others', which multiplies the value.
  float step_size;
  float root_correction;  ///< Undoes the bias of the squares' average towards its first value, zero.
  uint32_t key;

  /// `step` counts from 1. `stream` tells the parameter's random numbers from the others'.
  static constexpr Coefficients of(const Hyperparameters& h, int64_t step, uint32_t stream) {
    const Float64 lr = h.lr_in_memory != nullptr ? *h.lr_in_memory : h.lr;
    const bool penalizes = h.rule == UpdateRule::kAdam;
    uint32_t key = scramble(static_cast<uint32_t>(h.seed >> 32) + 1);
    key = scramble(key + static_cast<uint32_t>(h.seed));
    key = scramble(scramble(key + stream) + static_cast<uint32_t>(step));
    const auto narrow = [](Float64 x) { return static_cast<float>(x); };
    return {.beta1 = narrow(h.beta1),
            .rest1 = narrow(1 - h.beta1),
            .beta2 = narrow(h.beta2),
            .rest2 = narrow(1 - h.beta2),
            .eps = narrow(h.eps),
            .penalty = narrow(penalizes ? h.weight_decay : 0),
            .shrink = narrow(penalizes ? 1 : 1 - lr * h.weight_decay),
            .step_size = narrow(h.rule == UpdateRule::kLion ? lr : lr / (1 - power(h.beta1, step))),
            .root_correction = 1 / square_root(narrow(1 - power(h.beta2, step))),
            .key = key};
  }

  /// Of element `8 * eight + member`. The parameter's rounding takes the low 16 bits, and each moment's 15
  /// that start higher up. Noise must be independent from step to step, but neighbours may share a hash.
  [[nodiscard]] constexpr uint32_t noise(int64_t eight, uint32_t member) const {
    constexpr uint32_t kGoldenRatio = 0x9E3779B9;
    return scramble(key + static_cast<uint32_t>(eight)) + member * kGoldenRatio;
  }

 private:
  /// Unlike `pow`, it gives the same bits everywhere.
  static constexpr Float64 power(Float64 base, int64_t exponent) {
    Float64 result = 1;
    for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 == 1 ? base : 1;
    return result;
  }
};

/// A moment that is not below this, such as NaN, would spoil its block's scale. It starts again from zero.
inline constexpr float kMomentLimit = power_of_two(126);

/// What a block's moments are multiplied by to bring the `largest` to 1. The product never rounds above it.
constexpr float normalizer(float largest) { return 1 / greater(largest, 1 / kMomentLimit); }

/// Adam and AdamW, as PyTorch defines them. An element's codes are its mean, then its mean square.
struct Adam {
  using Codes = uint16_t;
  using Moments = std::array<float, 2>;

  static constexpr float decode(int moment, uint32_t byte) {
    return moment == 0 ? MeanCode::decode(byte) : SquareCode::decode(byte);
  }

  static constexpr Moments advance(float& value, float gradient, const Moments& decoded,
                                   const Moments& scales, const Coefficients& c) {
    gradient += c.penalty * (c.penalty == 0 ? 0 : value);  // A mask of -infinity must not become NaN.
    const float mean = decoded[0] * (scales[0] * c.beta1) + gradient * c.rest1;
    const float square = decoded[1] * (scales[1] * c.beta2) + gradient * c.rest2 * gradient;
    value = value * c.shrink - c.step_size * (mean / (square_root(square) * c.root_correction + c.eps));
    return {square < kMomentLimit ? mean : 0, square < kMomentLimit ? square : 0};
  }

  static constexpr uint32_t encode(const Moments& moments, const Moments& normalizers, uint32_t noise) {
    // A square that became zero beside a mean that did not would make the next update enormous.
    const uint32_t square = greater(SquareCode::encode(moments[1] * normalizers[1], noise >> 17), 1U);
    return MeanCode::encode(moments[0] * normalizers[0], noise >> 9 & 0x7FFF) | square << 8;
  }
};

/// Chen and others, "Symbolic Discovery of Optimization Algorithms", 2023.
struct Lion {
  using Codes = uint8_t;
  using Moments = std::array<float, 1>;

  static constexpr float decode(int /*moment*/, uint32_t byte) { return MeanCode::decode(byte); }

  static constexpr Moments advance(float& value, float gradient, const Moments& decoded,
                                   const Moments& scales, const Coefficients& c) {
    const float before = decoded[0] * scales[0];
    const float direction = before * c.beta1 + gradient * c.rest1;
    value = value * c.shrink - (direction > 0 ? c.step_size : direction < 0 ? -c.step_size : 0);
    const float mean = before * c.beta2 + gradient * c.rest2;
    return {magnitude_bits(mean) < bits_of(kMomentLimit) ? mean : 0};
  }

  static constexpr uint32_t encode(const Moments& moments, const Moments& normalizers, uint32_t noise) {
    return MeanCode::encode(moments[0] * normalizers[0], noise >> 17);
  }
};

template <class Rule>
inline constexpr int kMomentCount = std::tuple_size_v<typename Rule::Moments>;

template <class Rule>
constexpr Rule::Moments decode_moments(uint32_t codes) {
  typename Rule::Moments decoded{};
  for (int m = 0; m < kMomentCount<Rule>; ++m) decoded[m] = Rule::decode(m, codes >> 8 * m & 0xFF);
  return decoded;
}

constexpr int moment_count(UpdateRule rule) {
  return rule == UpdateRule::kLion ? kMomentCount<Lion> : kMomentCount<Adam>;
}

/// An element of a floating type, as memory holds it.
template <DType kType>
using BitsOf = std::conditional_t<kType == DType::kFloat32, uint32_t, uint16_t>;

/// Calls `visitor.operator()<Rule, kType>()`.
template <class Visitor>
void visit_update(UpdateRule rule, DType dtype, Visitor&& visitor) {
  const auto with_rule = [&]<class Rule>(Rule) {
    if (dtype == DType::kFloat32) return visitor.template operator()<Rule, DType::kFloat32>();
    if (dtype == DType::kFloat16) return visitor.template operator()<Rule, DType::kFloat16>();
    return visitor.template operator()<Rule, DType::kBFloat16>();
  };
  rule == UpdateRule::kLion ? with_rule(Lion{}) : with_rule(Adam{});
}

}  // namespace nybble
