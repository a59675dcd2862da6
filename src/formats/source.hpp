#pragma once

#include "formats/elements.hpp"

namespace nybble {

/// e^x to about two units in the last place, from operations that round alike on every device.
/// Arguments are clamped to [-87, 88].
constexpr float portable_exp(float x) {
  constexpr float kRounder = 0x1.8p23F;
  x = lesser(greater(x, -87.0F), 88.0F);
  const float shifted = x * 0x1.715476p0F + kRounder;
  const float twos = shifted - kRounder;
  const float r = (x - twos * 0x1.62e4p-1F) - twos * 0x1.7f7d1cp-20F;  // ln 2, in two parts
  const float tail = 1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040)));
  const float series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * tail)));
  return series * float_of((bits_of(shifted) + 127) << 23);
}

constexpr float silu_mul(float gate, float up) {
  // Past the clamp e^-gate stops growing, and the quotient would grow instead of vanishing.
  return (gate < -88 ? gate * 0.0F : gate / (1 + portable_exp(-gate))) * up;
}

/// What `quantize` reads: rows of a floating type, or silu(gate) * up rounded to that type.
/// A row's elements are adjacent, and aligned to their size.
struct Source {
  const void* values = nullptr;  ///< The gate, if `up` is set.
  const void* up = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride = 0;  ///< Elements from one row to the next.
  int64_t up_stride = 0;

  [[nodiscard]] constexpr float at(int64_t row, int64_t col) const {
    const float value = load_float(values, dtype, row * stride + col);
    if (up == nullptr) return value;
    return round_to(dtype, silu_mul(value, load_float(up, dtype, row * up_stride + col)));
  }
};

}  // namespace nybble
