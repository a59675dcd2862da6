#pragma once

#include <vector>

#include "checks/difference.hpp"
#include "nybble/info.hpp"

namespace nybble::checks {

/// How one operation, or one multiply kernel, fared.
struct Verdict {
  std::string subject;
  int cases = 0;  ///< Those run: its first fault ends them.
  Fault fault;
};

/// Runs the operations in every format, and each of the device's multiply kernels, on seeded inputs.
std::vector<Verdict> selftest(const DeviceInfo& device, const Context& context);

}  // namespace nybble::checks
