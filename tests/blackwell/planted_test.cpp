// The simulator must catch faults in the real kernels. plant.sed puts them into the copies included here.

#include <gtest/gtest.h>

#include "blackwell/direct.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu::blackwell {
namespace {

enum Planted : uint8_t {
  kNothing,
  kWrongScaleColumn,
  kWrongScaleLane,
  kNoWaitForStage,
  kWrongStagePhase,
  kEarlyRelease,
  kNoWaitForDrain,
  kWrongSumPhase,
  kNoWaitForLoad,
  kStaleSums,
};

Planted planted = kNothing;

int has(Planted fault) { return fault == planted ? 1 : 0; }

}  // namespace
}  // namespace nybble::gpu::blackwell

#include "planted/scaled_mma.cu"
#include "planted/tcgen05.cu"

namespace nybble::gpu::blackwell {
namespace {

/// With one multiprocessor, a block takes five items of three stages, which laps every ring.
void expect_caught(Fp4Launcher launcher, std::initializer_list<Planted> faults) {
  if (gpus()[0].multiprocessors != 1) GTEST_SKIP() << "needs NYBBLE_SIM_MULTIPROCESSORS=1";
  checks::Random random(1);
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    const checks::Product product =
        checks::random_fp4_product(random, {format}, 24, {5 * kLines, 3 * kLineCols});
    planted = kNothing;
    EXPECT_EQ(test::fault_of(launcher, product), std::nullopt);
    for (const Planted fault : faults) {
      planted = fault;
      // A race needs a schedule that loses it.
      checks::Fault found;
      for (int schedule = 0; schedule < 8 && !found; ++schedule) found = test::fault_of(launcher, product);
      EXPECT_TRUE(found) << "fault " << int{fault} << " in " << name_of(format);
    }
  }
}

TEST(PlantedFaults, InScaledMma) {
  expect_caught(launch_planted_scaled_mma,
                {kWrongScaleColumn, kWrongScaleLane, kNoWaitForStage, kWrongStagePhase, kEarlyRelease});
}

TEST(PlantedFaults, InTcgen05) {
  if (!gpus()[0].code.has(device::Feature::kTcgen05)) GTEST_SKIP() << "needs NYBBLE_SIM_GPU=sm_100a";
  expect_caught(launch_planted_tcgen05, {kWrongScaleColumn, kNoWaitForStage, kWrongStagePhase, kEarlyRelease,
                                         kNoWaitForDrain, kWrongSumPhase, kNoWaitForLoad, kStaleSums});
}

}  // namespace
}  // namespace nybble::gpu::blackwell
