#include "checks/selftest.hpp"

#include <algorithm>
#include <thread>

#include "support/device_test.hpp"

namespace nybble::test {
namespace {

class Selftest : public DeviceTest {};
NYBBLE_ON_EVERY_DEVICE(Selftest);

TEST_P(Selftest, PassesEveryOperationAndKernel) {
  const std::vector<Verdict> verdicts = selftest(info(), context);
  const bool has_opt_in = std::ranges::any_of(info().kernels, &KernelInfo::is_opt_in);
  EXPECT_EQ(verdicts.size(), (has_opt_in ? 10 : 7) + info().kernels.size());
  for (const Verdict& verdict : verdicts) {
    EXPECT_TRUE(as_assertion(verdict.fault)) << verdict.subject;
    EXPECT_GT(verdict.cases, verdict.subject.ends_with("opt-in") ? 15 : 20) << verdict.subject;
  }
}

TEST_P(Selftest, ReportsEachSubjectsFirstFault) {
  context.allocator = [](Device, size_t) -> std::shared_ptr<void> { throw Error("the device is on fire"); };
  for (const Verdict& verdict : selftest(info(), context)) {
    EXPECT_EQ(verdict.cases, 1) << verdict.subject;
    EXPECT_TRUE(verdict.fault.value_or("").ends_with(": the device is on fire")) << verdict.subject;
  }
}

TEST_P(Selftest, ReportsACaseThatNeverEnds) {
  context.allocator = [](Device, size_t) -> std::shared_ptr<void> {
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  };
  const std::vector<Verdict> verdicts = selftest(info(), context, std::chrono::milliseconds(50));
  ASSERT_EQ(verdicts.size(), 1);
  EXPECT_TRUE(verdicts[0].hung);
  EXPECT_NE(verdicts[0].fault.value_or("").find("no answer within 0.05 s"), std::string::npos);
}

}  // namespace
}  // namespace nybble::test
