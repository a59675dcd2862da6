#include "ops/gradients.hpp"

#include <cmath>
#include <numeric>

#include "checks/turing.hpp"
#include "core/fail.hpp"
#include "ops/packing.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

class Gradients : public DeviceTest {
 protected:
  /// Expert i has `counts[i]` tokens, and `tail` more belong to none. Returns the kernel that was chosen.
  std::string verify(const QuantizedTensor& q, DType dtype, std::vector<int64_t> counts, int64_t tail = 0,
                     Layout layout = Layout::kContiguous, const PackedWeight* packed = nullptr) {
    std::partial_sum(counts.begin(), counts.end(), counts.begin());
    const Tensor gradient = random_tensor(random, dtype, {counts.back() + tail, q.shape[1]});
    const Tensor offsets = integers_of(counts, random.one_in(2) ? DType::kInt32 : DType::kInt64);
    std::string chosen;
    Context watched = context;
    watched.overrides.chosen = &chosen;
    const Tensor found = grouped_input_gradient(place(gradient, layout).view,
                                                packed != nullptr ? *packed : pack(upload(q), context),
                                                upload(offsets), watched);
    EXPECT_TRUE(is_gradient(found.to({}), gradient, q, counts)) << describe(q) << ' ' << describe(gradient);
    return chosen;
  }

 private:
  /// Each weight may be rounded three times to the gradients' type, and the float32 sum once more.
  static testing::AssertionResult is_gradient(const Tensor& result, const Tensor& gradient,
                                              const QuantizedTensor& q, const std::vector<int64_t>& ends) {
    const std::vector<float> w = values_of(reference_dequantize(q, DType::kFloat32));
    const std::vector<float> dy = values_of(gradient);
    const std::vector<float> found = values_of(result);
    const int64_t rows = q.shape[1];
    const int64_t cols = q.shape[2];
    const double rounding = std::ldexp(1, -mantissa_bits(gradient.dtype()) - 1);
    const double least = gradient.dtype() == DType::kFloat16 ? 0x1p-24 : 0;
    for (int64_t i = 0; i < std::ssize(found); ++i) {
      const int64_t token = i / cols;
      const int64_t expert = std::ranges::upper_bound(ends, token) - ends.begin();
      double sum = 0;
      double magnitude = 0;
      for (int64_t row = 0; row < rows && expert < std::ssize(ends); ++row) {
        const double term = double{dy[token * rows + row]} * w[(expert * rows + row) * cols + i % cols];
        sum += term;
        magnitude += std::abs(term);
      }
      const auto terms = static_cast<double>(rows + 1);
      const double bound =
          magnitude * (3 * rounding + terms * 0x1p-23) + std::abs(sum) * rounding + terms * least;
      if (std::isnan(sum) ? !std::isnan(found[i]) : !(std::abs(found[i] - sum) <= bound))
        return testing::AssertionFailure() << text("[{}, {}] is {}, not {}", token, i % cols, found[i], sum);
    }
    return testing::AssertionSuccess();
  }
};
NYBBLE_ON_EVERY_DEVICE(Gradients);

/// The CPU decodes each expert's rows instead.
#define NYBBLE_ONLY_ON_GPUS() \
  if (GetParam() == DeviceType::kCpu) GTEST_SKIP() << "a GPU's kernel"

TEST_P(Gradients, RowsAreThoseOfTheWholeWeight) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const int64_t cols : {75, 640}) {
      const QuantizedTensor q = random_weight(random, encoding, {2, 136, cols});
      const PackedWeight w = pack(upload(q), context);
      const DType dtype = random.pick(kFloatingTypes);
      const Tensor whole = viewed_as(reference_dequantize(q, dtype), dtype, {2 * 136, cols});
      for (const auto& [matrix, begin, end] :
           {RowRange{0, 0, 64}, RowRange{1, 64, 136}, RowRange{1, 136, 136}}) {
        EXPECT_TRUE(same(dequantize_rows(w, {matrix, begin, end}, dtype, context),
                         slice(whole, matrix * 136 + begin, matrix * 136 + end)))
            << describe(q);
      }
      EXPECT_REFUSED("multiples of 64", dequantize_rows(w, {0, 0, 65}, dtype, context));
    }
  }
}

TEST_P(Gradients, RowsAreLookedUpInAnyOrder) {
  const std::vector<int64_t> index = {134, 0, 65, 65, 62};
  for (const Encoding& encoding : weight_encodings()) {
    for (const int64_t cols : {75, 640}) {
      const QuantizedTensor q = random_weight(random, encoding, {135, cols});
      const PackedWeight w = pack(upload(q), context);
      const DType dtype = random.pick(kFloatingTypes);
      const auto look_up = [&](const std::vector<int64_t>& rows) {
        return look_up_rows(w, upload(integers_of(rows, DType::kInt64)), dtype, context).to({}, context);
      };
      const Tensor whole = reference_dequantize(q, dtype);
      const Tensor rows = look_up(index);
      for (int64_t i = 0; i < std::ssize(index); ++i)
        EXPECT_TRUE(same(slice(rows, i, i + 1), slice(whole, index[i], index[i] + 1))) << describe(q);
      for (const int64_t absent : {-1, 135}) {
        if (GetParam() == DeviceType::kCpu) {
          EXPECT_REFUSED("out of range", look_up({absent}));
        } else {
          EXPECT_TRUE(std::isnan(load_float(look_up({absent}).data(), dtype, cols - 1))) << describe(q);
        }
      }
    }
  }
}

TEST_P(Gradients, Smoke) {
  NYBBLE_ONLY_ON_GPUS();
  for (const Format format : {Format::kMxfp4, Format::kNf4, Format::kInt8}) {
    const std::string kernel =
        verify(random_weight(random, {format}, {3, 200, 128}), usual_type(info()), {3, 0, 9}, 2);
    EXPECT_EQ(kernel, GetParam() == DeviceType::kCuda ? "mma" : info().kernels.size() > 1 ? "matrix" : "fma");
  }
}

TEST_P(Gradients, EveryWayToStoreAWeight) {
  NYBBLE_ONLY_ON_GPUS();
  for (const Encoding& encoding : weight_encodings()) {
    for (const DType dtype : kFloatingTypes) {
      if (is_sampled()) verify(random_weight(random, encoding, {3, 136, 384}), dtype, {5, 0, 2});
    }
  }
}

TEST_P(Gradients, GlobalScaleOfEachExpertOrRow) {
  NYBBLE_ONLY_ON_GPUS();
  for (const GlobalScale kind : {GlobalScale::kPerMatrix, GlobalScale::kPerRow}) {
    for (const bool divides : {false, true}) {
      const Encoding encoding{.format = Format::kNvfp4, .global_scale = kind, .divides = divides};
      verify(random_weight(random, encoding, {2, 72, 64}), usual_type(info()), {2, 9});
    }
  }
}

TEST_P(Gradients, EveryCountOfTokens) {
  NYBBLE_ONLY_ON_GPUS();
  verify(random_weight(random, {}, {7, 16, 48}), usual_type(info()), {32, 33, 64, 65, 128, 129, 300}, 150);
  std::vector<int64_t> counts(150);
  for (int64_t& count : counts) count = random.one_in(9) ? 2 : 0;
  verify(random_weight(random, {}, {150, 8, 32}), DType::kFloat16, counts);
}

TEST_P(Gradients, AnyShapeAndLayout) {
  NYBBLE_ONLY_ON_GPUS();
  for (const Layout layout : kLayouts) {
    for (const int64_t unit : {1, 8}) {
      const Shape shape{2, unit * random.integer(1, 200 / unit), unit * random.integer(1, 300 / unit)};
      verify(random_weight(random, random.pick(plain_encodings()), shape), DType::kBFloat16, {3, 2}, 1,
             layout);
    }
  }
  verify(random_weight(random, {}, {2, 0, 64}), DType::kBFloat16, {3, 2});
  verify(random_weight(random, {}, {2, 8, 0}), DType::kBFloat16, {3, 2});
}

TEST_P(Gradients, ANanScaleSpoilsOnlyItsColumns) {
  NYBBLE_ONLY_ON_GPUS();
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    const QuantizedTensor q = random_weight(random, {format}, {2, 8, 128});
    q.scales.data<uint8_t>()[5] = format == Format::kNvfp4 ? E4M3::kNanCode : E8M0::kNanCode;
    verify(q, DType::kBFloat16, {3, 2}, 1);
  }
}

TEST_P(Gradients, RowsOfVeryDifferentSize) {
  NYBBLE_ONLY_ON_GPUS();
  const QuantizedTensor q = random_weight(random, {Format::kMxfp4}, {2, 8, 128});
  for (int64_t i = 0; i < q.scales.numel(); ++i) q.scales.data<uint8_t>()[i] -= i / 4 % 3 * 30;
  ASSERT_EQ(pack(upload(q), context).packing().view.hints.in_bfloat16, Fit::kRaisedRows);
  verify(q, DType::kBFloat16, {3, 2}, 1);
}

TEST_P(Gradients, FollowAWeightThatWasOverwrittenUnderAGraph) {
  NYBBLE_ONLY_ON_GPUS();
  const QuantizedTensor wide = random_weight(random, {Format::kMxfp4}, {2, 8, 128}, {.low = -40});
  const PackedWeight w = pack(upload(wide), context);
  ASSERT_GT(w.packing().view.hints.in_float16, Fit::kRaisedRows);
  const PackedWeight with_old_hints = detail::assemble(w.packing().parts, {}, w.packing().storage);
  verify(wide, DType::kFloat16, {3, 2}, 1, Layout::kContiguous, &with_old_hints);
}

TEST_P(Gradients, BadOffsetsFillTheResultWithNan) {
  NYBBLE_ONLY_ON_GPUS();
  const PackedWeight w = pack(upload(random_weight(random, {}, {2, 8, 64})), context);
  for (const DType dtype : kFloatingTypes) {
    for (const std::vector<int64_t>& ends : {std::vector<int64_t>{4, 2}, {-1, 5}, {2, 6}}) {
      const Tensor found = grouped_input_gradient(upload(filled(1, dtype, {5, 8})), w,
                                                  upload(integers_of(ends, DType::kInt32)), context);
      EXPECT_TRUE(same(found, filled(kNan, dtype, {5, 64})));
    }
  }
}

}  // namespace
}  // namespace nybble::test
