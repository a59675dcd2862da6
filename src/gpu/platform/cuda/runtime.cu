#include <iterator>
#include <mutex>
#include <sstream>

#include "gpu/platform/cuda/check.hpp"
#include "gpu/platform/cuda/driver.hpp"
#include "gpu/primitives.hpp"
#include "gpu/targets.hpp"

namespace nybble::gpu {
namespace {

/// Never run. It is built for every target, so the driver can be asked about it.
struct Probe {
  static constexpr int kThreads = kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 1;

  NYBBLE_DEVICE void operator()() const {}
};

cudaStream_t handle_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

cudaLaunchAttribute cluster_attribute(int size) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  return attribute;
}

void allow_all_shared_memory(const void* function, const Gpu& gpu) {
  check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, gpu.shared_per_block),
        "raise a kernel's shared memory limit");
}

Gpu describe(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "describe a device");
  return with_code({.device = {DeviceType::kCuda, index},
                    .name = properties.name,
                    .architecture = "sm_" + std::to_string(properties.major * 10 + properties.minor),
                    .multiprocessors = properties.multiProcessorCount,
                    .wave_size = properties.warpSize,
                    .shared_per_block = static_cast<int>(properties.sharedMemPerBlockOptin),
                    .shared_per_multiprocessor = static_cast<int>(properties.sharedMemPerMultiprocessor)},
                   built_targets());
}

/// Adds the facts that need the device's context, which must be current.
Gpu with_launch_facts(Gpu gpu) {
  const void* function = function_of<Probe>();
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, function), "load nybble's kernels");
  // Code built for an older target has no wait in it, whatever it runs on.
  gpu.overlaps_launches = attributes.ptxVersion >= 90;
  gpu.clusters[1] = gpu.multiprocessors;
  if (!gpu.has_wgmma) return gpu;
  allow_all_shared_memory(function, gpu);
  for (int size = 2; size <= kMaxClusterSize; ++size) {
    cudaLaunchAttribute cluster = cluster_attribute(size);
    const cudaLaunchConfig_t config{
        dim3(size), dim3(Probe::kThreads), static_cast<size_t>(gpu.shared_per_block), nullptr, &cluster, 1};
    check(cudaOccupancyMaxActiveClusters(&gpu.clusters[size], function, &config), "count clusters");
  }
  return gpu;
}

/// Retained on first use, and never released, as the runtime does.
CUcontext primary_context(int index) {
  struct Slot {
    std::once_flag once;
    CUcontext context = nullptr;
  };
  static auto* slots = new Slot[gpus().size()];  // Never freed: a static tensor may be released last of all.
  Slot& slot = slots[index];
  std::call_once(slot.once, [&] {
    CUdevice device = 0;
    driver().device_at(&device, index);
    driver().retain_primary_context(&slot.context, device);
  });
  return slot.context;
}

/// Makes a context of the device current: the caller's own if it is on that device, else the primary one.
/// Returns whether it pushed one, for `leave_device` to pop. cudaSetDevice will not do: it drops the caller's
/// context, and switching back creates one on a device that may never have been used.
bool enter_device(int index) {
  CUcontext current = nullptr;
  driver().current_context(&current);
  if (current != nullptr) {
    CUdevice wanted = 0;
    CUdevice found = 0;
    driver().device_at(&wanted, index);
    if (driver().current_device.unchecked(&found) == CUDA_SUCCESS && found == wanted) return false;
  }
  driver().push_context(primary_context(index));
  return true;
}

void leave_device(bool pushed) {
  CUcontext popped = nullptr;
  if (pushed) static_cast<void>(driver().pop_context.unchecked(&popped));
}

/// Asked on a device's first use, so that listing devices starts no context on any.
const Gpu& ready_gpu(int index) {
  struct Slot {
    std::once_flag once;
    Gpu gpu;
  };
  static std::vector<Slot> slots(gpus().size());
  Slot& slot = slots[index];
  std::call_once(slot.once, [&] { slot.gpu = with_launch_facts(gpus()[index]); });
  return slot.gpu;
}

}  // namespace

std::vector<std::string> built_targets() {
  std::istringstream names(NYBBLE_CUDA_TARGETS);
  return {std::istream_iterator<std::string>(names), {}};
}

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> all = [] {
    int count = 0;
    if (cudaGetDeviceCount(&count) != cudaSuccess) count = 0;
    std::vector<Gpu> found(count);
    for (int index = 0; index < count; ++index) found[index] = describe(index);
    return found;
  }();
  return all;
}

Stream::Stream(const Call& call) : call_(call) {
  const int index = call.device.index;
  if (int count = 0; gpus().empty()) check(cudaGetDeviceCount(&count), "find a device");
  check_usable(call.device);
  to_restore_ = enter_device(index) ? 1 : 0;
  try {
    gpu_ = &ready_gpu(index);
  } catch (...) {
    leave_device(to_restore_ != 0);
    throw;
  }
}

Stream::~Stream() { leave_device(to_restore_ != 0); }

std::shared_ptr<void> Stream::allocate(size_t bytes) const {
  if (bytes == 0) return nullptr;
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, handle_of(context())), "allocate memory");
  return {data, [stream = handle_of(context()), index = call_.device.index](void* memory) {
            try {
              const bool pushed = enter_device(index);
              cudaFreeAsync(memory, stream);
              leave_device(pushed);
            } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the driver has shut down, and freed it.
            }
          }};
}

void Stream::zero(void* data, size_t bytes) const {
  check(cudaMemsetAsync(data, 0, bytes, handle_of(context())), "clear memory");
}

void Stream::copy(void* to, const void* from, size_t bytes) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_of(context())), "copy memory");
}

void Stream::synchronize() const {
  check(cudaStreamSynchronize(handle_of(context())), "finish a stream's work");
}

void launch_function(const void* function, const void* argument, const Grid& grid, const Stream& stream,
                     ConfiguredContexts& configured) {
  constexpr int kSharedWithoutAsking = 48 * 1024;
  const Gpu& gpu = stream.gpu();
  if (grid.shared_bytes > kSharedWithoutAsking) {
    unsigned long long context = 0;
    driver().context_id(nullptr, &context);
    std::atomic<uint64_t>& latest = configured.at(gpu.device.index % configured.size());
    if (latest != context + 1) allow_all_shared_memory(function, gpu);
    latest = context + 1;
  }
  if (grid.blocks > std::numeric_limits<int>::max())
    check(cudaErrorInvalidConfiguration, "launch so many blocks");

  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (grid.cluster > 1) attributes[count++] = cluster_attribute(grid.cluster);
  if (grid.overlaps && gpu.overlaps_launches && !stream.context().overrides.serial_launches) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config{dim3(static_cast<unsigned>(grid.blocks)),
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  handle_of(stream.context()),
                                  attributes.data(),
                                  count};
  void* arguments[] = {const_cast<void*>(argument)};
  check(cudaLaunchKernelExC(&config, function, arguments), "launch a kernel");
}

}  // namespace nybble::gpu
