#include "gpu/targets.hpp"

#include <gtest/gtest.h>

namespace nybble::gpu {
namespace {

using device::gfx;
using device::sm;
using device::Suffix;

Gpu served(const char* architecture, const std::vector<std::string>& built) {
  return with_code({.architecture = architecture}, built);
}

TEST(Targets, AGpuGetsTheNearestCodeThatRunsOnIt) {
  const std::vector<std::string> built = {"sm_80", "sm_90", "sm_90a", "sm_100", "sm_120a"};
  EXPECT_EQ(served("sm_89", built).code, sm(80));
  EXPECT_EQ(served("sm_90", built).code, sm(90, Suffix::kArchitecture));
  EXPECT_TRUE(served("sm_90", built).has_wgmma);
  EXPECT_FALSE(served("sm_90", {"sm_90"}).has_wgmma);
  EXPECT_EQ(served("sm_103", built).code, sm(100));
  EXPECT_EQ(served("gfx942", {"gfx90a", "gfx942", "gfx950"}).code, gfx(0x942));
}

TEST(Targets, AnUnknownNewerGpuGetsThePortableCode) {
  for (const char* name : {"sm_110", "sm_121", "sm_150"}) {
    const Gpu gpu = served(name, {"sm_80", "sm_90a", "sm_100", "sm_120a"});
    EXPECT_EQ(gpu.code, sm(80)) << name;
    EXPECT_TRUE(gpu.has_code && !gpu.has_wgmma && gpu.proof == Proof::kCompiled) << name;
  }
}

TEST(Targets, TuringsCodeServesLaterGpusOnlyIfThereIsNoOther) {
  EXPECT_EQ(served("sm_75", {"sm_75", "sm_80"}).code, sm(75));
  EXPECT_EQ(served("sm_150", {"sm_75", "sm_80", "sm_120"}).code, sm(80));
  EXPECT_EQ(served("sm_120", {"sm_75", "sm_90a"}).code, sm(75));
}

TEST(Targets, SomeGpusHaveNoCode) {
  EXPECT_FALSE(served("sm_75", {"sm_80"}).has_code);
  EXPECT_FALSE(served("sm_70", {"sm_75", "sm_80"}).has_code);
  EXPECT_FALSE(served("sm_120", {"sm_90a", "sm_100a"}).has_code);
  EXPECT_FALSE(served("gfx1101", {"gfx1100"}).has_code);
  EXPECT_FALSE(served("unheard of", {"gfx1100"}).has_code);
}

}  // namespace
}  // namespace nybble::gpu
