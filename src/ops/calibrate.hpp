#pragma once

// Quantizing with knowledge of a layer's inputs. formats/calibration.hpp describes the method.

#include "nybble/quantized.hpp"

namespace nybble {

/// For a weight with K columns.
struct InputStatistics {
  Tensor importance;  ///< float32 [K]: what an error in each column costs.
  Tensor order;       ///< int32 [K]: the columns, in the order in which they are rounded.
  Tensor
      feedback;  ///< float32 [K, K], in that order: the matrix F. Only what lies above its diagonal counts.
};

/// The finite matrix `x`, in the 4-bit format, with the options and under the global scale of `like`.
/// Waits for the stream.
QuantizedTensor calibrate(const Tensor& x, const QuantizedTensor& like, const InputStatistics& inputs,
                          const Context& context);

}  // namespace nybble
