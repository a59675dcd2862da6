#pragma once

// The tables of bitsandbytes' formats, and the search for the nearest entry.

#include <array>

#include "formats/elements.hpp"

namespace nybble {

template <int kSize>
struct CodeBook {
  std::array<float, kSize> values;  ///< By code.
  /// The encoder's side, in rising order of value: the code of each rank, and the midpoint just above it.
  std::array<uint8_t, kSize> code_of_rank;
  std::array<float, kSize> bounds;

  constexpr explicit CodeBook(const std::array<float, kSize>& by_code)
      : values(by_code), code_of_rank{}, bounds{} {
    for (int code = 0; code < kSize; ++code) {
      int rank = code;  // insertion sort: of two equal values the lower code ranks first
      for (; rank > 0 && values[code_of_rank[rank - 1]] > values[code]; --rank) {
        code_of_rank[rank] = code_of_rank[rank - 1];
      }
      code_of_rank[rank] = static_cast<uint8_t>(code);
    }
    for (int rank = 0; rank + 1 < kSize; ++rank) {
      bounds[rank] = (values[code_of_rank[rank]] + values[code_of_rank[rank + 1]]) / 2;
    }
    bounds[kSize - 1] = float_of(kInfinityBits);
  }

  /// A tie goes to the lower value.
  [[nodiscard]] constexpr uint32_t nearest(float x) const {
    int rank = 0;
    for (int step = kSize / 2; step > 0; step /= 2) rank += x > bounds[rank + step - 1] ? step : 0;
    return code_of_rank[rank];
  }
};

/// Quantiles of the normal distribution, scaled to [-1, 1].
constexpr std::array<float, 16> nf4_values() {
  return {-1.0F,
          -0.6961928009986877F,
          -0.5250730514526367F,
          -0.39491748809814453F,
          -0.28444138169288635F,
          -0.18477343022823334F,
          -0.09105003625154495F,
          0.0F,
          0.07958029955625534F,
          0.16093020141124725F,
          0.24611230194568634F,
          0.33791524171829224F,
          0.44070982933044434F,
          0.5626170039176941F,
          0.7229568362236023F,
          1.0F};
}

/// Bit 3 negates, but both zeros are positive.
constexpr std::array<float, 16> fp4_values() {
  std::array<float, 16> values = {0, 0.0625F, 8, 12, 4, 6, 2, 3};
  for (int code = 1; code < 8; ++code) {
    values[code] /= 12;
    values[code + 8] = -values[code];
  }
  return values;
}

/// Zero, one and, for d in 0..6, plus and minus the centres of 2^d equal steps across [0.1, 1] * 10^(d - 6).
/// The edges are rounded as torch.linspace rounds them: one fused step from the nearer end.
constexpr std::array<float, 256> dynamic8_values() {
  constexpr std::array<float, 7> kDecades = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F};
  std::array<float, 256> values{};
  for (int decade = 0; decade < 7; ++decade) {
    const int steps = 1 << decade;
    const double width = (1.0F - 0.1F) / static_cast<float>(steps);
    const auto edge = [&](int i) {
      return static_cast<float>(i < (steps + 1) / 2 ? double{0.1F} + width * i : 1.0 - width * (steps - i));
    };
    for (int i = 0; i < steps; ++i) {
      values[127 + steps + i] = kDecades[decade] * ((edge(i) + edge(i + 1)) / 2);
      values[127 - steps - i] = -values[127 + steps + i];
    }
  }
  values[255] = 1;
  return values;
}

inline constexpr CodeBook<16> kNf4Book{nf4_values()};
inline constexpr CodeBook<16> kFp4Book{fp4_values()};
inline constexpr CodeBook<256> kDynamic8Book{dynamic8_values()};

}  // namespace nybble
