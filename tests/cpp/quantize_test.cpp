#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "ops/parts.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

class Quantize : public DeviceTest {
 protected:
  /// Compares `quantize`, or with `up` `silu_mul_quantize`, and then `dequantize` with the reference.
  void verify(const Tensor& x, const Encoding& encoding, Layout layout = Layout::kContiguous,
              const Tensor* up = nullptr) {
    const QuantizeOptions options = encoding.options(random, x.shape());
    const QuantizedTensor wanted = reference_quantize(x, encoding.format, options, up);
    const std::string details = text("{}, {}, rule {}, to {}", describe(x), describe(layout),
                                     name_of(encoding.rule), describe(wanted));
    const std::string format(name_of(encoding.format));
    check_once((up != nullptr ? "silu_mul_quantize " : "quantize ") + format, details, [&] {
      const Tensor input = place(x, layout).view;
      return same(up != nullptr
                      ? silu_mul_quantize(input, upload(*up), encoding.format, upload(options), context)
                      : quantize(input, encoding.format, upload(options), context),
                  wanted);
    });
    check_once("dequantize " + format, details, [&] {
      const Placed out = poisoned(x.dtype(), x.shape(), layout);
      dequantize(upload(wanted, layout), out.view, context);
      return same(out.read(), reference_dequantize(wanted, x.dtype()));
    });
  }

  /// Of a row that starts with `values` and is otherwise zero.
  QuantizedTensor quantize_row(std::vector<float> values, int64_t length, Format format,
                               const QuantizeOptions& options = {}) {
    values.resize(length);
    return quantize(upload(tensor_of(values, DType::kFloat32, {1, length})), format, upload(options),
                    context);
  }

  std::vector<float> round_trip(const Tensor& x, const Encoding& encoding) {
    const QuantizeOptions options = upload(encoding.options(random, x.shape()));
    return values_of(
        dequantize(quantize(upload(x), encoding.format, options, context), DType::kFloat32).to({}));
  }
};
NYBBLE_ON_EVERY_DEVICE(Quantize);

testing::AssertionResult starts_with(const Tensor& bytes, const std::vector<uint8_t>& wanted) {
  return same(viewed_as(bytes, DType::kUInt8, {std::ssize(wanted)}), bytes_of(wanted, {std::ssize(wanted)}));
}

TEST_P(Quantize, Smoke) {
  context.allocator = dirty_allocator(0);
  const Tensor whole = awkward_tensor(random, DType::kBFloat16, {9, 512});
  const Tensor ragged = awkward_tensor(random, DType::kFloat32, {7, 75});
  for (const Encoding& encoding : std::vector<Encoding>{{Format::kNvfp4},
                                                        {Format::kMxfp8},
                                                        {.format = Format::kNf4, .double_quant = true},
                                                        {Format::kFp8, {128, 128}},
                                                        {Format::kDynamic8},
                                                        {.format = Format::kInt4, .symmetric = false},
                                                        {Format::kInt8}}) {
    verify(whole, encoding, Layout::kContiguous, &whole);
    verify(whole, encoding);
    verify(ragged, encoding, Layout::kTransposed);
  }
}

TEST_P(Quantize, Nvfp4TiesGoToEvenWithTheLowNibbleFirst) {
  const QuantizedTensor q = quantize_row({0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -6}, 32, Format::kNvfp4,
                                         {.global_scale = filled(1, DType::kFloat32, {})});
  EXPECT_TRUE(starts_with(q.codes, {0x20, 0x42, 0x64, 0xF6, 0}));
  EXPECT_TRUE(starts_with(q.scales, {0x38, 0x38}));
}

TEST_P(Quantize, Nvfp4MapsTheLargestMagnitudeTo6Times448) {
  const QuantizedTensor q = quantize_row({-1344, 448}, 16, Format::kNvfp4);
  EXPECT_TRUE(same(q.global_scale.value_or(Tensor()), filled(0.5, DType::kFloat32, {})));
  EXPECT_TRUE(starts_with(q.scales, {0x7E}));
  EXPECT_TRUE(starts_with(q.codes, {0x4F}));
}

TEST_P(Quantize, MxRulesRoundTheExponentAsNamed) {
  const auto scales = [&](ScaleRule rule) {
    std::vector<float> values(128);
    for (int block = 0; block < 4; ++block) values.at(32 * block) = static_cast<float>(4 + block);
    values[64] = 6.5;
    return quantize_row(values, 160, Format::kMxfp4, {.scale_rule = rule}).scales;
  };
  EXPECT_TRUE(starts_with(scales(ScaleRule::kFloor), {127, 127, 127, 127, 0}));  // 4, 5, 6.5, 7, 0
  EXPECT_TRUE(starts_with(scales(ScaleRule::kEven), {127, 127, 127, 128, 0}));
  EXPECT_TRUE(starts_with(scales(ScaleRule::kRceil), {127, 127, 128, 128, 0}));
  EXPECT_TRUE(starts_with(scales(ScaleRule::kCeil), {127, 128, 128, 128, 0}));
}

TEST_P(Quantize, CodeBooksPutTheHighNibbleFirstAndPadWithZero) {
  const QuantizedTensor nf4 = quantize_row({-2, 2, 0.9}, 3, Format::kNf4);
  EXPECT_TRUE(starts_with(nf4.codes, {0x0F, 0xC7}));
  EXPECT_TRUE(same(nf4.scales, filled(2, DType::kFloat32, {1})));
  EXPECT_TRUE(starts_with(quantize_row({-12, 8, 3}, 3, Format::kFp4).codes, {0xB2, 0x70}));
}

TEST_P(Quantize, Fp8MapsTheLargestMagnitudeTo448) {
  const QuantizedTensor q = quantize_row({896, -2, 34}, 3, Format::kFp8);
  EXPECT_TRUE(starts_with(q.codes, {0x7E, 0xB8, 0x58}));
  EXPECT_TRUE(same(q.scales, filled(2, DType::kFloat32, {1})));
}

TEST_P(Quantize, Int4IsOffsetBy8WithTheLowNibbleFirst) {
  const QuantizedTensor q = quantize_row({15, -15, 3, 5, -1}, 5, Format::kInt4);
  EXPECT_TRUE(starts_with(q.codes, {0x0F, 0xAA, 0x08}));
  EXPECT_TRUE(same(q.scales, filled(2, DType::kFloat32, {1})));
  const QuantizedTensor shifted = quantize_row({-6, 24, 2}, 4, Format::kInt4, {.symmetric = false});
  EXPECT_TRUE(starts_with(shifted.codes, {0xF0, 0x34}));
  EXPECT_TRUE(starts_with(shifted.zero_points.value_or(Tensor()), {3}));
}

TEST_P(Quantize, Int8IsSigned) {
  EXPECT_TRUE(starts_with(quantize_row({255, -255, -2}, 4, Format::kInt8).codes, {0x7F, 0x80, 0xFF, 0}));
  const QuantizedTensor shifted = quantize_row({-10, 245}, 3, Format::kInt8, {.symmetric = false});
  EXPECT_TRUE(starts_with(shifted.codes, {0x80, 0x7F, 0x8A}));
  EXPECT_TRUE(starts_with(shifted.zero_points.value_or(Tensor()), {0x8A}));
}

TEST_P(Quantize, EveryEncodingAndType) {
  for (const Encoding& encoding : all_encodings()) {
    for (const DType dtype : kFloatingTypes) verify(awkward_tensor(random, dtype, {2, 13, 640}), encoding);
  }
}

TEST_P(Quantize, RandomShapesAndLayouts) {
  for (int trial = 0; trial < 250; ++trial) {
    const int64_t unit = random.pick(std::array<int64_t, 4>{1, 8, 16, 64});
    Shape shape = {unit * random.integer(1, 320 / unit)};
    if (!random.one_in(8)) shape.insert(shape.begin(), random.integer(1, random.one_in(5) ? 140 : 12));
    if (random.one_in(4)) shape.insert(shape.begin(), random.integer(1, 3));
    const Tensor x = awkward_tensor(random, random.pick(kFloatingTypes), shape);
    const Layout layout = random.pick(kLayouts);
    verify(x, random.pick(all_encodings()), layout);
  }
}

TEST_P(Quantize, MillionsOfElements) {
  const Tensor x = awkward_tensor(random, DType::kBFloat16, {515, 4096});
  verify(x, {Format::kNvfp4});
  verify(x, {.format = Format::kNf4, .double_quant = true});
  verify(slice(x, 0, 130), {Format::kFp8, {BlockSize::kWhole, BlockSize::kWhole}});
  verify(slice(x, 0, 40), {.format = Format::kInt4,
                           .block_size = {BlockSize::kWhole, BlockSize::kWhole},
                           .rule = ScaleRule::kSearch,
                           .symmetric = false});
}

TEST_P(Quantize, Fp8RowsAroundWhatATeamHolds) {
  for (const int64_t cols : {16384, 16400, 28672, 32768, 32784})
    verify(awkward_tensor(random, random.pick(kFloatingTypes), {3, cols}), {Format::kFp8});
}

TEST_P(Quantize, MoreRowsThanAGridAxisHolds) {
  const Tensor x = awkward_tensor(random, DType::kFloat16, {66000, 4});
  verify(x, {Format::kNvfp4}, Layout::kOddStride);
  verify(x, {Format::kFp8});
}

TEST_P(Quantize, EveryBFloat16Value) {
  const Tensor x = Tensor::empty(DType::kBFloat16, {256, 256});
  for (int bits = 0; bits < 65536; ++bits) x.data<uint16_t>()[bits] = static_cast<uint16_t>(bits);
  for (const Encoding& encoding : plain_encodings()) {
    verify(x, encoding);
    verify(viewed_as(x, DType::kFloat16, x.shape()), encoding);
  }
}

TEST_P(Quantize, SiluMul) {
  for (const Encoding& encoding : all_encodings()) {
    const DType dtype = random.pick(kFloatingTypes);
    const Shape shape = {random.integer(1, 20), random.one_in(3) ? 75 : 384};
    const Tensor up = random_tensor(random, dtype, shape, 4);
    const Layout layout = random.one_in(2) ? Layout::kPadded : random.pick(kLayouts);
    verify(awkward_tensor(random, dtype, shape), encoding, layout, &up);
  }
}

TEST_P(Quantize, EmptyAxes) {
  for (const Encoding& encoding : all_encodings()) {
    for (const Shape& shape : std::vector<Shape>{{0, 64}, {4, 0}, {0, 2, 32}}) {
      const QuantizeOptions options = upload(encoding.options(random, shape));
      const QuantizedTensor q =
          quantize(poisoned(DType::kFloat16, shape).view, encoding.format, options, context);
      EXPECT_EQ(dequantize(q, DType::kFloat32, context).shape(), shape) << describe(q);
    }
  }
}

TEST_P(Quantize, ZerosStayZero) {
  const Tensor x = random_tensor(random, DType::kBFloat16, {3, 4, 128});
  fill_bytes(slice(x, 1, 2), 0);
  for (const Encoding& encoding : all_encodings()) {
    SCOPED_TRACE(name_of(encoding.format));
    const std::vector<float> values = round_trip(x, encoding);
    EXPECT_EQ(std::count(values.begin() + 512, values.begin() + 1024, 0.0F), 512);
    EXPECT_EQ(std::ranges::count(round_trip(slice(x, 1, 2), encoding), 0.0F), 512);
  }
  EXPECT_TRUE(same(quantize_row({}, 16, Format::kNvfp4).global_scale.value_or(Tensor()),
                   filled(1, DType::kFloat32, {})));
}

TEST_P(Quantize, NanAndInfinitySpoilOnlyTheirBlock) {
  constexpr int64_t kSpoiled = 4096 * 2 + 300;
  const std::vector<std::pair<Encoding, int64_t>> block_lengths = {
      {{Format::kNvfp4}, 16},      {{Format::kMxfp4}, 32},
      {{Format::kMxfp8}, 32},      {{Format::kMxfp8E5M2}, 32},
      {{Format::kFp4}, 64},        {{.format = Format::kNf4, .double_quant = true}, 64},
      {{Format::kFp8}, 512},       {{Format::kFp8, {BlockSize::kWhole, BlockSize::kWhole}}, 1},
      {{Format::kDynamic8}, 4096}, {{.format = Format::kInt4, .symmetric = false}, 128},
      {{Format::kInt8}, 512}};
  for (const auto& [encoding, length] : block_lengths) {
    for (const float bad : {kNan, -kInfinity}) {
      const Tensor x = random_tensor(random, DType::kBFloat16, {40, 512});
      const std::vector<float> clean = values_of(x);
      set_value(x, kSpoiled, bad);
      verify(x, encoding);
      const std::vector<float> values = round_trip(x, encoding);
      for (int64_t i = 0; i < x.numel(); ++i) {
        const bool fits =
            i / length == kSpoiled / length ? std::isnan(values[i]) : std::abs(values[i] - clean[i]) < 0.3F;
        ASSERT_TRUE(fits) << name_of(encoding.format) << " at " << i << ": " << values[i];
      }
    }
  }
}

TEST_P(Quantize, OverwritesOut) {
  for (const Encoding& encoding : weight_encodings()) {
    const Tensor x = awkward_tensor(random, DType::kBFloat16, {6, 192});
    QuantizeOptions options = encoding.options(random, x.shape());
    const QuantizedTensor wanted = reference_quantize(x, encoding.format, options);
    QuantizedTensor out = wanted;
    for_each_part(out, [&](std::string_view, Tensor& part) {
      part = poisoned(part.dtype(), part.shape(), Layout::kOffset).view;
    });
    options.out = out;
    quantize(upload(x), encoding.format, upload(options), context);
    EXPECT_TRUE(same(out, wanted));
  }
}

}  // namespace
}  // namespace nybble::test
