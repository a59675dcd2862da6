// The checks themselves: one wrong element must be enough.

#include <algorithm>

#include "support/product.hpp"

namespace nybble::test {
namespace {

TEST(Checks, NoticeOneDroppedTermOrUnwrittenOutput) {
  Random random(1);
  for (const Encoding& encoding : plain_encodings()) {
    Product product = random_product(random, encoding, DType::kFloat32, 3, {8, 4096});
    product.out_dtype = DType::kFloat32;
    const auto multiply = [&] { return linear(product.x, pack(product.w), product.bias); };
    const std::vector<float> weights = values_of(reference_dequantize(product.w, DType::kFloat32));
    const int64_t col = std::max_element(weights.begin(), weights.begin() + 4096) - weights.begin();
    set_value(product.x, col, 1);
    const Expected expected(product);
    const Tensor y = multiply();
    EXPECT_TRUE(expected.admits(y));
    set_value(y, 13, kNan);
    EXPECT_NE(expected.fault_in(y).value_or("").find("from [1, 5] to [1, 5]"), std::string::npos);
    set_value(product.x, col, 0);
    EXPECT_FALSE(expected.admits(multiply())) << describe(product);
  }
}

TEST(Checks, NoticeASumThatWasRoundedTo16Bits) {
  Random random(1);
  const Product product{.x = random_tensor(random, DType::kFloat16, {4, 256}),
                        .w = random_weight(random, {Format::kNvfp4}, {8, 256})};
  EXPECT_FALSE(Expected(product).admits(linear(product.x, pack(product.w))));
}

TEST(Checks, TellZerosAndNansApartOnlyAsAsked) {
  const auto one = [](float value) { return filled(value, DType::kFloat32, {1}); };
  EXPECT_FALSE(same(one(0.0F), one(-0.0F)));
  EXPECT_TRUE(same(one(0.0F), one(-0.0F), Match::kValues));
  EXPECT_TRUE(same(one(kNan), one(-kNan)));
  EXPECT_FALSE(same(one(kNan), one(-kNan), Match::kBytes));
  EXPECT_FALSE(same(one(1), filled(1, DType::kFloat32, {2})));
}

}  // namespace
}  // namespace nybble::test
