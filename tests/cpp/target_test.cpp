#include "nybble/device/target.hpp"

#include <gtest/gtest.h>

#include <array>
#include <string>

namespace nybble::device {
namespace {

static_assert(compile_target().is_host() && !compile_target().at_least(sm(75)));

constexpr std::array kNames = {"sm_75",   "sm_80",   "sm_88",   "sm_89",   "sm_90",   "sm_90a",
                               "sm_100",  "sm_100f", "sm_100a", "sm_101a", "sm_103f", "sm_110",
                               "sm_110f", "sm_120",  "sm_120a", "sm_121f", "sm_130a", "gfx90a",
                               "gfx942",  "gfx950",  "gfx1030", "gfx1100", "gfx1201", "gfx1250"};

template <class Query>
std::string where(Query query) {
  std::string names;
  for (const char* name : kNames) {
    if (query(parse_target(name))) names += (names.empty() ? "" : " ") + std::string(name);
  }
  return names;
}

std::string having(Feature feature) {
  return where([&](Target target) { return target.has(feature); });
}

TEST(Targets, Features) {
  EXPECT_EQ(having(Feature::kWgmma), "sm_90a");
  EXPECT_EQ(having(Feature::kTcgen05), "sm_100f sm_100a sm_101a sm_103f sm_110f");
  EXPECT_EQ(having(Feature::kFp4Conversion),
            "sm_100f sm_100a sm_101a sm_103f sm_110f sm_120a sm_121f gfx950");
  EXPECT_EQ(having(Feature::kBlockScaledMma), "sm_120a sm_121f gfx950");
  EXPECT_EQ(having(Feature::kMfma), "gfx90a gfx942 gfx950");
  EXPECT_EQ(having(Feature::kWmma), "gfx1100 gfx1201");
  EXPECT_EQ(where([](Target target) { return target.wave_size() == 64; }), "gfx90a gfx942 gfx950");
  EXPECT_EQ(where([](Target target) { return target.fp8() == Fp8Flavour::kFnuz; }), "gfx942");
  EXPECT_EQ(where([](Target target) { return target.fp8() == Fp8Flavour::kNone; }),
            "sm_75 sm_80 sm_88 gfx90a gfx1030 gfx1100 gfx1250");
}

TEST(Targets, Comparisons) {
  EXPECT_EQ(where([](Target target) { return target.is_exactly(sm(101)); }), "sm_101a sm_110 sm_110f");
  EXPECT_EQ(where([](Target target) { return target.is_exactly(sm(100, Suffix::kFamily)); }),
            "sm_100f sm_100a");
  EXPECT_EQ(where([](Target target) { return target.at_least(sm(121)); }), "sm_121f sm_130a");
  EXPECT_EQ(where([](Target target) { return target.at_least(gfx(0x942)) && !target.at_least(gfx(0x1100)); }),
            "gfx942 gfx950 gfx1030");
}

TEST(Targets, WhereMachineCodeRuns) {
  const auto serving = [](Target gpu) { return where([&](Target code) { return code.runs_on(gpu); }); };
  EXPECT_EQ(serving(sm(86)), "sm_80");
  EXPECT_EQ(serving(sm(103)), "sm_100 sm_100f sm_103f");
  EXPECT_EQ(serving(sm(101)), "sm_101a sm_110 sm_110f");
  EXPECT_EQ(serving(sm(121)), "sm_120 sm_121f");
  EXPECT_EQ(serving(gfx(0x942)), "gfx942");
}

TEST(Targets, Names) {
  EXPECT_EQ(parse_target("sm_101a"), parse_target("sm_110a"));
  EXPECT_EQ(parse_target("gfx90a:sramecc+:xnack-"), gfx(0x90a));
  EXPECT_STREQ(sm(90).products(), "H100, H200");
  EXPECT_STREQ(sm(130).products(), "");
  for (const char* name :
       {"", "s", "sm_", "sm_90x", "sm_90aa", "sm_99999999999", "gfx", "gfx11-generic", "avx2"}) {
    EXPECT_TRUE(parse_target(name).is_host()) << name;
  }
}

}  // namespace
}  // namespace nybble::device
