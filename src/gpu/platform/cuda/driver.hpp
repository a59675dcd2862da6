#pragma once

// The few calls that CUDA's runtime lacks. They are looked up when first needed, so that the library loads on
// a machine without a driver.

#include <cuda.h>

#include <string>

#include "gpu/runtime.hpp"
#include "nybble/error.hpp"
#include "os/library.hpp"

namespace nybble::gpu {

template <class... Arguments>
class DriverCall {
 public:
  explicit DriverCall(const char* name) : name_(name) {
    void* library = os::load_library("libcuda.so.1");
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

struct Driver {
  DriverCall<CUcontext*> current_context{"cuCtxGetCurrent"};
  DriverCall<CUdevice*> current_device{"cuCtxGetDevice"};
  DriverCall<CUcontext, unsigned long long*> context_id{"cuCtxGetId"};
  DriverCall<CUdevice*, int> device_at{"cuDeviceGet"};
  DriverCall<CUcontext*, CUdevice> retain_primary_context{"cuDevicePrimaryCtxRetain"};
  DriverCall<CUcontext> push_context{"cuCtxPushCurrent_v2"};
  DriverCall<CUcontext*> pop_context{"cuCtxPopCurrent_v2"};
  DriverCall<CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*, const cuuint64_t*,
             const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
             CUtensorMapL2promotion, CUtensorMapFloatOOBfill>
      encode_tensor_map{"cuTensorMapEncodeTiled"};
};

inline const Driver& driver() {
  static const Driver calls;
  return calls;
}

}  // namespace nybble::gpu
