#include "checks/selftest.hpp"

#include "support/device_test.hpp"

namespace nybble::test {
namespace {

class Selftest : public DeviceTest {};
NYBBLE_ON_EVERY_DEVICE(Selftest);

TEST_P(Selftest, PassesEveryOperationAndKernel) {
  const std::vector<Verdict> verdicts = selftest(info(), context);
  EXPECT_EQ(verdicts.size(), 5 + info().kernels.size());
  for (const Verdict& verdict : verdicts) {
    EXPECT_TRUE(as_assertion(verdict.fault)) << verdict.subject;
    EXPECT_GT(verdict.cases, 20) << verdict.subject;
  }
}

TEST_P(Selftest, ReportsEachSubjectsFirstFault) {
  context.allocator = [](Device, size_t) -> std::shared_ptr<void> { throw Error("the device is on fire"); };
  for (const Verdict& verdict : selftest(info(), context)) {
    EXPECT_EQ(verdict.cases, 1) << verdict.subject;
    EXPECT_TRUE(verdict.fault.value_or("").ends_with(": the device is on fire")) << verdict.subject;
  }
}

}  // namespace
}  // namespace nybble::test
