// Finite values stay finite, at the top of each type's range.

#include <algorithm>

#include "formats/quantized_view.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Finite : public ProductTest {
 protected:
  /// Activations near the top of `dtype`'s range in every other token, against small weights.
  Product with_huge_tokens(const Encoding& encoding, DType dtype, int64_t tokens, const Shape& w_shape) {
    Product product = random_product(encoding, dtype, tokens, w_shape);
    product.w = reference_quantize(random_tensor(random, DType::kFloat32, w_shape, 1e-4F), encoding.format,
                                   {.block_size = encoding.block_size,
                                    .double_quant = encoding.double_quant,
                                    .symmetric = encoding.symmetric});
    product.out_dtype = dtype;
    const std::vector<float> x = values_of(product.x);
    for (int64_t i = 0; i < product.x.numel(); ++i) {
      if (i / w_shape.back() % 2 == 0) set_value(product.x, i, std::clamp(x[i], -2.0F, 2.0F) * 0x1p126F);
    }
    return product;
  }
};
NYBBLE_ON_EVERY_DEVICE(Finite);

TEST_P(Finite, SurvivesQuantizingAndDecoding) {
  for (const Encoding& encoding : all_encodings()) {
    for (const DType dtype : kFloatingTypes) {
      const Tensor x = Tensor::empty(dtype, {4, 128});
      for (int64_t i = 0; i < x.numel(); ++i)
        set_value(x, i,
                  largest_of(dtype) * (i % 32 == 0 ? 1 : random.uniform(-1, 1) / (i < 256 ? 1.0F : 2.0F)));
      const QuantizedTensor q = quantize(upload(x), encoding.format,
                                         {.block_size = encoding.block_size,
                                          .scale_rule = encoding.rule,
                                          .double_quant = encoding.double_quant,
                                          .symmetric = encoding.symmetric},
                                         context);
      const auto is_all_finite = [&](const auto& weight) {
        return std::ranges::all_of(values_of(dequantize(weight, dtype, context).to({})), is_finite);
      };
      EXPECT_TRUE(is_all_finite(q)) << describe(q) << ' ' << describe(x) << ' ' << name_of(encoding.rule);
      if (facts_of(q.format).multiplies) {
        EXPECT_TRUE(is_all_finite(pack(q, context))) << describe(q) << ' ' << describe(x);
      }
    }
  }
}

TEST_P(Finite, SurvivesNestingScalesAtTheTopOfTheRange) {
  for (int round = 0; round < 20; ++round) {
    // The smallest scale lies farthest from the mean, so the largest falls between two entries of the book.
    const Tensor x = Tensor::empty(DType::kFloat32, {4, 64});
    const float shares[] = {1, 1, random.uniform(0.5F, 1), 0};
    for (int64_t i = 0; i < x.numel(); ++i) set_value(x, i, largest_of(DType::kFloat32) * shares[i / 64]);
    const QuantizedTensor q = quantize(upload(x), Format::kNf4, {.double_quant = true}, context);
    EXPECT_TRUE(std::ranges::all_of(values_of(dequantize(q, DType::kFloat32, context).to({})), is_finite));
  }
}

TEST_P(Finite, IsNotFakedForValuesFarBeyondTheType) {
  for (const Encoding& encoding : plain_encodings()) {
    const QuantizedTensor q =
        quantize(upload(filled(-1e6F, DType::kFloat32, {1, 64})), encoding.format, {}, context);
    EXPECT_EQ(values_of(dequantize(q, DType::kFloat16, context).to({})), std::vector<float>(64, -kInfinity));
  }
}

TEST_P(Finite, SmokeSumsOverflowOnlyIfTheResultDoes) {
  for (const Encoding& encoding : plain_encodings())
    verify(with_huge_tokens(encoding, DType::kBFloat16, 3, {18, 256}));
}

TEST_P(Finite, SoDoTheyInEveryShape) {
  for (const Encoding& encoding : weight_encodings()) {
    verify(with_huge_tokens(encoding, DType::kBFloat16, random.integer(17, 70), {35, 320}));
    verify(with_huge_tokens(encoding, DType::kFloat32, 2, {9, 75}));
    Product experts = with_huge_tokens(encoding, DType::kBFloat16, 9, {3, 20, 128});
    experts.offsets = integers_of({2, 2, 8}, DType::kInt32);
    verify(experts);
  }
}

TEST_P(Finite, SmokeSoDoThoseOfGemm) {
  for (const DType wide : {DType::kBFloat16, DType::kFloat32}) {
    const Tensor a = upload(filled(0x1p120F, wide, {3, 64}));
    const Tensor b = Tensor::empty(DType::kFloat8E4M3, {64, 5});
    fill_bytes(b, E4M3::encode(256));
    const Tensor c = gemm(a, upload(b), {.scale_b = upload(filled(0x1p-10F, DType::kFloat32, {}))}, context);
    EXPECT_EQ(values_of(c.to({})), std::vector<float>(15, 0x1p124F));
  }
  const Tensor a = Tensor::empty(DType::kFloat8E4M3, {32, 32});
  fill_bytes(a, E4M3::encode(64));
  const GemmOptions opposed{upload(filled(0x1p120F, DType::kFloat32, {})),
                            upload(filled(0x1p-120F, DType::kFloat32, {}))};
  EXPECT_EQ(values_of(gemm(upload(a), upload(a), opposed, context).to({})),
            std::vector<float>(1024, 0x1p17F));
}

TEST_P(Finite, SmokeSoDoTheyUnderTheGlobalScaleOfX) {
  // 2688 is nvfp4's range, so this global scale is a power of two.
  const QuantizedTensor x = quantize(filled(2688 * 0x1p-100F, DType::kFloat32, {3, 64}), Format::kNvfp4);
  const PackedWeight w = packed(quantize(filled(0x1p120F, DType::kFloat32, {70, 64}), Format::kMxfp4));
  EXPECT_EQ(values_of(linear(upload(x), w, {}, {.out_dtype = DType::kFloat32}, context).to({})),
            std::vector<float>(210, 2688 * 0x1p26F));
}

}  // namespace
}  // namespace nybble::test
