// QuantizeOptions::scales.

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "formats/reference.hpp"
#include "ops/parts.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

class GivenScales : public DeviceTest {
 protected:
  /// `x` rounded under the scales of `like`.
  QuantizedTensor round_like(const Tensor& x, const QuantizedTensor& like) {
    return quantize(upload(x), like.format,
                    upload(QuantizeOptions{.block_size = like.block_size,
                                           .global_scale = like.global_scale,
                                           .global_scale_divides = like.global_scale_divides,
                                           .scale_layout = like.scale_layout,
                                           .scales = like.scales,
                                           .zero_points = like.zero_points,
                                           .group_index = like.group_index}),
                    context);
  }
};
NYBBLE_ON_EVERY_DEVICE(GivenScales);

TEST_P(GivenScales, SmokeGiveTheEncodersCodesUnderItsOwn) {
  for (const Encoding& encoding : all_encodings()) {
    if (encoding.double_quant) continue;
    const Shape shape = random.pick(std::array{Shape{6, 128}, Shape{2, 3, 75}, Shape{33}});
    const Tensor x = awkward_tensor(random, random.pick(kFloatingTypes), shape);
    const QuantizedTensor q = reference_quantize(x, encoding.format, encoding.options(random, shape));
    EXPECT_TRUE(same(round_like(x, q), q)) << describe(q) << ", rule " << name_of(encoding.rule);
  }
}

TEST_P(GivenScales, KeepValuesThatLieOnTheirGrid) {
  for (const Encoding& encoding : weight_encodings()) {
    if (encoding.double_quant) continue;
    const QuantizedTensor q = random_weight(random, encoding, {9, 200});
    if (q.scales.dtype() == DType::kFloat32) {
      for (int64_t i = 0; i < q.scales.numel(); i += 2) q.scales.data<float>()[i] *= -1;
    }
    const Tensor x = reference_dequantize(q, DType::kFloat32);
    EXPECT_EQ(values_of(dequantize(round_like(x, q), DType::kFloat32, context).to({})), values_of(x))
        << describe(q);
  }
}

TEST_P(GivenScales, BecomeNanWhereAValueIsNotFinite) {
  for (const Encoding& encoding : plain_encodings()) {
    const QuantizedTensor q = random_weight(random, encoding, {3, 64});
    const Tensor x = reference_dequantize(q, DType::kFloat32);
    x.data<float>()[70] = kInfinity;
    const std::vector<float> y = values_of(dequantize(round_like(x, q), DType::kFloat32, context).to({}));
    EXPECT_TRUE(std::isnan(y[70])) << describe(q);
    EXPECT_EQ(y[63], x.data<float>()[63]) << describe(q);
    EXPECT_EQ(y[128], x.data<float>()[128]) << describe(q);
  }
}

TEST_P(GivenScales, OfZeroDoNotHideANan) {
  const Tensor x = filled(1, DType::kFloat32, {2, 64});
  QuantizedTensor q = quantize(x, Format::kFp8, {.block_size = {BlockSize::kWhole, BlockSize::kWhole}});
  *q.scales.data<float>() = 0;
  x.data<float>()[3] = kNan;
  const std::vector<float> y = values_of(dequantize(round_like(x, q), DType::kFloat32, context).to({}));
  EXPECT_TRUE(std::isnan(y[3]));
  EXPECT_EQ(y[4], 0);
}

TEST_P(GivenScales, BecomeNanUnderAGlobalScaleThatIsNotPositive) {
  const Tensor x = filled(1, DType::kFloat32, {1, 32});
  std::fill_n(x.data<float>(), 16, 0.0F);
  QuantizedTensor q = quantize(x, Format::kNvfp4);
  for (const float global : {0.0F, -1.0F}) {
    q.global_scale = filled(global, DType::kFloat32, {});
    const std::vector<float> y = values_of(dequantize(round_like(x, q), DType::kFloat32, context).to({}));
    EXPECT_EQ(y[0], 0) << global;
    EXPECT_TRUE(std::isnan(y[16])) << global;
  }
}

TEST(GivenScalesArguments, AreChecked) {
  const Tensor x = filled(1, DType::kFloat32, {2, 64});
  const Tensor scales = quantize(x, Format::kNf4).scales;
  EXPECT_THROW(quantize(x, Format::kNf4, {.scale_rule = ScaleRule::kSearch, .scales = scales}),
               ArgumentError);
  EXPECT_THROW(quantize(x, Format::kNf4, {.double_quant = true, .scales = scales}), ArgumentError);
  EXPECT_THROW(quantize(x, Format::kNf4, {.block_size = {1, 32}, .scales = scales}), ArgumentError);
  EXPECT_THROW(quantize(x, Format::kMxfp4, {.scales = scales}), ArgumentError);
  EXPECT_THROW(quantize(x, Format::kNvfp4, {.scales = quantize(x, Format::kNvfp4).scales}), ArgumentError);
}

}  // namespace
}  // namespace nybble::test
