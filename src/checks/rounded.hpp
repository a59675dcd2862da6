#pragma once

// The scalar reference for multiplies with 8-bit activations.

#include <span>

#include "formats/quantized_view.hpp"

namespace nybble::checks {

/// What the kernel of this name rounds activations to.
Activations rounding_of(std::string_view kernel);

/// A value of a token whose largest magnitude is `most`, as it enters the multiply.
float rounded_activation(float value, float most, Activations rounded);
void round_token(std::span<float> token, Activations rounded);

/// A weight as it enters the multiply, if no scale among its neighbours is thousands of times its own.
float entering_weight(const QuantizedView& w, int64_t row, int64_t col, Activations rounded);

/// What tensor cores lose by cutting off the terms of a sum, on data without extremes. `magnitude` is the sum
/// of the terms' magnitudes. Where they have one sign, so have the errors.
constexpr double truncation_error(double sum, double magnitude, Activations rounded) {
  return rounded == Activations::kFp8 ? magnitude * 0x1p-9 + greater(sum, -sum) * 0x1p-6 : 0;
}

}  // namespace nybble::checks
