#pragma once

// Arithmetic on whole weights, [out, in] or [experts, out, in], a few rows at a time on all threads. Inputs
// are on the CPU, with any strides. Memory beyond the result does not grow with them: the pages of large
// mapped weights are released as they are read.

#include <cmath>

#include "checkpoint/views.hpp"
#include "nybble/ops.hpp"

namespace nybble::checkpoint {

/// Sums of squares, which add across layers.
struct Deviation {
  double error = 0;
  double signal = 0;

  Deviation& operator+=(const Deviation& other) {
    error += other.error;
    signal += other.signal;
    return *this;
  }

  /// The relative RMS error.
  [[nodiscard]] double relative() const { return error == 0 ? 0 : std::sqrt(error / signal); }
};

/// Of contiguous, aligned floating tensors of one shape. `values` is float32.
Deviation deviation(const Tensor& original, const Tensor& values);

/// Of each matrix. Not finite if any value is not.
std::vector<float> largest_magnitudes(const Tensor& weight, const Context& context);

/// `quantize`, computed on `device`, with the result on the CPU. nvfp4 needs `options.global_scale`.
/// Scales that would have the weight's type get `scale_dtype`, and the codes are chosen for them as rounded.
QuantizedTensor quantize_in_chunks(const Tensor& weight, Format format, const QuantizeOptions& options,
                                   DType scale_dtype, Device device, const Context& context);

Deviation deviation_in_chunks(const Tensor& original, const QuantizedTensor& q, const Context& context);

}  // namespace nybble::checkpoint
