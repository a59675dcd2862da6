// Reads a buffer and does nothing with it. No multiply over as many bytes can be much faster.

#include <cuda_runtime.h>

#include <cstdint>

namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 8;

__device__ uint32_t load_and_fold(const uint4* address) {
  uint4 chunk;
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "l"(address));
  return chunk.x + chunk.y + chunk.z + chunk.w;
}

__device__ uint32_t read_batch(const uint4* chunks, int64_t first, int64_t count) {
  uint32_t sum = 0;
#pragma unroll
  for (int i = 0; i < kLoadsInFlight; ++i) {
    sum += load_and_fold(chunks + min(first + i * kThreads, count - 1));
  }
  return sum;
}

// The first batch is read before the previous kernel has ended, as a multiply may prefetch its weights.
__global__ void __launch_bounds__(kThreads) read_all(uint4* chunks, int64_t count) {
  constexpr int64_t kBatch = kThreads * kLoadsInFlight;
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  int64_t first = blockIdx.x * kBatch + threadIdx.x;
  uint32_t sum = first < count ? read_batch(chunks, first, count) : 0;
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
  while ((first += gridDim.x * kBatch) < count) sum += read_batch(chunks, first, count);
  if (sum == 1) chunks->x = 0;  // Keeps the loads alive.
}

}  // namespace

extern "C" int read_floor(uint4* chunks, int64_t bytes, int blocks, int overlap, cudaStream_t stream) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kThreads), 0,
                                  stream,       &attribute,     overlap != 0 ? 1U : 0U};
  return cudaLaunchKernelEx(&config, read_all, chunks, bytes / 16);
}
