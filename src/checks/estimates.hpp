#pragma once

// A reference for blocks of several steps: each value in double, with a bound on what a back end may add to
// it.

#include <span>

#include "checks/difference.hpp"
#include "checks/samples.hpp"

namespace nybble::checks {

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
};

/// Half of them have a bias.
HostLayer random_layer(Random& random, const Encoding& encoding, const Shape& shape);

Estimates row_of(const Tensor& matrix, int64_t row);
Estimates normalized(Estimates x, const RmsNorm& norm, DType dtype);

/// What the operations of these names must give for a matrix `x`. All tensors are on the host. A weight that
/// is to meet rounded activations must be one that enters exactly.
Estimates estimate_linear(const Tensor& x, std::span<const HostLayer> layers, const LinearOptions& options);
Estimates estimate_expert_block(const Tensor& x, const HostLayer& up, const HostLayer& down,
                                std::span<const int64_t> chosen, const Tensor& weights,
                                const ExpertBlockOptions& options);

Fault fault_in(const Tensor& y, const Estimates& expected);

}  // namespace nybble::checks
