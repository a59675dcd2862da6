#include <gtest/gtest.h>

#include <random>

#include "fragments.hpp"

namespace nybble::gpu {
namespace {

/// Small integers times powers of two, so that every sum is exact in any order.
Fragments random_fragments(std::mt19937& random, DType dtype, float a_unit, float b_unit) {
  const auto integer = [&] { return static_cast<float>(std::uniform_int_distribution(-127, 127)(random)); };
  const auto pair = [&](float unit) {
    const float low = integer() * unit;
    const float high = integer() * unit;
    return dtype == DType::kBFloat16 ? round_pair<BFloat16>(low, high) : round_pair<Float16>(low, high);
  };
  Fragments fragments{};
  for (int i = 0; i < 32 * 4; ++i) {
    fragments.a[i / 4].word[i % 4] = pair(a_unit);
    fragments.b[i / 4].word[i % 4] = pair(b_unit);
    for (auto& sums : fragments.d[i / 4]) sums[i % 4] = integer() * a_unit * b_unit;
  }
  return fragments;
}

TEST(Fidelity, MmaAndLdmatrixAgreeWithTheHardware) {
  if (gpus().empty()) GTEST_SKIP() << "no such device";
  struct Case {
    DType dtype;
    float a_unit, b_unit;
  };
  // The second of each type is subnormal.
  constexpr std::array<Case, 4> kCases = {{{DType::kFloat16, 1, 0x1p-4F},
                                           {DType::kFloat16, 0x1p-24F, 0x1p8F},
                                           {DType::kBFloat16, 0x1p20F, 0x1p-30F},
                                           {DType::kBFloat16, 0x1p-133F, 0x1p60F}}};
  for (uint32_t seed = 0; seed < 64; ++seed) {
    std::mt19937 random(seed);
    const auto [dtype, a_unit, b_unit] = kCases.at(seed % kCases.size());
    const Fragments given = random_fragments(random, dtype, a_unit, b_unit);
    Fragments real = given;
    Fragments simulated = given;
    run_on_cuda(real, dtype);
    sim::run(FragmentKernel::kGrid, kWaveSize, FragmentKernel{&simulated, dtype});
    using Sums = std::array<float, sizeof(given.d) / 4>;
    using Words = std::array<uint32_t, sizeof(given.loaded) / 4>;
    ASSERT_NE(std::bit_cast<Sums>(real.d), std::bit_cast<Sums>(given.d));
    ASSERT_EQ(std::bit_cast<Sums>(simulated.d), std::bit_cast<Sums>(real.d)) << "seed " << seed;
    ASSERT_EQ(std::bit_cast<Words>(simulated.loaded), std::bit_cast<Words>(real.loaded)) << "seed " << seed;
  }
}

}  // namespace
}  // namespace nybble::gpu
