#pragma once

// What clang expects of ROCm's headers, which the build does without. It precedes every HIP file.

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
// NOLINTEND(bugprone-reserved-identifier)

#include <cstdlib>  // for clang's wrapper of <new>

struct dim3 {
  unsigned x, y, z;
};

extern "C" int hipLaunchKernel(const void*, dim3, dim3, void**, std::size_t, void*);
