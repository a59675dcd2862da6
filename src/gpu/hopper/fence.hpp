#pragma once

#include "gpu/primitives.hpp"

namespace nybble::gpu {

/// Goes between a thread's own loads from a stage and the arrival that lets a bulk copy overwrite it. A
/// barrier alone does not order the two, so a load whose result is still unused could see the new bytes.
NYBBLE_DEVICE void fence_before_refill() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace nybble::gpu
