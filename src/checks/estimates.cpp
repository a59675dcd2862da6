#include "checks/estimates.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "checks/rounded.hpp"
#include "core/fail.hpp"
#include "core/shape.hpp"
#include "formats/block_formats.hpp"

namespace nybble::checks {
namespace {

double unit_of(DType dtype) {
  return dtype == DType::kBFloat16 ? 0x1p-8 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-24;
}

double activation(Gate gate, double g) {
  if (gate == Gate::kGelu) return g * std::erfc(-g / std::numbers::sqrt2) / 2;
  if (gate == Gate::kGeluTanh)
    return g * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) / 2;
  return g / (1 + std::exp(gate == Gate::kGptOss ? -1.702 * g : -g));
}

/// Tight where the token's largest magnitude is certain: only values near a tie can then go either way.
void round_token(Estimates& x, Activations rounded) {
  double least_most = 0;
  double most = 0;
  for (const Estimate& one : x) {
    least_most = std::max(least_most, std::abs(one.value) - one.error);
    most = std::max(most, std::abs(one.value) + one.error);
  }
  for (Estimate& one : x) {
    const auto at = [&](double value) -> double {
      return rounded_activation(static_cast<float>(value), static_cast<float>(most), rounded);
    };
    const double low = at(one.value - one.error);
    const double high = at(one.value + one.error);
    if (least_most == most)
      one = {(low + high) / 2, (high - low) / 2};
    else
      one.error +=
          rounded == Activations::kFp8 ? (std::abs(one.value) + one.error) / 16 + most * 0x1p-18 : most / 254;
  }
}

/// Appends a row's products with one matrix. `dtype` is the row's.
void multiply(Estimates x, DType dtype, const HostLayer& layer, int64_t matrix, Activations rounded,
              Estimates& sums) {
  const auto& [weight, bias, values] = layer;
  if (rounded != Activations::kExact) round_token(x, rounded);
  const int64_t rows = weight.shape[weight.shape.size() - 2];
  const int64_t cols = std::ssize(x);
  const double share = (static_cast<double>(cols) / 8 + 2 * std::sqrt(cols) + 16) * 0x1p-23 +
                       (facts_of(weight.format).rounds_weights() ? 2.01 * unit_of(dtype) : 0);
  for (int64_t row = matrix * rows; row < (matrix + 1) * rows; ++row) {
    Estimate sum;
    double magnitude = 0;
    for (int64_t k = 0; k < cols; ++k) {
      const double w = values[row * cols + k];
      sum.value += x[k].value * w;
      magnitude += std::abs(x[k].value * w);
      sum.error += (x[k].error * (1 + share) + std::abs(x[k].value) * share) * std::abs(w);
    }
    sum.error += truncation_error(sum.value, magnitude, rounded);
    if (bias) sum.add({load_float(bias->data(), bias->dtype(), row)});
    sums.push_back(sum);
  }
}

/// From the gates' textbook definitions.
Estimates gated(const Estimates& sums, Gate gate, bool alternates) {
  constexpr double kSteepest = 1.13;  // of any of the activations
  Estimates outputs;
  const size_t half = sums.size() / 2;
  for (size_t i = 0; gate != Gate::kRelu2 && i < half; ++i) {
    Estimate g = sums[alternates ? 2 * i : i];
    Estimate up = sums[alternates ? 2 * i + 1 : half + i];
    if (gate == Gate::kGptOss) {
      g.value = std::min(g.value, 7.0);
      up.value = std::clamp(up.value, -7.0, 7.0) + 1;
    }
    const Estimate active{activation(gate, g.value), kSteepest * g.error + 2e-6 * std::abs(g.value)};
    outputs.push_back({active.value * up.value,
                       active.error * (std::abs(up.value) + up.error) + std::abs(active.value) * up.error});
  }
  for (size_t i = 0; gate == Gate::kRelu2 && i < sums.size(); ++i) {
    const double positive = std::max(sums[i].value, 0.0);
    outputs.push_back(
        Estimate{positive * positive, sums[i].error * (2 * positive + sums[i].error)}.in(DType::kFloat32));
  }
  return outputs;
}

}  // namespace

void Estimate::add(const Estimate& other, double weight) {
  value += other.value * weight;
  error += (other.error + std::abs(other.value) * 0x1p-21) * std::abs(weight) + std::abs(value) * 0x1p-23;
}

Estimate Estimate::in(DType dtype) const {
  return {value,
          error + (std::abs(value) + error) * unit_of(dtype) + (dtype == DType::kFloat16 ? 0x1p-25 : 0)};
}

HostLayer random_layer(Random& random, const Encoding& encoding, const Shape& shape) {
  HostLayer layer{random_weight(random, encoding, shape, {-5, -2})};
  if (random.one_in(2)) layer.bias = random_tensor(random, random.pick(kFloatingTypes), leading(shape, 1));
  return layer;
}

Estimates row_of(const Tensor& matrix, int64_t row) {
  Estimates values(matrix.shape().back());
  for (int64_t i = 0; i < std::ssize(values); ++i)
    values[i].value = load_float(matrix.data(), matrix.dtype(), row * std::ssize(values) + i);
  return values;
}

Estimates normalized(Estimates x, const RmsNorm& norm, DType dtype) {
  double squares = 0;
  for (const Estimate& one : x) squares += one.value * one.value;
  const double scale = 1 / std::sqrt(squares / static_cast<double>(x.size()) + norm.epsilon);
  const Estimates weights = row_of(norm.weight, 0);
  for (size_t i = 0; i < x.size(); ++i) {
    // Only a value near a tie can round either way.
    const double exact = x[i].value * scale * weights[i].value;
    const double low = round_to(dtype, static_cast<float>(exact * (1 - 0x1p-19)));
    const double high = round_to(dtype, static_cast<float>(exact * (1 + 0x1p-19)));
    x[i] = {(low + high) / 2, std::abs(high - low) / 2};
  }
  return x;
}

Estimates estimate_linear(const Tensor& x, std::span<const HostLayer> layers, const LinearOptions& options) {
  Estimates expected;
  for (int64_t token = 0; token < x.shape()[0]; ++token) {
    Estimates row = row_of(x, token);
    if (options.norm) row = normalized(row, *options.norm, x.dtype());
    Estimates sums;
    for (const HostLayer& layer : layers) multiply(row, x.dtype(), layer, 0, options.activations, sums);
    if (options.gate) sums = gated(sums, *options.gate, options.gate == Gate::kGptOss && layers.size() == 1);
    if (options.residual) {
      const Estimates added = row_of(*options.residual, token);
      for (size_t col = 0; col < sums.size(); ++col) sums[col].add(added[col]);
    }
    expected.insert(expected.end(), sums.begin(), sums.end());
  }
  return expected;
}

Estimates estimate_expert_block(const Tensor& x, const HostLayer& up, const HostLayer& down,
                                std::span<const int64_t> chosen, const Tensor& weights,
                                const ExpertBlockOptions& options) {
  const int64_t cols = x.shape()[1];
  const std::vector<float> factors = values_of(weights);
  Estimates expected(x.numel());
  for (int64_t visit = 0; visit < std::ssize(chosen); ++visit) {
    const int64_t token = visit / weights.shape()[1];
    const int64_t expert = chosen[visit];
    if (expert < 0 || expert >= up.weight.shape[0]) continue;
    Estimates sums;
    multiply(row_of(x, token), x.dtype(), up, expert, options.activations, sums);
    Estimates active = gated(sums, options.gate, options.gate == Gate::kGptOss);
    for (Estimate& one : active) one = one.in(x.dtype());
    sums.clear();
    multiply(active, x.dtype(), down, expert, options.activations, sums);
    for (int64_t col = 0; col < cols; ++col)
      expected[token * cols + col].add(sums[col].in(x.dtype()), factors[visit]);
  }
  return expected;
}

Fault fault_in(const Tensor& y, const Estimates& expected) {
  const std::vector<float> found = values_of(y.to({}));
  if (found.size() != expected.size()) return text("{} outputs, not {}", found.size(), expected.size());
  for (size_t i = 0; i < found.size(); ++i) {
    const auto [value, error] = expected[i].in(y.dtype());
    const bool overflows =
        std::isinf(found[i]) &&
        found[i] == round_to(y.dtype(), static_cast<float>(value + std::copysign(error, value)));
    if (std::abs(found[i] - value) <= error || overflows ||
        (!std::isfinite(value) && !std::isfinite(found[i])))
      continue;
    const size_t cols = y.shape().back();
    return text("output [{}, {}] is {}, and should be within {} of {}", i / cols, i % cols, found[i], error,
                value);
  }
  return {};
}

}  // namespace nybble::checks
