#pragma once

// Stands in for the header of the same name under src/. Loads finish at once here, so
// tests/blackwell/check-sass looks for this fence instead.

#include "gpu/runtime.hpp"

namespace nybble::gpu {

inline void fence_before_async() {}

}  // namespace nybble::gpu
