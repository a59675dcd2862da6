#include "formats/elements.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "formats/code_books.hpp"
#include "formats/source.hpp"

namespace nybble::test {
namespace {

template <class Element>
class Elements : public testing::Test {};
using ElementTypes = testing::Types<E2M1, E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, Float16>;
TYPED_TEST_SUITE(Elements, ElementTypes);

TYPED_TEST(Elements, EveryNumberEncodesToItself) {
  for (uint32_t code = 0; code < 2 * TypeParam::kSignBit; ++code) {
    const float value = TypeParam::decode(code);
    if (!std::isnan(value)) {
      ASSERT_EQ(TypeParam::encode(value), code) << value;
    }
  }
}

TYPED_TEST(Elements, MidpointsGoToEvenAndTheirNeighboursToNearest) {
  for (uint32_t code = 0; code < TypeParam::kMaxCode; ++code) {
    const float middle = (TypeParam::decode(code) + TypeParam::decode(code + 1)) / 2;
    ASSERT_EQ(TypeParam::encode(middle), code + code % 2) << middle;
    ASSERT_EQ(TypeParam::encode(float_of(bits_of(middle) - 1)), code) << middle;
    ASSERT_EQ(TypeParam::encode(float_of(bits_of(middle) + 1)), code + 1) << middle;
  }
}

TYPED_TEST(Elements, SaturationKeepsTheSign) {
  EXPECT_EQ(TypeParam::decode(TypeParam::saturate(1e30F)), TypeParam::kMax);
  EXPECT_EQ(TypeParam::decode(TypeParam::saturate(-float_of(kInfinityBits))), -TypeParam::kMax);
}

TEST(KnownElements, LargestAndLeast) {
  EXPECT_EQ(E2M1::kMax, 6);
  EXPECT_EQ(E4M3::kMax, 448);
  EXPECT_EQ(E5M2::kMax, 57344);
  EXPECT_EQ(E4M3Fnuz::kMax, 240);
  EXPECT_EQ(E5M2Fnuz::kMax, 57344);
  EXPECT_EQ(Float16::kMax, 65504);
  EXPECT_EQ(E2M1::decode(1), 0.5F);
  EXPECT_EQ(E4M3::decode(1), 0x1p-9F);
  EXPECT_EQ(E5M2::decode(1), 0x1p-16F);
  EXPECT_EQ(E4M3Fnuz::decode(1), 0x1p-10F);
  EXPECT_EQ(E5M2Fnuz::decode(1), 0x1p-17F);
  EXPECT_EQ(E8M0::decode(0), 0x1p-127F);
  EXPECT_EQ(E8M0::decode(254), 0x1p127F);
}

TEST(KnownElements, SpecialCodes) {
  EXPECT_EQ(bits_of(E4M3::decode(0x80)), bits_of(-0.0F));
  EXPECT_TRUE(std::isnan(E4M3Fnuz::decode(0x80)));
  EXPECT_TRUE(std::isnan(E4M3::decode(0xFF)));
  EXPECT_TRUE(std::isnan(E8M0::decode(0xFF)));
  EXPECT_TRUE(std::isinf(E5M2::decode(0x7C)));
  EXPECT_EQ(E4M3::encode(464), 0x7EU);
  EXPECT_EQ(E4M3::encode(465), 0x7FU);
  EXPECT_EQ(E5M2::encode(61440), 0x7CU);
  EXPECT_EQ(E4M3Fnuz::encode(248), 0x80U);
  EXPECT_EQ(E4M3Fnuz::encode(-0.0F), 0U);
}

TEST(CodeBooks, EveryEntryIsItsOwnNearest) {
  for (const float value : kNf4Book.values) EXPECT_EQ(kNf4Book.values.at(kNf4Book.nearest(value)), value);
  for (const float value : kFp4Book.values) EXPECT_EQ(kFp4Book.values.at(kFp4Book.nearest(value)), value);
  for (uint32_t code = 0; code < 256; ++code) {
    EXPECT_EQ(kDynamic8Book.nearest(kDynamic8Book.values.at(code)), code);
  }
}

TEST(Silu, IsWithinFourUnitsOfTheExactValue) {
  for (int step = -8000; step <= 10000; ++step) {
    const float gate = static_cast<float>(step) / 100;
    const double exact = gate / (1 + std::exp(-double{gate}));
    ASSERT_NEAR(silu_mul(gate, 1), exact, std::abs(exact) * 0x1p-21) << gate;
  }
  EXPECT_EQ(silu_mul(-1e30F, 1), 0);
  EXPECT_EQ(silu_mul(1e30F, 1), 1e30F);
  EXPECT_TRUE(std::isnan(silu_mul(kNan, 1)));
}

}  // namespace
}  // namespace nybble::test
