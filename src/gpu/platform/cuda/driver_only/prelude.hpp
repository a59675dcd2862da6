#pragma once

// Lets a C++ compiler make the host code of a CUDA file. It precedes the file, and follows the array
// `nybble_device_code`, which is what nvcc made of the same file. Kernels' bodies are parsed but never
// compiled, so the names that they use need only be declared.

#include <cuda_runtime_api.h>

#include <cmath>
#include <cstdint>

#include "gpu/platform/cuda/driver_only/kernels.hpp"

#define NYBBLE_HOST_CODE_ONLY

// NOLINTBEGIN(bugprone-reserved-identifier)
#undef __forceinline__
#define __forceinline__ inline
#define __noinline__
#define __builtin_assume(condition)

extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
void __trap();
void __syncthreads();
void __syncwarp();
template <class T>
T __shfl_sync(unsigned, T, int);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
unsigned __ballot_sync(unsigned, int);
int __popc(unsigned);
size_t __cvta_generic_to_shared(const void*);
unsigned atomicMax(unsigned*, unsigned);
float __fmaf_rn(float, float, float);
extern "C" float rsqrtf(float) noexcept;
unsigned __funnelshift_l(unsigned, unsigned, unsigned);
unsigned __byte_perm(unsigned, unsigned, unsigned);
unsigned __dp4a(unsigned, unsigned, unsigned);
unsigned __vabsdiffu4(unsigned, unsigned);
unsigned __vmaxu2(unsigned, unsigned);
// NOLINTEND(bugprone-reserved-identifier)

namespace nybble::gpu {

template <class Kernel>
inline const NamedKernel kNamed{nybble_device_code, typeid(Kernel), sizeof(Kernel)};

template <class Kernel>
const void* function_of() {
  return &kNamed<Kernel>;
}

}  // namespace nybble::gpu
