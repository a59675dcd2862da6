// FP4 x FP4. Where the device has an opt-in kernel for it, these tests name that kernel.

#include <algorithm>

#include "support/product.hpp"

namespace nybble::test {
namespace {

constexpr std::array kFormats = {Format::kNvfp4, Format::kMxfp4};

class Fp4ByFp4 : public ProductTest {
 protected:
  Product product_of(const Encoding& encoding, int64_t tokens, const Shape& w_shape) {
    return random_fp4_product(random, encoding, tokens, w_shape);
  }

  void check(const Product& product, Layouts layouts = {}) { verify(product, Splits::kNone, layouts); }
};
NYBBLE_ON_EVERY_DEVICE(Fp4ByFp4);

TEST_P(Fp4ByFp4, OddScalesReachOnlyTheirOutputs) {
  for (const Encoding& encoding : fp4_encodings()) {
    const Product product = product_of(encoding, 9, {10, 72});
    Product odd_weight = with_odd_scales(random, product_of(encoding, 9, {10, 72}));
    Product odd_x = odd_weight;
    odd_weight.quantized_x = product.quantized_x;
    odd_x.w = product.w;
    check(odd_weight);
    check(odd_x);
  }
}

class NativeFp4 : public Fp4ByFp4 {
 protected:
  void SetUp() override {
    Fp4ByFp4::SetUp();
    if (IsSkipped()) return;
    const auto found = std::ranges::find(info().kernels, true, &KernelInfo::is_opt_in);
    if (found == info().kernels.end()) GTEST_SKIP() << "needs a Blackwell GPU";
    native = found->name;
  }

  bool runs_natively(Format x_format, int64_t tokens, std::string_view kernel) {
    Product product = product_of({Format::kNvfp4}, tokens, {384, 256});
    product.quantized_x = random_weight(random, {x_format}, {tokens, 256});
    const PackedWeight w = packed(product.w);
    std::string chosen;
    const Context watched{.allocator = context.allocator, .overrides = {.kernel = kernel, .chosen = &chosen}};
    const Placed out = poisoned(product.out_dtype, product.out_shape());
    linear(upload(*product.quantized_x), w, upload(product.bias), {.out = out.view}, watched);
    EXPECT_TRUE(Expected(product).admits(out.read()));
    return chosen == native;
  }

  std::string_view native;
};
INSTANTIATE_TEST_SUITE_P(Cuda, NativeFp4, testing::Values(DeviceType::kCuda));

TEST_P(NativeFp4, RunsOnlyAfterOptingIn) {
  const std::string value = setting("NYBBLE_BLACKWELL_FP4", "0");
  if (value != "0" && value != "1") {
    EXPECT_REFUSED("NYBBLE_BLACKWELL_FP4", runs_natively(Format::kNvfp4, 65, ""));
    return;
  }
  EXPECT_EQ(runs_natively(Format::kNvfp4, 65, ""), value == "1");
  EXPECT_FALSE(runs_natively(Format::kNvfp4, 64, ""));
  EXPECT_FALSE(runs_natively(Format::kNvfp4, 65, "mma"));
  EXPECT_THROW(runs_natively(Format::kMxfp4, 65, native), detail::KernelDeclined);
  EXPECT_TRUE(runs_natively(Format::kNvfp4, 1, native));
}

TEST_P(NativeFp4, EveryPairOfEncodings) {
  for (const Encoding& of_w : fp4_encodings()) {
    for (const Encoding& of_x : fp4_encodings()) {
      if (of_w.format != of_x.format) continue;
      Product product = product_of(of_w, 0, {18, 80});
      product.quantized_x = random_weight(random, of_x, {2, 5, 80});
      check(product);
    }
  }
}

TEST_P(NativeFp4, EveryOutputTypeAndLayout) {
  for (const DType dtype : kFloatingTypes) {
    for (const Layout layout : kLayouts) {
      Product product = product_of({random.pick(kFormats)}, 19, {34, 96});
      product.out_dtype = dtype;
      check(product, {.x = random.pick(kLayouts), .out = layout});
    }
  }
}

TEST_P(NativeFp4, RaggedShapes) {
  const std::array<int64_t, 7> lines = {1, 15, 64, 127, 128, 129, 258};
  for (const int64_t cols : {1, 15, 17, 33, 64, 232, 255, 256, 257, 528}) {
    for (const Format format : kFormats)
      check(product_of({format}, random.pick(lines), {random.pick(lines), cols}));
  }
}

TEST_P(NativeFp4, PaddingIsNeverRead) {
  for (const Format format : kFormats) {
    Product product = product_of({format}, 0, {5, 40});
    QuantizedTensor x =
        random_weight(random, {.format = format, .scale_layout = ScaleLayout::kSwizzled}, {3, 40});
    // No random scale is 0, so these are the padding.
    std::replace(x.scales.data<uint8_t>(), x.scales.data<uint8_t>() + x.scales.nbytes(), uint8_t{0}, kPoison);
    product.quantized_x = x;
    check(product);
  }
}

TEST_P(NativeFp4, EveryScaleIsExact) {
  for (const Format format : kFormats) {
    // One product of two codes in each output, so the tolerance leaves no room for a neighbouring scale.
    Product product = product_of({format}, 0, {255, 1});
    product.quantized_x = random_weight(random, {format}, {3, 1}, {-3, -2});
    product.bias.reset();
    product.out_dtype = DType::kFloat32;
    fill_bytes(product.w.codes, 0x01);
    for (int row = 0; row < 255; ++row)
      product.w.scales.data<uint8_t>()[row] =
          static_cast<uint8_t>(format == Format::kMxfp4 ? row : row % 126 + 1);
    check(product);
  }
}

// With few multiprocessors, as the simulator can have, each block also takes several items.
TEST_P(NativeFp4, SeveralLapsOfEveryRing) {
  for (const Format format : kFormats) {
    check(product_of({format}, 20, {24, 256 * 19}));
    check(product_of({format}, 130, {128 * 4 + 2, 256 + 32}));
  }
}

TEST_P(NativeFp4, MoreRowsThanABand) { check(product_of({Format::kNvfp4}, 129, {128 * 17 + 6, 16})); }

TEST_P(NativeFp4, OtherProblemsStillWork) {
  Product experts = random_product({Format::kNvfp4}, DType::kBFloat16, 12, {2, 16, 64});
  experts.offsets = integers_of({5, 11}, DType::kInt32);
  check(experts);
  experts.quantized_x = random_weight(random, {Format::kNvfp4}, {12, 64});
  check(experts);
  for (const Shape& shape : {Shape{16, 0}, Shape{0, 64}}) check(product_of({Format::kMxfp4}, 3, shape));
}

TEST_P(NativeFp4, RepeatsBitForBitWhateverTheOtherTokens) {
  const Product product = product_of({Format::kMxfp4}, 0, {40, 600});
  QuantizedTensor x = upload(random_weight(random, {Format::kMxfp4}, {140, 600}));
  const PackedWeight w = packed(product.w);
  context.overrides.kernel = native;
  const auto multiply = [&] { return linear(x, w, {}, {.out_dtype = DType::kFloat32}, context); };
  const Tensor all = multiply();
  x.shape[0] = 7;
  x.codes = slice(x.codes, 130, 137);
  x.scales = slice(x.scales, 130, 137);
  EXPECT_TRUE(same(multiply(), slice(all, 130, 137)));
}

}  // namespace
}  // namespace nybble::test
