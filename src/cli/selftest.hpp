#pragma once

#include "cli/terminal.hpp"
#include "nybble/info.hpp"

namespace nybble::cli {

/// Checks each device's encoders and decoders against the CPU's, and each of its kernels against sums in
/// double.
Outcome selftest(const std::vector<DeviceInfo>& devices);

}  // namespace nybble::cli
