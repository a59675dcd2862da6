#pragma once

// A pool of threads that the whole process shares.

#include <functional>

namespace nybble::os {

/// How many of `wanted` threads can run at once. 0 asks for the usual number. The answer is 1 in a forked
/// child that has lost the pool.
int usable_threads(int wanted);

/// Calls `work(worker)` on up to `count` threads, with a different `worker` below `count` each time, and
/// waits for them. There may be as few as one call, and calls need not overlap. `work` must not throw.
void run_on_threads(int count, const std::function<void(int)>& work);

}  // namespace nybble::os
