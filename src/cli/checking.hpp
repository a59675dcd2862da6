#pragma once

// Inputs, and expected outputs, for `bench`.

#include <cmath>

#include "core/math.hpp"
#include "nybble/ops.hpp"

namespace nybble::cli {

/// Standard normal values on the CPU, the same in every run. `dtype` is floating.
Tensor gaussian(const Shape& shape, DType dtype = DType::kBFloat16);

QuantizedTensor moved(QuantizedTensor q, Device device, const Context& context);

/// One output of `linear`, summed in double.
struct Expected {
  double value = 0;
  double tolerance = 0;

  /// `weight` is `format` decoded to float32. Both are contiguous matrices on the CPU. If `activations`
  /// permits rounding, `x` must be from `gaussian`.
  Expected(const Tensor& x, int64_t token, const Tensor& weight, int64_t row, Format format,
           Activations activations = Activations::kExact);

  [[nodiscard]] bool allows(float found) const { return std::abs(found - value) <= tolerance; }
};

}  // namespace nybble::cli
