#pragma once

#include "cli/terminal.hpp"
#include "nybble/info.hpp"

namespace nybble::cli {

/// Checks each device's operations and kernels against the reference. The report is fit to paste into a bug.
Outcome selftest(const std::vector<DeviceInfo>& devices);

}  // namespace nybble::cli
