#pragma once

// A reference for blocks of several steps: each value in double, with a bound on what a back end may add to
// it.

#include "support/device_test.hpp"

namespace nybble::test {

struct Estimate {
  double value = 0;
  double error = 0;

  void add(const Estimate& other, double weight = 1);
  /// As it may be once rounded.
  [[nodiscard]] Estimate in(DType dtype) const;
};

using Estimates = std::vector<Estimate>;

/// On the host.
struct HostLayer {
  QuantizedTensor weight;
  std::optional<Tensor> bias;
  std::vector<float> values = values_of(reference_dequantize(weight, DType::kFloat32));

  /// Appends a row's products with one matrix. `dtype` is the row's. A weight that is to meet
  /// `rounded` activations must be one that enters exactly.
  void multiply(Estimates x, DType dtype, int64_t matrix, Estimates& sums,
                Activations rounded = Activations::kExact) const;
};

Estimates row_of(const Tensor& matrix, int64_t row);
Estimates normalized(Estimates x, const RmsNorm& norm, DType dtype);
/// From the gates' textbook definitions.
Estimates gated(const Estimates& sums, Gate gate, bool alternates);

testing::AssertionResult admit(const Estimates& expected, const Tensor& y);

}  // namespace nybble::test
