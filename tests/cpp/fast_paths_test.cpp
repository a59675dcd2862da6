// Inputs that are less tidy than most: that they keep a GPU's tensor cores and are right there, and that what
// remains slow says why.

#include "checks/turing.hpp"
#include "core/fail.hpp"
#include "ops/packing.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

constexpr std::array kNarrowTypes = {DType::kBFloat16, DType::kFloat16};
constexpr std::array kMxFormats = {Format::kMxfp4, Format::kMxfp8, Format::kMxfp8E5M2};

class FastPaths : public ProductTest {
 protected:
  struct Route {
    std::string kernel;
    std::string causes;
  };

  void SetUp() override {
    ProductTest::SetUp();
    if (!IsSkipped() && info().kernels.size() == 1) GTEST_SKIP() << "this GPU has no tensor cores";
  }

  Route route_of(const Product& product) {
    Route route;
    const Context watched{.overrides = {.chosen = &route.kernel},
                          .on_slow_path = [&](std::string_view cause) { route.causes += cause; }};
    const PackedWeight w = packed(product.w);
    const auto run = [&](const auto& x) {
      product.offsets ? grouped_linear(x, w, upload(*product.offsets), {}, {}, watched)
                      : linear(x, w, {}, {}, watched);
    };
    product.quantized_x ? run(upload(*product.quantized_x)) : run(upload(product.x));
    return route;
  }

  /// Every kernel must also be right. `cause` is a part of what must be reported, if anything may be.
  void expect_route(const Product& product, bool has_tensor_cores, std::string_view cause = {}) {
    if (is_turing(info()) && (product.quantized_x || product.x.dtype() != DType::kFloat16)) {
      has_tensor_cores = false;
      cause = "only float16";
    }
    const auto [kernel, causes] = route_of(product);
    EXPECT_EQ(kernel != "fma", has_tensor_cores) << kernel << " for " << describe(product);
    EXPECT_TRUE(cause.empty() ? causes.empty() : causes.find(cause) != std::string::npos)
        << '"' << causes << "\" for " << describe(product);
    verify(product);
  }

  void expect_fast(const Product& product) { expect_route(product, true); }

  /// Of ordinary values, but that `factor_of(row, col)` multiplies each.
  template <class FactorOf>
  QuantizedTensor weight_with(const Encoding& encoding, const Shape& shape, FactorOf factor_of) {
    const Tensor dense = random_tensor(random, DType::kFloat32, shape, 0.05F);
    for (int64_t i = 0; i < dense.numel(); ++i)
      dense.data<float>()[i] *= factor_of(i / shape.back(), i % shape.back());
    return reference_quantize(dense, encoding.format, encoding.options(random, shape));
  }

  /// In float32 and without a bias, so that small outputs cannot hide.
  Product times(const QuantizedTensor& w, DType dtype, int64_t tokens = 3) {
    return {.x = random_tensor(random, dtype, {tokens, w.shape.back()}), .w = w};
  }

  [[nodiscard]] bool has_wgmma() const { return info().kernels.front().name.starts_with("wgmma"); }

  Fit fit_of(const QuantizedTensor& w, DType dtype) { return packed(w).packing().view.hints.fit(dtype); }
};
INSTANTIATE_TEST_SUITE_P(Cuda, FastPaths, testing::Values(DeviceType::kCuda));
INSTANTIATE_TEST_SUITE_P(Hip, FastPaths, testing::Values(DeviceType::kHip));

TEST_P(FastPaths, Smoke) {
  context.allocator = dirty_allocator(0);
  expect_fast(random_product({Format::kNvfp4}, DType::kFloat32, 11, {24, 136}));
  verify(random_product({Format::kNf4}, DType::kFloat32, 3, {24, 192}));
  expect_fast({.w = random_weight(random, {Format::kMxfp4}, {24, 72}),
               .quantized_x = random_weight(random, {Format::kFp8}, {5, 72})});
  verify({.w = random_weight(random, {Format::kMxfp4}, {24, 200}),
          .quantized_x = random_weight(random, {Format::kFp8, {1, 128}}, {19, 200})});
  const auto two_odd_rows = [](int64_t row, int64_t col) {
    return row == 2 || (row == 5 && col < 32) ? 1e-12F : 1;
  };
  expect_fast(times(weight_with({Format::kMxfp4}, {8, 128}, two_odd_rows), DType::kFloat16));
}

TEST_P(FastPaths, Float32Activations) {
  for (const Encoding& encoding : plain_encodings()) {
    const FormatFacts facts = facts_of(encoding.format);
    for (const int64_t tokens : {1, 17, 90}) {
      // Weights that are usually rounded must not be here, which only NVIDIA's kernels can heed.
      const bool has_tensor_cores = !facts.rounds_weights() || GetParam() == DeviceType::kCuda;
      const bool is_slow =
          facts.rounds_weights() && (!has_tensor_cores || facts.has_code_book() || tokens > 1);
      expect_route(random_product(encoding, DType::kFloat32, tokens, {24, 128}), has_tensor_cores,
                   is_slow ? "float32" : "");
    }
  }
  Product experts = random_product({Format::kMxfp4}, DType::kFloat32, 21, {3, 24, 128});
  experts.offsets = integers_of({3, 3, 19}, DType::kInt64);
  expect_fast(experts);
}

TEST_P(FastPaths, ManyFloat32TokensBesideWeightsThatAreUsuallyRounded) {
  for (const Encoding& encoding : weight_encodings()) {
    const FormatFacts facts = facts_of(encoding.format);
    if (!facts.rounds_weights()) continue;
    const Product product = random_product(encoding, DType::kFloat32, 260, {24, 384});
    const bool has_long_blocks = packed(product.w).packing().view.quantized.block_cols % 64 == 0;
    expect_route(product, has_wgmma() && (has_long_blocks || !facts.has_code_book()), "float32");
  }
  for (const Format format : {Format::kNf4, Format::kInt4}) {
    Product experts = random_product({format}, DType::kFloat32, 260, {3, 24, 128});
    experts.offsets = integers_of({3, 3, 250}, DType::kInt64);
    expect_route(experts, has_wgmma(), "float32");
  }
}

TEST_P(FastPaths, AFewFloat32TokensBesideACodeBookTakeOneLaunch) {
  if (!has_wgmma()) GTEST_SKIP() << "other kernels take a launch for each term of the weight";
  const Route route = route_of(random_product({Format::kNf4}, DType::kFloat32, 8, {24, 128}));
  EXPECT_TRUE(route.kernel.starts_with("wgmma")) << route.kernel;
}

TEST_P(FastPaths, Float32ActivationsKeepEveryBit) {
  const Tensor identity = filled(0, DType::kFloat32, {64, 64});
  for (int64_t i = 0; i < 64; ++i) set_value(identity, i * 65, 1);
  const PackedWeight w = packed(reference_quantize(identity, Format::kMxfp4));
  const Tensor x = random_tensor(random, DType::kFloat32, {13, 64});
  for (int64_t i = 0; i < x.numel(); ++i) {
    const auto exponent = static_cast<uint32_t>(random.integer(127 - 90, 127 + 110));
    set_value(x, i, float_of((static_cast<uint32_t>(random.bits()) & 0x807FFFFF) | exponent << 23));
  }
  for_each_kernel("float32 times the identity", Splits::kOneInTurn,
                  [&](const Context& forced) { return same(linear(upload(x), w, {}, {}, forced), x); });
}

TEST_P(FastPaths, QuantizedActivationsOfEveryFormat) {
  for (const Encoding& encoding : weight_encodings()) {
    const QuantizedTensor x = random_weight(random, encoding, {random.integer(1, 20), 256});
    const FormatFacts facts = facts_of(encoding.format);
    const int64_t blocks = facts.blocking == Blocking::kRectangles ? x.scales.shape().back() : 0;
    const bool has_one_scale =
        facts.blocking == Blocking::kRectangles && (x.scales.shape().empty() || blocks == 1);
    const bool is_one_term = facts.exact_in_bfloat16 || has_one_scale;
    expect_route({.w = random_weight(random, random.pick(plain_encodings()), {24, 256}),
                  .quantized_x = x,
                  .out_dtype = random.pick(kFloatingTypes)},
                 true, is_one_term ? "" : "times the arithmetic");
  }
}

TEST_P(FastPaths, ManyTokensWithSeveralScalesTakeOneTerm) {
  if (!has_wgmma()) GTEST_SKIP() << "only wgmma scales the sums of each token";
  const PackedWeight w = packed(random_weight(random, {Format::kNvfp4}, {4096, 256}));
  std::string causes;
  const Context watched{.on_slow_path = [&](std::string_view cause) { causes += cause; }};
  linear(upload(random_weight(random, {Format::kFp8, {1, 128}}, {256, 256})), w, {}, {}, watched);
  EXPECT_EQ(causes, "");
}

TEST_P(FastPaths, BlocksOfActivationsUnderAnyScale) {
  const std::array scales = {0.0F, -3.3F, 1e-42F, 1.1e-33F, 7.7e31F, kNan};
  for (const Encoding& encoding :
       {Encoding{Format::kFp8, {1, 128}}, Encoding{Format::kFp8, {8, 64}}, Encoding{Format::kInt8, {1, 256}},
        Encoding{.format = Format::kInt4, .block_size = {1, 64}, .symmetric = false}}) {
    const int64_t cols = random.integer(300, 600);
    const Encoding weights =
        random.one_in(2) ? Encoding{Format::kFp8, {1, 32}} : random.pick(weight_encodings());
    Product product{.w = random_weight(random, weights, {24, cols}),
                    .quantized_x = random_weight(random, encoding, {random.one_in(2) ? 270 : 37, cols})};
    Tensor& own = product.quantized_x->scales;
    own = tensor_of(values_of(own), DType::kFloat32, own.shape());
    for (const float scale : scales) set_value(own, random.integer(0, own.numel() - 1), scale);
    verify(product);
  }
}

// Two tiles of rows share their tokens, and one row is odd.
TEST_P(FastPaths, BlocksOfActivationsBesideATallWeight) {
  const Product product{.w = random_weight(random, {Format::kNvfp4}, {200, 192}),
                        .quantized_x = random_weight(random, {Format::kFp8, {1, 64}}, {3, 7, 192})};
  product.w.scales.data<uint8_t>()[700] ^= E4M3::kSignBit;
  EXPECT_EQ(fit_of(product.w, DType::kBFloat16), Fit::kOddRows);
  verify(product, Splits::kAll);
}

TEST_P(FastPaths, QuantizedActivationsBesideActOrder) {
  const Encoding shuffled{.format = Format::kInt4, .block_size = BlockSize{1, 32}, .act_order = true};
  for (const Format format : {Format::kFp8, Format::kInt8, Format::kNvfp4}) {
    expect_route({.w = random_weight(random, shuffled, {24, 128}),
                  .quantized_x = random_weight(random, {format}, {300, 128})},
                 true, format == Format::kNvfp4 ? "" : "act-order");
  }
}

TEST_P(FastPaths, DeadRowsAndRowsOfVeryDifferentSize) {
  std::vector<Encoding> encodings = plain_encodings();
  encodings.push_back({Format::kFp8, {1, 64}});
  for (const Encoding& encoding : encodings) {
    for (const DType dtype : kNarrowTypes) {
      // Integer weights are rounded to float16, in which much smaller ones are subnormal.
      const int span = dtype == DType::kFloat16 && has_integer_codes(encoding.format) ? 14 : 50;
      const QuantizedTensor w = weight_with(encoding, {70, 128}, [&](int64_t row, int64_t /*col*/) {
        return row == 7 ? 0 : power_of_two(-static_cast<int>(row % span));
      });
      EXPECT_LE(fit_of(w, dtype), Fit::kRaisedRows) << describe(w);
      expect_fast(times(w, dtype));
    }
  }
}

TEST_P(FastPaths, ANanBlockNeedsNoOtherKernel) {
  for (const Encoding& encoding : plain_encodings()) {
    const QuantizedTensor w = weight_with(
        encoding, {24, 128}, [](int64_t row, int64_t col) { return row == 3 && col == 70 ? kNan : 1; });
    for (const DType dtype : kNarrowTypes) {
      EXPECT_EQ(fit_of(w, dtype), Fit::kNanRows) << describe(w);
      Product product = times(w, dtype);
      product.out_dtype = dtype;
      expect_fast(product);
    }
  }
}

TEST_P(FastPaths, AFewOddRowsAreComputedApart) {
  // Only the dead block meets anything but zeros.
  const auto dead_blocks = [](int64_t row, int64_t col) { return row % 19 == 5 && col < 32 ? 1e-12F : 1; };
  for (const Format format : kMxFormats) {
    Product product = times(weight_with({format}, {3, 24, 128}, dead_blocks), DType::kFloat16, 21);
    for (int64_t i = 32; i < product.x.numel(); i += i % 128 == 127 ? 33 : 1) set_value(product.x, i, 0);
    product.offsets = integers_of({9, 10, 20}, DType::kInt32);
    EXPECT_EQ(fit_of(product.w, DType::kFloat16), Fit::kOddRows);
    EXPECT_EQ(fit_of(product.w, DType::kBFloat16), Fit::kWhole);
    expect_fast(product);
  }
  for (const DType dtype : kFloatingTypes) {
    const Product product = random_product({Format::kNvfp4}, dtype, 10, {24, 128});
    product.w.scales.data<uint8_t>()[9] ^= E4M3::kSignBit;
    product.w.scales.data<uint8_t>()[100] = 0;
    expect_fast(product);
  }
  // Each thread takes several columns at once, and then more.
  const Product long_rows = random_product({Format::kNvfp4}, DType::kFloat16, 5, {8, 4096 + 528});
  long_rows.w.scales.data<uint8_t>()[700] ^= E4M3::kSignBit;
  EXPECT_EQ(fit_of(long_rows.w, DType::kFloat16), Fit::kOddRows);
  expect_fast(long_rows);
}

TEST_P(FastPaths, DeadColumnsInFloat16TakeTwoTerms) {
  const auto dead_columns = [](int64_t /*row*/, int64_t col) { return col < 32 ? 1e-12F : 1; };
  expect_route(times(weight_with({Format::kMxfp4}, {24, 128}, dead_columns), DType::kFloat16, 12),
               !is_turing(info()), is_turing(info()) ? "too far apart for float16" : "twice the arithmetic");
}

TEST_P(FastPaths, CodeBookRowsThatAreNotWholeBlocks) {
  for (const Encoding& encoding : {Encoding{Format::kNf4}, Encoding{Format::kNf4, {1, 32}, true},
                                   Encoding{Format::kFp4, {1, 128}, true}}) {
    for (const int64_t cols : {224, 208, 192}) {
      const Product product = random_product(encoding, random.pick(kNarrowTypes), 3, {170, cols});
      expect_fast(product);
      const PackedWeight w = packed(product.w);
      EXPECT_TRUE(same(unpack(w, context), product.w, Match::kBytes));
      EXPECT_TRUE(
          same(dequantize(w, DType::kFloat32, context), reference_dequantize(product.w, DType::kFloat32)));
    }
  }
}

// Around the counts at which the skinny kernels give each block of a tile its own columns.
TEST_P(FastPaths, VeryFewTokensAndShortBlocks) {
  for (const Encoding& encoding :
       {Encoding{Format::kNf4, {1, 32}, true}, Encoding{Format::kFp4}, Encoding{Format::kFp8, {1, 32}},
        Encoding{Format::kInt8, {1, 32}},
        Encoding{.format = Format::kInt4, .block_size = {1, 32}, .symmetric = false}}) {
    for (const int64_t tokens : {1, 2, 3, 4, 5})
      verify(
          random_product(encoding, random.pick(kNarrowTypes), tokens, {40, 64 * random.integer(1, 20) + 16}));
    Product experts = random_product(encoding, DType::kBFloat16, 4, {3, 24, 160});
    experts.offsets = integers_of({1, 1, 4}, DType::kInt32);
    verify(experts);
  }
}

TEST_P(FastPaths, NarrowFp8Blocks) {
  const bool is_nvidia = GetParam() == DeviceType::kCuda;
  for (const BlockSize blocks : {BlockSize{1, 32}, BlockSize{32, 32}}) {
    for (const DType dtype : kFloatingTypes)
      expect_route(random_product({Format::kFp8, blocks}, dtype, 5, {40, 280}), is_nvidia,
                   is_nvidia ? "" : "32 wide");
  }
}

TEST_P(FastPaths, Fp8BlocksOfZerosUnderAScaleOfZero) {
  const auto gaps = [](int64_t /*row*/, int64_t col) { return col < 128 || col / 64 == 3 ? 0.0F : 1; };
  const QuantizedTensor w = weight_with({Format::kFp8, {1, 64}}, {24, 320}, gaps);
  for (int64_t i = 0; i < w.scales.numel(); ++i) {
    if (gaps(0, i % 5 * 64) == 0) set_value(w.scales, i, 0);
  }
  expect_fast(times(w, DType::kBFloat16));
}

TEST_P(FastPaths, AScaleOfZeroCancelsAnyFp8Codes) {
  for (const BlockSize block : {BlockSize{1, 128}, BlockSize{1, 256}, BlockSize{24, 256}}) {
    Product product = times(random_weight(random, {Format::kFp8, block}, {24, 256}), DType::kBFloat16);
    set_value(product.w.scales, 0, 0);
    verify(product);
    product.activations = Activations::kFp8;
    verify(product);
  }
}

TEST_P(FastPaths, WhatRemainsSlowNamesItsCause) {
  expect_route(random_product({Format::kNf4}, DType::kBFloat16, 2, {8, 72}), false, "72 columns");
  expect_route(random_product({Format::kFp8, {1, 24}}, DType::kBFloat16, 2, {8, 72}), false, "24 wide");
  expect_route(random_product({Format::kNf4, {1, 32}}, DType::kFloat32, 2, {8, 64}), false, "float32");
  const Product negative = random_product({Format::kNvfp4}, DType::kBFloat16, 2, {24, 64});
  fill_bytes(negative.w.scales, 0xB8);
  expect_route(negative, false, "scales that are invalid");
}

}  // namespace
}  // namespace nybble::test
