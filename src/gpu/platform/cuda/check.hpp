#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "gpu/runtime.hpp"
#include "nybble/error.hpp"

namespace nybble::gpu {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that later calls do not report it again
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

}  // namespace nybble::gpu
