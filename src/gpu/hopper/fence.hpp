#pragma once

#include "gpu/primitives.hpp"

namespace nybble::gpu {

/// Orders this thread's loads and stores of shared memory before the bulk copies and wgmmas that follow a
/// barrier, which alone does not: a wgmma could miss a store, and a load could see a later copy's bytes.
NYBBLE_DEVICE void fence_before_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace nybble::gpu
