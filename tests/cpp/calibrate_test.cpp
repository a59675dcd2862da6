// Calibrated rounding, against the definition in formats/calibration.hpp.

#include "ops/calibrate.hpp"

#include <cmath>
#include <numeric>

#include "formats/block_formats.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

std::vector<float> decoded(const QuantizedTensor& q) {
  return values_of(dequantize(q, DType::kFloat32).to({}));
}

std::vector<Encoding> four_bit_encodings() {
  std::vector<Encoding> encodings = weight_encodings();
  std::erase_if(encodings,
                [](const Encoding& each) { return code_bits(each.format) != 4 || each.act_order; });
  return encodings;
}

class Calibrate : public DeviceTest {
 protected:
  /// `strength` bounds the feedback. Below its diagonal lie other numbers, which must not count.
  InputStatistics random_statistics(int64_t cols, float strength) {
    std::vector<int64_t> order(static_cast<size_t>(cols));
    std::iota(order.begin(), order.end(), 0);
    for (int64_t i = 1; i < cols; ++i) std::swap(order[i], order[random.integer(0, i)]);
    std::vector<float> importance;
    for (int64_t i = 0; i < cols; ++i) importance.push_back(std::exp(random.uniform(-4, 4)));
    return {tensor_of(importance, DType::kFloat32, {cols}), integers_of(order, DType::kInt32),
            random_tensor(random, DType::kFloat32, {cols, cols}, strength)};
  }

  QuantizedTensor on_device(const Tensor& x, const QuantizedTensor& like, const InputStatistics& inputs) {
    return calibrate(
        place(x, random.pick(kLayouts)).view, upload(like),
        {upload(inputs.importance), upload(inputs.order), place(inputs.feedback, random.pick(kLayouts)).view},
        context);
  }
};
NYBBLE_ON_EVERY_DEVICE(Calibrate);

TEST_P(Calibrate, SmokeGivesTheBitsOfTheCpu) {
  for (const Encoding& encoding : four_bit_encodings()) {
    const Shape shape = random.pick(std::array{Shape{67, 64}, Shape{5, 139}, Shape{1, 7}});
    const Tensor x = random_tensor(random, random.pick(kFloatingTypes), shape);
    const QuantizedTensor like = quantize(x, encoding.format, encoding.options(random, shape));
    const InputStatistics inputs = random_statistics(shape[1], 0.1F);
    EXPECT_TRUE(same(on_device(x, like, inputs), calibrate(x, like, inputs, {}))) << describe(like);
  }
}

TEST_P(Calibrate, EachColumnGetsTheValueNearestToItsAim) {
  constexpr int64_t kRows = 3;
  constexpr int64_t kCols = 100;
  for (const Encoding& encoding : four_bit_encodings()) {
    const Tensor x = random_tensor(random, random.pick(kFloatingTypes), {kRows, kCols});
    const InputStatistics inputs = random_statistics(kCols, 0.2F);
    QuantizedTensor q =
        on_device(x, quantize(x, encoding.format, encoding.options(random, x.shape())), inputs);
    const std::vector<float> weights = values_of(x);
    const std::vector<float> values = decoded(q);

    std::vector<double> aims(weights.begin(), weights.end());
    const int32_t* order = inputs.order.data<int32_t>();
    for (int64_t row = 0; row < kRows * kCols; row += kCols) {
      for (int64_t i = 0; i < kCols; ++i) {
        const double error = weights[row + order[i]] - values[row + order[i]];
        for (int64_t j = i + 1; j < kCols; ++j)
          aims[row + order[j]] += error * inputs.feedback.data<float>()[i * kCols + j];
      }
    }
    for (int code = 0; code < 16; ++code) {
      const Tensor codes = Tensor::empty(q.codes.dtype(), q.codes.shape());
      fill_bytes(codes, static_cast<uint8_t>(code * 0x11));
      q.codes = upload(codes);
      const std::vector<float> rivals = decoded(q);
      for (size_t i = 0; i < aims.size(); ++i)
        ASSERT_LE(std::abs(values[i] - aims[i]), std::abs(rivals[i] - aims[i]) + 1e-5) << describe(q) << i;
    }
  }
}

TEST_P(Calibrate, ScalesServeTheImportantColumns) {
  constexpr int64_t kCols = 256;
  for (const Format format : {Format::kNvfp4, Format::kMxfp4, Format::kNf4, Format::kFp4, Format::kInt4}) {
    const Tensor x = random_tensor(random, DType::kFloat32, {8, kCols});
    const InputStatistics inputs = random_statistics(kCols, 0);
    const auto cost = [&](const QuantizedTensor& q) {
      const std::vector<float> values = decoded(q);
      double sum = 0;
      for (int64_t i = 0; i < x.numel(); ++i)
        sum += inputs.importance.data<float>()[i % kCols] * std::pow(values[i] - x.data<float>()[i], 2);
      return sum;
    };
    const QuantizedTensor searched = quantize(x, format, {.scale_rule = ScaleRule::kSearch});
    EXPECT_LT(cost(on_device(x, searched, inputs)), cost(searched)) << name_of(format);
  }
}

TEST_P(Calibrate, RefusesWhatItCannotRound) {
  const Tensor x = random_tensor(random, DType::kFloat32, {4, 32});
  const QuantizedTensor like = quantize(x, Format::kNf4);
  const InputStatistics inputs = random_statistics(32, 0);
  EXPECT_REFUSED("4-bit", on_device(x, quantize(x, Format::kFp8), inputs));
  EXPECT_REFUSED("`importance`", on_device(x, like, random_statistics(31, 0)));
  inputs.order.data<int32_t>()[3] = 32;
  EXPECT_REFUSED("permutation", on_device(x, like, inputs));
}

}  // namespace
}  // namespace nybble::test
