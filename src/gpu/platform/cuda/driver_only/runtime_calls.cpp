// The functions of CUDA's runtime that runtime.cu calls, made of the driver's, and no more of each than it
// asks. The two number their errors alike, and share their streams.

#include <cuda_runtime_api.h>

#include <bit>

#include "gpu/platform/cuda/driver.hpp"
#include "gpu/platform/cuda/driver_only/kernels.hpp"

namespace nybble::gpu {
namespace {

struct RuntimeCalls {
  NYBBLE_DRIVER_CALL(start, cuInit);
  NYBBLE_DRIVER_CALL(version, cuDriverGetVersion);
  NYBBLE_DRIVER_CALL(error_string, cuGetErrorString);
  NYBBLE_DRIVER_CALL(count_devices, cuDeviceGetCount);
  NYBBLE_DRIVER_CALL(device_name, cuDeviceGetName);
  NYBBLE_DRIVER_CALL(device_attribute, cuDeviceGetAttribute);
  NYBBLE_DRIVER_CALL(function_attribute, cuFuncGetAttribute);
  NYBBLE_DRIVER_CALL(set_function_attribute, cuFuncSetAttribute);
  NYBBLE_DRIVER_CALL(active_clusters, cuOccupancyMaxActiveClusters);
  NYBBLE_DRIVER_CALL(launch, cuLaunchKernelEx);
  NYBBLE_DRIVER_CALL(allocate, cuMemAllocAsync);
  NYBBLE_DRIVER_CALL(release, cuMemFreeAsync);
  NYBBLE_DRIVER_CALL(allocate_now, cuMemAlloc);
  NYBBLE_DRIVER_CALL(release_now, cuMemFree);
  NYBBLE_DRIVER_CALL(fill, cuMemsetD8Async);
  NYBBLE_DRIVER_CALL(copy, cuMemcpyAsync);
  NYBBLE_DRIVER_CALL(synchronize, cuStreamSynchronize);
};

/// Throws if there is no driver, or a very old one.
const RuntimeCalls& calls() {
  static const RuntimeCalls all;
  return all;
}

cudaError_t status(CUresult result) { return static_cast<cudaError_t>(result); }
CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

CUlaunchConfig config_of(const cudaLaunchConfig_t& config) {
  static_assert(sizeof(CUlaunchAttribute) == sizeof(cudaLaunchAttribute) &&
                offsetof(CUlaunchAttribute, value) == offsetof(cudaLaunchAttribute, val) &&
                int{CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION} == cudaLaunchAttributeClusterDimension &&
                int{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION} ==
                    cudaLaunchAttributeProgrammaticStreamSerialization);
  return {config.gridDim.x,
          1,
          1,
          config.blockDim.x,
          1,
          1,
          static_cast<unsigned>(config.dynamicSmemBytes),
          config.stream,
          reinterpret_cast<CUlaunchAttribute*>(config.attrs),
          config.numAttrs};
}

}  // namespace
}  // namespace nybble::gpu

using nybble::gpu::address;
using nybble::gpu::calls;
using nybble::gpu::config_of;
using nybble::gpu::function_for;
using nybble::gpu::status;

cudaError_t cudaGetDeviceCount(int* count) {
  constexpr int kLeastVersion = 12040;  // The first that lists a library's kernels.
  int version = 0;
  try {
    calls().version(&version);
  } catch (const nybble::Error&) {
    return cudaErrorInsufficientDriver;
  }
  if (version < kLeastVersion) return cudaErrorInsufficientDriver;
  const CUresult started = calls().start.unchecked(0);
  return status(started == CUDA_SUCCESS ? calls().count_devices.unchecked(count) : started);
}

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInsufficientDriver) return "nybble needs NVIDIA's driver 550 or later";
  const char* words = nullptr;
  return calls().error_string.unchecked(static_cast<CUresult>(error), &words) == CUDA_SUCCESS
             ? words
             : "unknown error";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  CUdevice device = 0;
  nybble::gpu::driver().device_at(&device, index);
  const auto attribute = [&](CUdevice_attribute name) {
    int value = 0;
    calls().device_attribute(&value, name, device);
    return value;
  };
  properties->major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  properties->minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  properties->multiProcessorCount = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  properties->warpSize = attribute(CU_DEVICE_ATTRIBUTE_WARP_SIZE);
  properties->sharedMemPerBlockOptin = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  properties->sharedMemPerMultiprocessor =
      attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
  return status(calls().device_name.unchecked(properties->name, sizeof(properties->name), device));
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  return status(calls().function_attribute.unchecked(&attributes->ptxVersion, CU_FUNC_ATTRIBUTE_PTX_VERSION,
                                                     function_for(kernel)));
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute name, int value) {
  static_assert(int{CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES} ==
                cudaFuncAttributeMaxDynamicSharedMemorySize);
  return status(calls().set_function_attribute.unchecked(function_for(kernel),
                                                         static_cast<CUfunction_attribute>(name), value));
}

cudaError_t cudaOccupancyMaxActiveClusters(int* count, const void* kernel, const cudaLaunchConfig_t* config) {
  const CUlaunchConfig own = config_of(*config);
  return status(calls().active_clusters.unchecked(count, function_for(kernel), &own));
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  const CUlaunchConfig own = config_of(*config);
  return status(calls().launch.unchecked(&own, function_for(kernel), arguments, nullptr));
}

// On Windows, the driver of data-centre GPUs has no pools of memory.

cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t stream) {
  CUdeviceptr memory = 0;
  CUresult result = calls().allocate.unchecked(&memory, bytes, stream);
  if (result == CUDA_ERROR_NOT_SUPPORTED) result = calls().allocate_now.unchecked(&memory, bytes);
  *data = std::bit_cast<void*>(memory);
  return status(result);
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t stream) {
  const CUresult result = calls().release.unchecked(address(data), stream);
  if (result != CUDA_ERROR_NOT_SUPPORTED) return status(result);
  calls().synchronize(stream);
  return status(calls().release_now.unchecked(address(data)));
}

// The runtime takes no bytes at a null pointer, which the driver need not.

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return bytes == 0 ? cudaSuccess
                    : status(calls().fill.unchecked(address(data), static_cast<unsigned char>(value), bytes,
                                                    stream));
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return bytes == 0 ? cudaSuccess : status(calls().copy.unchecked(address(to), address(from), bytes, stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return status(calls().synchronize.unchecked(stream));
}
