#include "gpu/targets.hpp"

#include <algorithm>

#include "core/fail.hpp"

namespace nybble::gpu {
namespace {

using device::gfx;
using device::sm;
using device::Target;

Proof proof_on(Target gpu) {
  constexpr std::array kSimulated = {sm(80),     sm(86),     sm(89),      sm(100),     sm(120),
                                     gfx(0x90a), gfx(0x942), gfx(0x1030), gfx(0x1100), gfx(0x1201)};
  if (gpu == sm(90)) return Proof::kHardware;
  return std::ranges::count(kSimulated, gpu) > 0 ? Proof::kSimulated : Proof::kCompiled;
}

}  // namespace

Gpu with_code(Gpu gpu, const std::vector<std::string>& built) {
  const Target own = device::parse_target(gpu.architecture.c_str());
  for (const std::string& name : built) {
    const Target target = device::parse_target(name.c_str());
    // The oldest target is also there as PTX, which serves every later GPU, unless it has a suffix.
    const bool as_ptx = &name == &built.front() && target == sm(target.number) && own.at_least(target);
    const bool is_better =
        std::pair(target.number, target.suffix) > std::pair(gpu.code.number, gpu.code.suffix);
    if ((as_ptx || target.runs_on(own)) && is_better) gpu.code = target;
  }
  gpu.has_code = gpu.code.is_device();
  gpu.has_wgmma = gpu.code.has(device::Feature::kWgmma);
  gpu.proof = proof_on(own);
  return gpu;
}

void check_usable(Device device) {
  if (static_cast<size_t>(device.index) >= gpus().size())
    fail("there is no device {}; this machine has {}", name_of(device), gpus().size());
  const Gpu& gpu = gpus()[device.index];
  if (gpu.has_code) return;
  fail<Error>("{} ({}) is {}, but nybble was built for {}; {} and rebuild", name_of(device), gpu.name,
              gpu.architecture, fmt::join(built_targets(), ", "),
              device.type == DeviceType::kHip ? "add it to NYBBLE_HIP_TARGETS"
                                              : "if it is sm_80 or later, add it to NYBBLE_CUDA_TARGETS");
}

}  // namespace nybble::gpu
