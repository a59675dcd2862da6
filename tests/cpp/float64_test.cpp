// SoftFloat64 against the CPU's own doubles.

#include "formats/float64.hpp"

#include <gtest/gtest.h>

#include <cmath>

#include "checks/samples.hpp"

namespace nybble::test {
namespace {

SoftFloat64 soft(double x) { return std::bit_cast<SoftFloat64>(x); }

bool is_same(SoftFloat64 got, double wanted) {
  return std::isnan(wanted) ? std::isnan(std::bit_cast<double>(got))
                            : std::bit_cast<uint64_t>(got) == std::bit_cast<uint64_t>(wanted);
}

testing::AssertionResult agree(double a, double b) {
  const auto narrow = static_cast<float>(a);
  const std::pair<const char*, bool> checks[] = {
      {"+", is_same(soft(a) + soft(b), a + b)},
      {"-", is_same(soft(a) - soft(b), a - b)},
      {"*", is_same(soft(a) * soft(b), a * b)},
      {"/", is_same(soft(a) / soft(b), a / b)},
      {"==", (soft(a) == soft(b)) == (a == b)},
      {"widening", is_same(narrow, narrow)},
      {"narrowing", is_same(soft(static_cast<float>(soft(a))), narrow)}};
  for (const auto& [name, holds] : checks) {
    if (!holds) return testing::AssertionFailure() << name << " fails for " << a << " and " << b;
  }
  return testing::AssertionSuccess();
}

TEST(SoftFloat64, AgreesOnEveryPairOfEdges) {
  using Limits = std::numeric_limits<double>;
  std::vector<double> edges;
  for (const double edge : {0.0, Limits::min(), 0x1p-537, 0x1p-150, 0x1p-149, 0x1p-126, 0x1p-53, 0.5, 1.0,
                            1.5, 3.0, 0x1.ffffffp127, 0x1p512, Limits::infinity(), Limits::quiet_NaN()}) {
    for (const double x : {std::nextafter(edge, 0.0), edge, std::nextafter(edge, Limits::infinity())})
      edges.insert(edges.end(), {x, -x});
  }
  for (const double a : edges) {
    for (const double b : edges) ASSERT_TRUE(agree(a, b));
  }
}

TEST(SoftFloat64, AgreesOnRandomNumbers) {
  checks::Random random(1);
  // Runs of zeros or ones at the end of a mantissa make ties and long carries common.
  const auto draw = [&](uint64_t exponent) {
    const uint64_t run = (uint64_t{1} << random.bits() % 53) - 1;
    const uint64_t bits = (random.bits() & 0x800FFFFFFFFFFFFF) | exponent % 2048 << 52;
    return std::bit_cast<double>(random.bits() % 2 == 0 ? bits | run : bits & ~run);
  };
  for (int i = 0; i < 200'000; ++i) {
    const uint64_t exponent = i % 4 == 0 ? 1023 - 160 + random.bits() % 300 : random.bits();
    const uint64_t nearby = exponent + random.bits() % (i % 3 == 0 ? 2 : 70);
    ASSERT_TRUE(agree(draw(exponent), draw(i % 2 == 0 ? random.bits() : nearby)));
  }
}

}  // namespace
}  // namespace nybble::test
