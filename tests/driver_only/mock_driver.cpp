// A driver with one H100 whose memory is the host's, and whose kernels do nothing. kernels.txt, in the
// working folder, says what each fat binary holds.

#include "mock_driver.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>
#include <new>

struct CUkern_st {
  std::string name;
  size_t argument_bytes = 0;
};

struct CUlib_st {
  std::vector<CUkern_st> kernels;
};

struct CUfunc_st : CUkern_st {
  size_t shared_limit = size_t{48} * 1024;
};

struct CUctx_st {};

namespace {

constexpr std::align_val_t kAlignment{256};

CUctx_st primary;
int depth = 0;
int allocations = 0;
bool has_pools = true;

template <class T, class Value>
CUresult answer(T* out, Value value) {
  *out = static_cast<T>(value);
  return CUDA_SUCCESS;
}

CUresult in_context() { return depth > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

}  // namespace

std::vector<mock::Launch>& mock::launches() {
  static std::vector<Launch> all;
  return all;
}

int mock::live_allocations() { return allocations; }
int mock::pushed_contexts() { return depth; }
void mock::offer_pools(bool offered) { has_pools = offered; }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, 12040); }
CUresult cuGetErrorString(CUresult, const char** words) { return answer(words, "the mock refuses"); }
CUresult cuDeviceGetCount(int* count) { return answer(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }

CUresult cuDeviceGetName(char* name, int bytes, CUdevice) {
  std::strncpy(name, "Mock", bytes);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice) {
  switch (name) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return answer(value, 9);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return answer(value, 0);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return answer(value, 132);
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return answer(value, 32);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return answer(value, 227 * 1024);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return answer(value, 228 * 1024);
    default:
      return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return answer(context, &primary); }
CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, depth > 0 ? &primary : nullptr); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, 0); }
CUresult cuCtxGetId(CUcontext, unsigned long long* id) { return answer(id, 1); }
CUresult cuCtxPushCurrent(CUcontext) { return answer(&depth, depth + 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return answer(&depth, depth - 1); }

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  // A fat binary starts with 16 bytes, whose second half counts the rest.
  const uint64_t own_bytes = 16 + static_cast<const uint64_t*>(code)[1];
  *library = new CUlib_st;
  std::ifstream list("kernels.txt");
  CUkern_st kernel;
  for (uint64_t bytes = 0; list >> std::dec >> bytes >> std::hex >> kernel.argument_bytes >> kernel.name;) {
    if (bytes == own_bytes) (*library)->kernels.push_back(kernel);
  }
  return (*library)->kernels.empty() ? CUDA_ERROR_INVALID_IMAGE : CUDA_SUCCESS;
}

CUresult cuLibraryGetKernelCount(unsigned* count, CUlibrary library) {
  return answer(count, library->kernels.size());
}

CUresult cuLibraryEnumerateKernels(CUkernel* kernels, unsigned count, CUlibrary library) {
  for (unsigned i = 0; i < count; ++i) kernels[i] = &library->kernels.at(i);
  return CUDA_SUCCESS;
}

CUresult cuKernelGetName(const char** name, CUkernel kernel) { return answer(name, kernel->name.c_str()); }

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t, size_t*, size_t* bytes) {
  return answer(bytes, kernel->argument_bytes);
}

CUresult cuKernelGetFunction(CUfunction* function, CUkernel kernel) {
  static std::map<CUkernel, CUfunc_st> functions;
  *function = &functions.try_emplace(kernel, CUfunc_st{*kernel}).first->second;
  return in_context();
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return answer(value, 90); }

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute, int bytes) {
  return answer(&function->shared_limit, bytes);
}

CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig* config) {
  return answer(count, 132 / config->attrs->value.clusterDim.x);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  if (config->gridDimX == 0 || config->blockDimX == 0 || config->sharedMemBytes > function->shared_limit)
    return CUDA_ERROR_INVALID_VALUE;
  const bool overlaps =
      std::any_of(config->attrs, config->attrs + config->numAttrs, [](const auto& attribute) {
        return attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
      });
  mock::launches().push_back({function->name, config->hStream, overlaps});
  return in_context();
}

CUresult cuTensorMapEncodeTiled(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                                const cuuint64_t*, const cuuint32_t*, const cuuint32_t*,
                                CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  if (bytes > size_t{1} << 32) return CUDA_ERROR_OUT_OF_MEMORY;
  ++allocations;
  *memory = reinterpret_cast<CUdeviceptr>(std::memset(operator new(bytes, kAlignment), 0, bytes));
  return in_context();
}

CUresult cuMemFree(CUdeviceptr memory) {
  --allocations;
  operator delete(reinterpret_cast<void*>(memory), kAlignment);
  return in_context();
}

CUresult cuMemAllocAsync(CUdeviceptr* memory, size_t bytes, CUstream) {
  return has_pools ? cuMemAlloc(memory, bytes) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemFreeAsync(CUdeviceptr memory, CUstream) {
  return has_pools ? cuMemFree(memory) : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuMemsetD8Async(CUdeviceptr memory, unsigned char value, size_t bytes, CUstream) {
  std::memset(reinterpret_cast<void*>(memory), value, bytes);
  return in_context();
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  return in_context();
}

CUresult cuStreamSynchronize(CUstream) { return in_context(); }
