// The GPU runtime of the simulator. NYBBLE_SIM_GPU names the device, and NYBBLE_SIM_SEED the schedule.

#include <algorithm>
#include <cstring>

#include "core/fail.hpp"
#include "gpu/primitives.hpp"
#include "gpu/targets.hpp"
#include "support/data.hpp"

namespace nybble::gpu {
namespace {

using test::setting;

#ifdef NYBBLE_PLATFORM_HIP
constexpr DeviceType kDeviceType = DeviceType::kHip;
constexpr const char* kDefaultGpu = NYBBLE_SIM_TARGET;
#else
constexpr DeviceType kDeviceType = DeviceType::kCuda;
constexpr const char* kDefaultGpu = "sm_90";
#endif

struct Model {
  std::string_view architecture;
  int wave_size;
  int shared_kib_per_block;
  std::string_view built_for = architecture;
};

constexpr std::array kModels = {
    Model{"sm_75", 32, 64},
    Model{"sm_80", 32, 163},
    Model{"sm_86", 32, 99},
    Model{"sm_89", 32, 99, "sm_80"},
    Model{"sm_90", 32, 227, "sm_90a"},
    Model{"sm_100", 32, 227, "sm_100a"},
    Model{"sm_120", 32, 99, "sm_120a"},
    // AMD
    Model{"gfx90a", 64, 64},
    Model{"gfx942", 64, 64},
    Model{"gfx1030", 32, 64},
    Model{"gfx1100", 32, 64},
    Model{"gfx1201", 32, 64},
};

Gpu simulated_gpu() {
  const std::string name = setting("NYBBLE_SIM_GPU", kDefaultGpu);
  const auto* model = std::ranges::find_if(
      kModels, [&](const Model& one) { return name == one.architecture || name == one.built_for; });
  if (model == kModels.end() || model->wave_size != kWaveSize) {
    fail("NYBBLE_SIM_GPU is {}, which is no GPU with waves of {}", name, kWaveSize);
  }
  sim::reseed(std::stoull(setting("NYBBLE_SIM_SEED", "1")));
  // Few, so that small problems already make blocks loop over items.
  const int multiprocessors = std::stoi(setting("NYBBLE_SIM_MULTIPROCESSORS", "8"));
  const int reserved_kib = model->shared_kib_per_block > 64 ? 1 : 0;
  Gpu gpu = with_code({.device = {kDeviceType},
                       .name = "simulator",
                       .architecture = std::string(model->architecture),
                       .multiprocessors = multiprocessors,
                       .wave_size = kWaveSize,
                       .shared_per_block = model->shared_kib_per_block * 1024,
                       .shared_per_multiprocessor = (model->shared_kib_per_block + reserved_kib) * 1024,
                       .overlaps_launches = true},
                      {std::string(model->built_for)});
  for (int size = 1; size <= (gpu.has_wgmma ? kMaxClusterSize : 1); ++size)
    gpu.clusters.at(size) = multiprocessors / size;
  return gpu;
}

}  // namespace

std::vector<std::string> built_targets() { return {gpus()[0].architecture}; }

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> all = {simulated_gpu()};
  return all;
}

Stream::Stream(const Call& call) : call_(call), gpu_(&gpus().at(call.device.index)) {}
Stream::~Stream() = default;

std::shared_ptr<void> Stream::allocate(size_t bytes) const { return sim::allocate_guarded(bytes, 64); }
void Stream::zero(void* data, size_t bytes) const { std::memset(data, 0, bytes); }
void Stream::copy(void* to, const void* from, size_t bytes) const { std::memcpy(to, from, bytes); }
void Stream::synchronize() const {}

}  // namespace nybble::gpu

void nybble::sim::launch(const gpu::Grid& grid, int most_threads, const gpu::Stream& stream,
                         const std::function<void()>& body) {
  const gpu::Gpu& gpu = stream.gpu();
  if (grid.blocks < 1 || grid.threads > lesser(most_threads, 1024) ||
      grid.shared_bytes > gpu.shared_per_block || gpu.clusters.at(grid.cluster) == 0 ||
      grid.blocks % grid.cluster != 0) {
    fail<Error>(
        "simulator: cannot launch {} blocks in clusters of {}, with {} threads and {} shared bytes each",
        grid.blocks, grid.cluster, grid.threads, grid.shared_bytes);
  }
  cluster.code = gpu.code;
  run(grid, gpu.wave_size, body);
}
