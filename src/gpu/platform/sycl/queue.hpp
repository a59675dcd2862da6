#pragma once

// What the kernels' launches and the runtime share.

#include <sycl/sycl.hpp>

#include "gpu/runtime.hpp"

namespace nybble::gpu {

/// Every kernel demands sub-groups of this size, which every Intel GPU offers.
inline constexpr int kWaveSize = 32;

/// The context's queue, or else nybble's own for that device. It is in order.
sycl::queue& queue_of(const Stream& stream);

[[noreturn]] void fail_to(std::string_view action, std::string_view cause);

/// Returns `work()`, and turns SYCL's exceptions into ours.
template <class Work>
auto checked(std::string_view action, Work&& work) {
  try {
    return work();
  } catch (const sycl::exception& error) {
    fail_to(action, error.what());
  }
}

/// What the queue's device does that would make results wrong, or an empty string. It runs a kernel, and
/// waits.
std::string_view find_fault(sycl::queue& queue);

}  // namespace nybble::gpu
