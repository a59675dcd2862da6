#pragma once

#include <chrono>
#include <vector>

#include "checks/difference.hpp"
#include "nybble/info.hpp"

namespace nybble::checks {

/// How one operation, or one multiply kernel, fared.
struct Verdict {
  std::string subject;
  int cases = 0;  ///< Those run. Its first fault ends them, and a kernel may decline some.
  Fault fault;
  bool hung = false;  ///< A thread is still waiting for the device, so the process may not exit normally.
};

/// Runs the operations in every format, and each of the device's multiply kernels, on seeded inputs.
/// Opt-in kernels run too, last. A case that outlasts `time_limit` ends the run; the default leaves a driver
/// time to compile kernels from PTX.
std::vector<Verdict> selftest(const DeviceInfo& device, const Context& context,
                              std::chrono::duration<double> time_limit = std::chrono::minutes(2));

}  // namespace nybble::checks
