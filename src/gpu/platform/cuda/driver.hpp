#pragma once

// The few calls that CUDA's runtime lacks. They are looked up when first needed, so that the library loads on
// a machine without a driver.

#include <cuda.h>

#include <string>

#include "gpu/runtime.hpp"
#include "nybble/error.hpp"
#include "os/library.hpp"

namespace nybble::gpu {

#ifdef _WIN32
inline constexpr const char* kDriverLibrary = "nvcuda.dll";
#else
inline constexpr const char* kDriverLibrary = "libcuda.so.1";
#endif

template <class... Arguments>
class DriverCall {
 public:
  explicit DriverCall(const char* name) : name_(name) {
    void* library = os::load_library(kDriverLibrary);
    void* address = library != nullptr ? os::find_symbol(library, name) : nullptr;
    if (address == nullptr) throw Error(std::string("the CUDA driver has no ") + name + "; update it");
    function_ = reinterpret_cast<CUresult (*)(Arguments...)>(address);
  }

  [[nodiscard]] CUresult unchecked(Arguments... arguments) const { return function_(arguments...); }

  void operator()(Arguments... arguments) const {
    if (const CUresult status = unchecked(arguments...); status != CUDA_SUCCESS)
      throw Error(std::string("CUDA failed in ") + name_ + " with error " + std::to_string(status));
  }

 private:
  const char* name_;
  CUresult (*function_)(Arguments...);
};

template <class... Arguments>
DriverCall<Arguments...> call_like(CUresult (*)(Arguments...));

/// A member for a function of cuda.h, under the name with a version that the header gives it.
#define NYBBLE_DRIVER_CALL(member, function) \
  decltype(call_like(function)) member { NYBBLE_QUOTED(function) }
#define NYBBLE_QUOTED(name) #name

struct Driver {
  NYBBLE_DRIVER_CALL(current_context, cuCtxGetCurrent);
  NYBBLE_DRIVER_CALL(current_device, cuCtxGetDevice);
  NYBBLE_DRIVER_CALL(context_id, cuCtxGetId);
  NYBBLE_DRIVER_CALL(device_at, cuDeviceGet);
  NYBBLE_DRIVER_CALL(retain_primary_context, cuDevicePrimaryCtxRetain);
  NYBBLE_DRIVER_CALL(push_context, cuCtxPushCurrent);
  NYBBLE_DRIVER_CALL(pop_context, cuCtxPopCurrent);
  NYBBLE_DRIVER_CALL(encode_tensor_map, cuTensorMapEncodeTiled);
};

inline const Driver& driver() {
  static const Driver calls;
  return calls;
}

}  // namespace nybble::gpu
