#include <cmath>
#include <numbers>

#include "core/fail.hpp"
#include "ops/parts.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

constexpr std::array kFormats = {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8, Format::kMxfp8E5M2,
                                 Format::kNf4,   Format::kFp4,   Format::kInt4,  Format::kInt8};

class Search : public DeviceTest {
 protected:
  Tensor gaussian(int64_t count, float deviation) {
    std::vector<float> values(static_cast<size_t>(count));
    for (float& value : values) {
      const float radius = std::sqrt(-2 * std::log(random.uniform(0x1p-24F, 1)));
      value = deviation * radius * std::cos(random.uniform(0, 2 * std::numbers::pi_v<float>));
    }
    return tensor_of(values, DType::kFloat32, {count});
  }

  /// The squared error of each block.
  std::vector<double> errors(const Tensor& x, Format format, ScaleRule rule) {
    const QuantizedTensor q = quantize(upload(x), format, {.scale_rule = rule}, context);
    const std::vector<float> found = values_of(dequantize(q, DType::kFloat32).to({}));
    const std::vector<float> wanted = values_of(x);
    const int64_t length = view_of(q).block_cols;
    std::vector<double> sums(ceil_div(wanted.size(), length));
    for (size_t i = 0; i < wanted.size(); ++i) {
      sums[i / length] += std::pow(double{found[i]} - wanted[i], 2);
    }
    return sums;
  }

  double relative_error(const Tensor& x, Format format) {
    double error = 0;
    double total = 0;
    for (const double sum : errors(x, format, ScaleRule::kSearch)) error += sum;
    for (const double value : values_of(x)) total += value * value;
    return std::sqrt(error / total);
  }
};
NYBBLE_ON_EVERY_DEVICE(Search);

TEST_P(Search, ComesCloseToTheBestScaleOnGaussianWeights) {
  const Tensor x = gaussian(1 << 19, 0.02F);
  EXPECT_LE(relative_error(x, Format::kNvfp4), 0.082);
  EXPECT_LE(relative_error(x, Format::kMxfp4), 0.1125);
  EXPECT_LE(relative_error(x, Format::kNf4), 0.0855);
  EXPECT_LE(relative_error(x, Format::kInt4), 0.103);
}

TEST_P(Search, WorksWhereSquaresLeaveTheRangeOfFloat32) {
  for (const float deviation : {1e-30F, 1e30F}) {
    EXPECT_LE(relative_error(gaussian(1 << 14, deviation), Format::kNvfp4), 0.085) << deviation;
    EXPECT_LE(relative_error(gaussian(1 << 14, deviation), Format::kNf4), 0.088) << deviation;
  }
}

TEST_P(Search, IsNeverWorseThanAbsmaxOnAnyBlock) {
  for (const Format format : kFormats) {
    const Tensor normal = gaussian(1 << 14, 1);
    const Tensor exact = reference_dequantize(reference_quantize(normal, format), DType::kFloat32);
    for (const Tensor& x : {normal, exact, awkward_tensor(random, DType::kBFloat16, {20001})}) {
      const std::vector<double> before = errors(x, format, ScaleRule::kAbsmax);
      const std::vector<double> after = errors(x, format, ScaleRule::kSearch);
      for (size_t block = 0; block < before.size(); ++block) {
        ASSERT_LE(after[block], before[block]) << name_of(format) << ", block " << block;
      }
    }
  }
}

TEST_P(Search, NestedScalesSpareAQuietRow) {
  constexpr int64_t kCols = 1024;
  for (const float loudness : {1.0F, 1e-2F, 1e-3F, 1e-4F}) {
    const Tensor x = gaussian(8 * kCols, 1);
    for (int64_t i = 0; i < kCols; ++i) x.data<float>()[i] *= loudness;
    const QuantizedTensor q =
        quantize(upload(x), Format::kNf4, {.scale_rule = ScaleRule::kSearch, .double_quant = true}, context);
    const std::vector<float> found = values_of(dequantize(q, DType::kFloat32).to({}));
    double error = 0;
    for (int64_t i = 0; i < kCols; ++i) error += std::pow(found[i] - x.data<float>()[i], 2);
    EXPECT_LT(std::sqrt(error / kCols) / loudness, loudness < 1e-2F ? 0.15 : 0.095) << loudness;
  }
}

TEST_P(Search, KeepsTheAbsmaxScaleOnATie) {
  // Exact under the scales 1, 1.5 and 2 alike.
  const Tensor x = upload(filled(6, DType::kFloat32, {32}));
  QuantizeOptions options{.global_scale = upload(filled(1, DType::kFloat32, {}))};
  const QuantizedTensor wanted = quantize(x, Format::kNvfp4, options, context);
  options.scale_rule = ScaleRule::kSearch;
  EXPECT_TRUE(same(quantize(x, Format::kNvfp4, options, context), wanted));
}

TEST_P(Search, IsRefusedForFormatsWithoutOne) {
  const Tensor x = upload(filled(1, DType::kFloat32, {32}));
  EXPECT_REFUSED("`format` is fp8", quantize(x, Format::kFp8, {.scale_rule = ScaleRule::kSearch}));
  EXPECT_REFUSED("`format` is dynamic8", quantize(x, Format::kDynamic8, {.scale_rule = ScaleRule::kSearch}));
}

}  // namespace
}  // namespace nybble::test
