#pragma once

// What each shape of the kernel in pipeline.hpp can fuse, and what it costs.

#include "gpu/linear/wgmma/shape.hpp"

namespace nybble::gpu {

/// `table_bytes` is the decoder's.
std::optional<Plan> plan_wgmma(const Request& request, WgmmaShape shape, int table_bytes);

bool wgmma_fuses(const Problem& p, WgmmaShape shape);

}  // namespace nybble::gpu
