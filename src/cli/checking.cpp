#include "cli/checking.hpp"

#include <cstring>
#include <random>

#include "ops/parts.hpp"

namespace nybble::cli {

Tensor gaussian(const Shape& shape, DType dtype) {
  // Drawing every value of a large weight afresh would take longer than the benchmark, so they repeat.
  constexpr int64_t kPeriod = 1'000'003;
  Tensor tensor = Tensor::empty(dtype, shape);
  std::minstd_rand generator(static_cast<uint32_t>(tensor.numel()));
  std::normal_distribution<float> normal;
  for (int64_t i = 0; i < lesser(kPeriod, tensor.numel()); ++i)
    store_float(tensor.data(), dtype, i, normal(generator));
  const int64_t period_bytes = kPeriod * size_of(dtype);
  for (int64_t offset = period_bytes; offset < tensor.nbytes(); offset += period_bytes) {
    std::memcpy(tensor.data<char>() + offset, tensor.data(),
                static_cast<size_t>(lesser(period_bytes, tensor.nbytes() - offset)));
  }
  return tensor;
}

QuantizedTensor moved(QuantizedTensor q, Device device, const Context& context) {
  for_each_part(q, [&](std::string_view, Tensor& part) { part = part.to(device, context); });
  return q;
}

Expected::Expected(const Tensor& x, int64_t token, const Tensor& weight, int64_t row, Format format,
                   Activations activations) {
  const int64_t cols = weight.shape().back();
  double magnitude = 0;
  double squared_noise = 0;
  for (int64_t col = 0; col < cols; ++col) {
    const double input = load_float(x.data(), x.dtype(), token * cols + col);
    const double factor = weight.data<float>()[row * cols + col];
    value += input * factor;
    magnitude += std::abs(input * factor);
    // Rounding errors add as independent ones do; their worst case would let any result pass. This allows
    // over seven standard deviations, of E4M3's relative error or of int8's absolute one.
    const double noise = (0.25 * std::abs(input) + 0.08) * factor;
    squared_noise += noise * noise;
  }
  // The sum is in float32, and a code book's weight may be rounded twice to the activations' type.
  const double of_weights = !facts_of(format).rounds_weights() ? 0
                            : x.dtype() == DType::kBFloat16    ? 0x1p-7
                                                               : 0x1p-10;
  tolerance = magnitude * (static_cast<double>(cols + 8) * 0x1p-23 + of_weights);
  if (activations != Activations::kExact) tolerance += std::sqrt(squared_noise);
}

}  // namespace nybble::cli
