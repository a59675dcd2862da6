#pragma once

// The arithmetic of each Gate. Those that halve are one formula with different constants, so that a kernel
// holds one copy of it and no branch:
//
//   g * logistic(g * P(g^2)) * (up + offset)

#include <array>

#include "formats/source.hpp"
#include "nybble/ops.hpp"

namespace nybble {

constexpr bool halves(Gate gate) { return gate != Gate::kRelu2; }

/// Which of a multiply's sums a gate takes together.
enum class Pairing : uint8_t { kNone, kHalves, kNeighbours };

constexpr Pairing pairing_of(std::optional<Gate> gate, size_t weights) {
  if (!gate || !halves(*gate)) return Pairing::kNone;
  return *gate == Gate::kGptOss && weights == 1 ? Pairing::kNeighbours : Pairing::kHalves;
}

/// Operations that every device has.
struct PortableMath {
  static constexpr float multiply_add(float a, float b, float c) { return a * b + c; }
  static constexpr float least(float a, float b) { return lesser(a, b); }
  static constexpr float logistic(float x) { return x < -87 ? 0 : 1 / (1 + portable_exp(-x)); }
};

struct GateFormula {
  std::array<float, 5> polynomial{1};  ///< P, from its constant term up.
  float limit = float_of(kInfinityBits);
  float offset = 0;

  static constexpr GateFormula of(Gate gate) {
    // A minimax fit: logistic(g * P) is within 1.5e-6 of the normal distribution.
    if (gate == Gate::kGelu)
      return {{1.59573911F, 7.27856188e-2F, -1.76439036e-4F, -7.32000637e-5F, 2.83706287e-6F}};
    // (1 + tanh(z)) / 2 is logistic(2z).
    if (gate == Gate::kGeluTanh) return {{1.59576912F, 1.59576912F * 0.044715F}};
    if (gate == Gate::kGptOss) return {{1.702F}, 7, 1};
    return {};
  }

  /// NaN unless both are finite, so that a limit cannot hide a sum that has overflowed.
  template <class Math = PortableMath>
  [[nodiscard]] constexpr float apply(float gate, float up) const {
    constexpr float kSaturated = 64;  // From here on, higher powers change nothing but can overflow.
    const float g = Math::least(gate, limit);
    const float square = Math::least(g * g, kSaturated);
    const auto step = [&](float higher, int term) {
      return Math::multiply_add(higher, square, polynomial[term]);
    };
    const float slope = step(step(step(step(polynomial[4], 3), 2), 1), 0);
    const float value =
        g * Math::logistic(g * slope) * (offset - Math::least(-Math::least(up, limit), limit));
    return Math::multiply_add(gate, 0, Math::multiply_add(up, 0, value));
  }
};

constexpr float squared_relu(float sum) { return sum * greater(0.0F, sum); }

}  // namespace nybble
