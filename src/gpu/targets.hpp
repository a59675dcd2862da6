#pragma once

// Which of the built targets serves a GPU, by the table of nybble/device/target.hpp.

#include "gpu/runtime.hpp"

namespace nybble::gpu {

/// Fills in `code`, `has_code`, `has_wgmma` and `proof`. `built` is oldest first.
Gpu with_code(Gpu gpu, const std::vector<std::string>& built);

/// Throws unless `device` is one of gpus() and this build has code for it.
void check_usable(Device device);

}  // namespace nybble::gpu
