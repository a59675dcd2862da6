#pragma once

// The HIP runtime of ROCm 6 or later, which is looked for when first used. nybble does not link it, so one
// build loads on any machine, and shares whichever copy the process already has.

#include <array>
#include <string>

#include "gpu/runtime.hpp"

namespace nybble::gpu {

struct Dim3 {
  unsigned x = 1, y = 1, z = 1;
};

/// hipDeviceProp_tR0600, whose layout the suffix fixes. Only the two names have no attribute to ask for.
struct alignas(8) DeviceProperties {
  std::array<char, 256> name;
  std::array<char, 904> between;
  std::array<char, 256> architecture;  ///< Such as "gfx90a:sramecc+:xnack-".
  std::array<char, 56> after;
};
static_assert(sizeof(DeviceProperties) == 1472);

enum class Attribute : int { kMultiprocessors = 63, kSharedPerBlock = 74, kWaveSize = 87 };

inline constexpr int kCopyByAddress = 4;  // hipMemcpyDefault

/// Each function but the first returns a hipError_t, which is 0 for success.
struct HipLibrary {
  const char* (*get_error_string)(int status);
  int (*get_last_error)();
  int (*get_device_count)(int* count);
  int (*get_device_properties)(DeviceProperties* properties, int device);
  int (*device_get_attribute)(int* value, Attribute attribute, int device);
  int (*get_device)(int* device);
  int (*set_device)(int device);
  int (*allocate)(void** data, size_t bytes);
  int (*free)(void* data);
  int (*memset_async)(void* data, int value, size_t bytes, void* stream);
  int (*memcpy_async)(void* to, const void* from, size_t bytes, int kind, void* stream);
  int (*stream_synchronize)(void* stream);
  int (*launch_kernel)(const void* function, Dim3 blocks, Dim3 threads, void** arguments, size_t shared_bytes,
                       void* stream);
};

/// With nybble's kernels registered. Throws if there is no runtime.
const HipLibrary& hip_library();

}  // namespace nybble::gpu
