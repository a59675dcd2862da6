#pragma once

// A caller's queue on the CPU device, which a test can hold up. Python reaches these through ctypes.

#include <sycl/sycl.hpp>

#pragma GCC visibility push(default)
extern "C" {

/// In order. It is the same on every call.
sycl::queue* test_queue();
/// Nothing that is submitted from now on starts before `release_queue`.
void hold_queue();
void release_queue();
void wait_for_queue();
}
#pragma GCC visibility pop
