#pragma once

// Finds a kernel's device code by name, which CUDA's runtime would know from what nvcc registers with it.

#include <cuda.h>

#include <atomic>
#include <cstddef>
#include <typeinfo>
#include <utility>

namespace nybble::gpu {

struct NamedKernel {
  const void* device_code;  ///< The fat binary of its source file.
  const std::type_info& type;
  size_t bytes;
  mutable std::atomic<CUkernel> found = nullptr;

  /// All are in one list, so that a test can look for each.
  static inline const NamedKernel* last = nullptr;
  const NamedKernel* previous = std::exchange(last, this);
};

/// In the current context. `kernel` is a NamedKernel.
CUfunction function_for(const void* kernel);

}  // namespace nybble::gpu
