// Multiplies whose activations may be rounded to 8 bits. ProductTest holds a kernel that rounds to the
// arithmetic that it is meant to do, and any other to the exact product.

#include <cmath>

#include "core/fail.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

struct Pair {
  Encoding weights;
  Activations activations;
};

std::vector<Pair> every_pair() {
  std::vector<Pair> pairs;
  for (const Encoding& encoding : std::vector<Encoding>{{Format::kNvfp4},
                                                        {Format::kMxfp4},
                                                        {Format::kFp8},
                                                        {Format::kFp8, {128, 128}},
                                                        {Format::kInt4},
                                                        {.format = Format::kInt4, .symmetric = false}})
    pairs.push_back({encoding, Activations::kFp8});
  for (const Encoding& encoding : std::vector<Encoding>{{Format::kInt4},
                                                        {.format = Format::kInt4, .symmetric = false},
                                                        {Format::kInt8},
                                                        {Format::kInt8, {1, 128}}})
    pairs.push_back({encoding, Activations::kInt8});
  return pairs;
}

class Rounding : public ProductTest {
 protected:
  Product product_of(const Pair& pair, int64_t tokens, const Shape& w_shape) {
    Product product =
        random_product(pair.weights, random.one_in(2) ? DType::kBFloat16 : DType::kFloat16, tokens, w_shape);
    product.activations = pair.activations;
    return product;
  }

  std::string kernel_for(const Product& product) {
    std::string chosen;
    linear(upload(product.x), packed(product.w), {}, {.activations = product.activations},
           {.overrides = {.chosen = &chosen}});
    return chosen;
  }

  /// Holds every kernel to the bound that the documentation states, against the exact product.
  void verify_bound(const Product& product) {
    const std::vector<float> x = values_of(product.x);
    const std::vector<float> w = values_of(reference_dequantize(product.w, DType::kFloat32));
    const int64_t cols = product.w.shape[1];
    const int64_t rows = product.w.shape[0];
    const bool is_fp8 = product.activations == Activations::kFp8;
    const double of_terms = !is_fp8 ? 0x1p-16 : product.w.format == Format::kNvfp4 ? 0.13 : 0.08;
    const double of_largest = is_fp8 ? 0x1p-18 : 1.0 / 253;
    const PackedWeight weight = packed(product.w);
    const Tensor input = upload(product.x);
    for_each_kernel(
        describe(product), Splits::kNone,
        [&](const Context& forced) {
          const std::vector<float> y =
              values_of(linear(input, weight, {},
                               {.out_dtype = DType::kFloat32, .activations = product.activations}, forced)
                            .to({}));
          for (int64_t i = 0; i < std::ssize(y); ++i) {
            double exact = 0, terms = 0, weights = 0, largest = 0;
            for (int64_t k = 0; k < cols; ++k) {
              const double a = x[i / rows * cols + k];
              const double b = w[i % rows * cols + k];
              exact += a * b;
              terms += std::abs(a * b);
              weights += std::abs(b);
              largest = std::fmax(largest, std::abs(a));
            }
            const double bound = of_terms * terms + of_largest * largest * weights;
            if (!(std::abs(y[i] - exact) <= bound))
              return testing::AssertionFailure() << y[i] << " should be within " << bound << " of " << exact;
          }
          return testing::AssertionSuccess();
        },
        product.activations);
  }
};
NYBBLE_ON_EVERY_DEVICE(Rounding);

TEST_P(Rounding, Smoke) {
  context.allocator = dirty_allocator(0);
  verify(product_of({{Format::kNvfp4}, Activations::kFp8}, 140, {136, 320}));
  verify(product_of({{.format = Format::kInt4, .symmetric = false}, Activations::kInt8}, 37, {40, 384}));
}

TEST_P(Rounding, EveryPair) {
  for (const Pair& pair : every_pair()) verify(product_of(pair, random.integer(1, 270), {136, 640}));
}

TEST_P(Rounding, EveryWidthOfATile) {
  for (int64_t tokens = 31; tokens < 300; tokens += 32)
    verify(product_of(random.pick(every_pair()), tokens + random.integer(0, 2), {256, 256}));
}

TEST_P(Rounding, EveryWayToStoreAWeight) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const Activations activations : {Activations::kFp8, Activations::kInt8})
      verify(product_of({encoding, activations}, 35, {72, 512}), Splits::kNone);
  }
}

TEST_P(Rounding, ShapesThatNeedPadding) {
  for (const Shape& shape : std::vector<Shape>{{130, 192}, {48, 232}, {64, 72}, {1, 1}, {257, 7}, {3, 129}}) {
    for (const Pair& pair : every_pair())
      verify(product_of(pair, random.integer(1, 50), shape), {random.pick(kLayouts), random.pick(kLayouts)});
  }
}

TEST_P(Rounding, ManyLapsOfThePipeline) {
  for (const Pair& pair : every_pair())
    verify(product_of(pair, random.integer(100, 300), {256, 4160}), Splits::kAll);
  verify(product_of({{Format::kInt8}, Activations::kInt8}, 3, {8, 140032}), Splits::kNone);
}

TEST_P(Rounding, MoreTilesThanMultiprocessors) {
  for (const Pair& pair : every_pair()) verify(product_of(pair, 530, {128 * 46, 384}), Splits::kAll);
}

TEST_P(Rounding, Experts) {
  for (const Pair& pair : every_pair()) {
    Product product = product_of(pair, 200, {4, 136, 256});
    product.offsets = integers_of({150, 150, 151, 190}, DType::kInt32);
    verify(product);
  }
}

TEST_P(Rounding, EachWeightEntersByItself) {
  for (const Pair& pair : every_pair()) {
    Product product = product_of(pair, 0, {16, 192});
    product.x = filled(0, product.x.dtype(), {192, 192});
    for (int64_t k = 0; k < 192; ++k) set_value(product.x, k * 193, 1);
    product.out_dtype = DType::kFloat32;
    product.bias.reset();
    verify(product, Splits::kNone);
  }
}

TEST_P(Rounding, AQuietRowOfMxfp4StaysExact) {
  for (const int binades : {13, 20, 60}) {
    Product product = product_of({{Format::kMxfp4}, Activations::kFp8}, 3, {8, 128});
    for (int block = 0; block < 4; ++block) product.w.scales.data<uint8_t>()[2 * 4 + block] -= binades;
    product.out_dtype = DType::kFloat32;
    product.bias.reset();
    verify(product, Splits::kNone);
  }
}

TEST_P(Rounding, AQuietRowThatCannotBeRaisedIsNotLost) {
  Product product = product_of({{Format::kMxfp4}, Activations::kFp8}, 40, {8, 128});
  product.x = random_tensor(random, DType::kBFloat16, {40, 128});
  for (int block = 0; block < 4; ++block)
    product.w.scales.data<uint8_t>()[2 * 4 + block] -= block == 3 ? 60 : 20;
  product.out_dtype = DType::kFloat32;
  product.bias.reset();
  verify(product, Splits::kNone);
}

TEST_P(Rounding, ATokenDoesNotDependOnItsNeighbours) {
  const Product product = product_of({{Format::kMxfp4}, Activations::kFp8}, 2, {128, 2048});
  const PackedWeight weight = packed(product.w);
  const Tensor first = upload(product.x);
  for (int64_t k = 0; k < 2048; ++k) set_value(product.x, k, random.uniform(-1, 1));
  const Tensor second = upload(product.x);
  for_each_kernel(
      describe(product), Splits::kNone,
      [&](const Context& forced) {
        const auto last_token = [&](const Tensor& x) {
          const std::vector<float> y =
              values_of(linear(x, weight, {},
                               {.out_dtype = DType::kFloat32, .activations = product.activations}, forced)
                            .to({}));
          return std::vector(y.begin() + 128, y.end());
        };
        return testing::AssertionResult(last_token(first) == last_token(second));
      },
      product.activations);
}

// Tensor cores truncate their sums of E4M3, and here those errors do not cancel.
TEST_P(Rounding, PositiveDataKeepsItsBound) {
  for (const Pair& pair : every_pair()) {
    Product product = product_of(pair, 4, {8, 4096});
    const Tensor dense = filled(0, DType::kBFloat16, {8, 4096});
    for (const Tensor& matrix : {dense, product.x}) {
      for (int64_t i = 0; i < matrix.numel(); ++i) set_value(matrix, i, random.uniform(0.25F, 1));
    }
    product.w = reference_quantize(dense, pair.weights.format, pair.weights.options(random, dense.shape()));
    product.out_dtype = DType::kFloat32;
    verify(product, Splits::kNone);
    verify_bound(product);
  }
}

TEST_P(Rounding, OutlierChannelsKeepTheBound) {
  for (const Pair& pair : every_pair()) {
    const Product product = product_of(pair, 6, {16, 512});
    const std::vector<float> x = values_of(product.x);
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      if (i % 512 % 131 == 7) set_value(product.x, i, x[i] * (i < 3 * 512 ? 50.0F : 5000.0F));
    }
    verify_bound(product);
  }
}

TEST_P(Rounding, ATokenSpoilsOnlyItself) {
  for (const Pair& pair : every_pair()) {
    const Product product = product_of(pair, 6, {16, 256});
    for (int64_t k = 0; k < 256; ++k) set_value(product.x, 256 + k, 0);
    set_value(product.x, 2 * 256 + 9, kNan);
    set_value(product.x, 4 * 256 + 200, kInfinity);
    verify(product);
  }
}

TEST_P(Rounding, HugeActivationsAndOddScalesAreMended) {
  Product product = product_of({{Format::kNvfp4}, Activations::kFp8}, 3, {8, 128});
  product.x = random_tensor(random, DType::kBFloat16, {3, 128}, 1e37F);
  product.w.global_scale = filled(1e-6F, DType::kFloat32, {});
  product.out_dtype = DType::kFloat32;
  verify_bound(product);
  product.x = random_tensor(random, DType::kBFloat16, {3, 128});
  product.w.scales.data<uint8_t>()[5] ^= E4M3::kSignBit;
  verify_bound(product);
}

TEST_P(Rounding, FewTokensAndOtherPairsStayExact) {
  const auto is_exact = [&](const Product& product) {
    return rounding_of(kernel_for(product)) == Activations::kExact;
  };
  for (const Pair& pair : every_pair()) EXPECT_TRUE(is_exact(product_of(pair, 64, {128, 256})));
  for (const Pair& pair :
       std::vector<Pair>{{{Format::kNvfp4}, Activations::kExact},
                         {{Format::kNvfp4}, Activations::kInt8},
                         {{Format::kNf4}, Activations::kFp8},
                         {{Format::kInt4, {1, 32}}, Activations::kFp8},
                         {{.format = Format::kInt8, .symmetric = false}, Activations::kInt8}})
    EXPECT_TRUE(is_exact(product_of(pair, 128, {64, 256}))) << name_of(pair.weights.format);
}

TEST_P(Rounding, ThousandsOfTokensAreRoundedWhereAKernelCan) {
  for (const Pair& pair : every_pair()) {
    const bool has_kernel = std::ranges::any_of(info().kernels, [&](const KernelInfo& kernel) {
      return rounding_of(kernel.name) == pair.activations;
    });
    if (!has_kernel) continue;
    const std::string kernel = kernel_for(product_of(pair, 2048, {8192, 2048}));
    EXPECT_EQ(rounding_of(kernel), pair.activations) << kernel << " for " << name_of(pair.weights.format);
  }
  if (GetParam() != DeviceType::kCuda) GTEST_SKIP() << "no kernel rounds";
}

}  // namespace
}  // namespace nybble::test
