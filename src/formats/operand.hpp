#pragma once

// The plain matrices that `gemm` multiplies.

#include "formats/quantized_view.hpp"

namespace nybble {

constexpr bool is_float8(DType dtype) {
  return dtype == DType::kFloat8E4M3 || dtype == DType::kFloat8E5M2 || dtype == DType::kFloat8E4M3Fnuz ||
         dtype == DType::kFloat8E5M2Fnuz;
}

/// Calls `visitor` with an object of the element type of an 8-bit float.
template <class Visitor>
constexpr decltype(auto) visit_float8(DType dtype, Visitor&& visitor) {
  if (dtype == DType::kFloat8E4M3) return visitor(E4M3{});
  if (dtype == DType::kFloat8E5M2) return visitor(E5M2{});
  if (dtype == DType::kFloat8E4M3Fnuz) return visitor(E4M3Fnuz{});
  return visitor(E5M2Fnuz{});
}

/// Either side of a product, as lines of K elements: the rows of `a`, or the columns of `b`.
struct Operand {
  const void* data = nullptr;  ///< Aligned to its element.
  DType dtype = DType::kFloat32;
  int64_t lines = 0;
  bool k_is_adjacent = true;  ///< Otherwise lines are.
  int64_t stride = 0;         ///< Elements, along the axis that is not adjacent.
  const float* scales = nullptr;
  int scale_stride = 0;  ///< 0 if one number serves all lines.

  [[nodiscard]] constexpr float scale(int64_t line) const {
    return scales != nullptr ? scales[line * scale_stride] : 1;
  }

  [[nodiscard]] constexpr int64_t index(int64_t line, int64_t k) const {
    return k_is_adjacent ? line * stride + k : k * stride + line;
  }

  [[nodiscard]] constexpr float value(int64_t at) const {
    if (!is_float8(dtype)) return load_float(data, dtype, at);
    const uint32_t code = static_cast<const uint8_t*>(data)[at];
    return visit_float8(dtype, [code](auto element) { return decltype(element)::decode(code); });
  }
};

}  // namespace nybble
