#include "gpu/targets.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "gpu/generations.hpp"

namespace nybble::gpu {
namespace {

using device::gfx;
using device::sm;
using device::Target;

Proof proof_on(Target gpu) {
  constexpr std::array kSimulated = {sm(75),     sm(80),     sm(86),      sm(89),      sm(100),    sm(120),
                                     gfx(0x90a), gfx(0x942), gfx(0x1030), gfx(0x1100), gfx(0x1201)};
  if (gpu == sm(90)) return Proof::kHardware;
  return std::ranges::count(kSimulated, gpu) > 0 ? Proof::kSimulated : Proof::kCompiled;
}

/// The target that is also there as PTX, which serves every later GPU: the oldest without a suffix, though
/// Turing only if there is no other. cmake/cuda.cmake chooses it likewise.
Target portable_target(const std::vector<std::string>& built) {
  Target portable;
  for (const std::string& name : built) {
    const Target target = device::parse_target(name.c_str());
    if (target == sm(target.number) && (portable.is_host() || is_turing(portable))) portable = target;
  }
  return portable;
}

}  // namespace

Gpu with_code(Gpu gpu, const std::vector<std::string>& built) {
  const Target own = device::parse_target(gpu.architecture.c_str());
  const Target portable = portable_target(built);
  for (const std::string& name : built) {
    const Target target = device::parse_target(name.c_str());
    const bool as_ptx = target == portable && own.at_least(target);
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
                                              : "if it is sm_75 or later, add it to NYBBLE_CUDA_TARGETS");
}

}  // namespace nybble::gpu
