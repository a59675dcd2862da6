#pragma once

#include "cli/terminal.hpp"
#include "nybble/info.hpp"

namespace nybble::cli {

/// From "cpu", "cuda", "cuda:1" and the like. "auto" is the first GPU that has kernels, or else the CPU.
DeviceInfo choose_device(const std::string& name);

Outcome info();

}  // namespace nybble::cli
