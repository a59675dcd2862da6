#pragma once

// Multiplies, checked element by element against the scalar reference.

#include "support/device_test.hpp"

namespace nybble::test {

/// The arguments of `linear`, or of `grouped_linear` if there are offsets.
struct Product {
  Tensor x;
  QuantizedTensor w;
  std::optional<Tensor> bias;
  std::optional<Tensor> offsets;
  std::optional<QuantizedTensor> quantized_x;  ///< Replaces `x`.
  DType out_dtype = DType::kFloat32;
  Layout x_layout = Layout::kContiguous;  ///< Of the bias and the offsets too.
  Layout out_layout = Layout::kContiguous;

  [[nodiscard]] Shape out_shape() const;
};

std::string describe(const Product& product);

/// The interval in which each output must lie: the exact sum, widened by what float32 accumulation and the
/// rounding of code-book weights can add, then rounded once to the output type. A large product has intervals
/// for a sample that touches every tile and token; its other outputs must only have been written.
class Expected {
 public:
  /// Of host tensors.
  explicit Expected(const Product& product);

  /// `y` may stop short of the last rows.
  [[nodiscard]] testing::AssertionResult admits(const Tensor& y) const;

 private:
  struct Interval {
    float low = -kInfinity;
    float high = kInfinity;
  };

  int64_t cols_;
  std::vector<Interval> intervals_;
};

class ProductTest : public DeviceTest {
 protected:
  /// Packs the weight, and runs every kernel into poisoned memory.
  void verify(const Product& product, Splits splits = Splits::kOneInTurn);

  /// With random x and weight, and half of the time a bias. `w_shape` is [N, K] or [E, N, K].
  Product random_product(const Encoding& encoding, DType dtype, int64_t tokens, const Shape& w_shape);

  [[nodiscard]] PackedWeight packed(const QuantizedTensor& q) const { return pack(upload(q), context); }
};

}  // namespace nybble::test
