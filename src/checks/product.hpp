#pragma once

// Multiplies, checked element by element against the scalar reference.

#include "checks/difference.hpp"
#include "checks/rounded.hpp"
#include "checks/samples.hpp"

namespace nybble::checks {

/// The arguments of `linear`, or of `grouped_linear` if there are offsets.
struct Product {
  Tensor x;
  QuantizedTensor w;
  std::optional<Tensor> bias;
  std::optional<Tensor> offsets;
  std::optional<QuantizedTensor> quantized_x;  ///< Replaces `x`.
  DType out_dtype = DType::kFloat32;
  Activations activations = Activations::kExact;

  [[nodiscard]] Shape out_shape() const;
};

/// With random x and weight, and half of the time a bias. `w_shape` is [N, K] or [E, N, K].
Product random_product(Random& random, const Encoding& encoding, DType dtype, int64_t tokens,
                       const Shape& w_shape);

/// The same, with an x that is quantized to the weight's format, under any of its encodings.
Product random_fp4_product(Random& random, const Encoding& encoding, int64_t tokens, const Shape& w_shape);
/// Gives a block of each operand of such a product a NaN scale and, in nvfp4, others a zero or a negative
/// one.
Product with_odd_scales(Random& random, Product product);

std::string describe(const Product& product);

/// The arguments of `gemm`.
struct PlainProduct {
  Tensor a;
  Tensor b;
  std::optional<Tensor> scale_a;
  std::optional<Tensor> scale_b;
  DType out_dtype = DType::kFloat32;
};

/// An 8-bit operand has every finite code, and scales that bring it near 1.
PlainProduct random_plain_product(Random& random, DType a, DType b, int64_t rows, int64_t cols,
                                  int64_t depth);

std::string describe(const PlainProduct& product);

/// The interval in which each output must lie: the exact sum, widened by what float32 accumulation and the
/// rounding of code-book weights can add, then rounded once to the output type. A large product has intervals
/// for a sample that touches every tile and token; its other outputs must only have been written.
class Expected {
 public:
  /// Of host tensors. For a kernel that has `rounded`, the sum is of the operands as it rounds them.
  explicit Expected(const Product& product, Activations rounded = Activations::kExact);
  explicit Expected(const PlainProduct& product);

  /// `y` may stop short of the last rows.
  [[nodiscard]] Fault fault_in(const Tensor& y) const;

 private:
  struct Interval {
    float low = -kInfinity;
    float high = kInfinity;
  };

  static Interval around(double value, double error, DType dtype);

  int64_t cols_;
  std::vector<Interval> intervals_;
};

}  // namespace nybble::checks
