#include "cli/info.hpp"

#include <array>

#include "nybble/device/target.hpp"

namespace nybble::cli {
namespace {

/// Empty for a CPU, and for a GPU that the table lacks.
std::string products_of(const std::string& target) { return device::parse_target(target.c_str()).products(); }

}  // namespace

DeviceInfo choose_device(const std::string& name) {
  const std::vector<DeviceInfo> present = devices();
  std::vector<std::string> names;
  for (const DeviceInfo& each : present) {
    names.push_back(name_of(each.device));
    const bool is_usable_gpu = each.device.type != DeviceType::kCpu && !each.kernels.empty();
    if (name == names.back() || name + ":0" == names.back() || (name == "auto" && is_usable_gpu)) return each;
  }
  if (name != "auto") fail("--device is {:?}; this machine and build have {}", name, fmt::join(names, ", "));
  return present.front();
}

Outcome info() {
  // In the order of Proof.
  constexpr std::array<const char*, 3> kProofs = {"compiled", "simulated", "hardware"};
  constexpr std::array<const char*, 3> kProofTexts = {"only compiled", "run in a simulator",
                                                      "run on hardware"};
  Outcome outcome{.json = {{"version", version()}, {"targets", targets()}, {"devices", Json::array()}},
                  .text = text("nybble {}\ntargets: {}\n", version(), fmt::join(targets(), ", "))};
  std::vector<std::vector<std::string>> gpu_targets;
  for (const std::string& target : targets()) {
    if (!products_of(target).empty()) gpu_targets.push_back({"  " + target, products_of(target)});
  }
  outcome.text += table("<<", gpu_targets);
  for (const DeviceInfo& device : devices()) {
    Json kernels = Json::array();
    std::vector<std::vector<std::string>> rows;
    for (const KernelInfo& kernel : device.kernels) {
      const auto proof = static_cast<size_t>(kernel.proof);
      kernels.push_back(
          {{"name", kernel.name}, {"proof", kProofs.at(proof)}, {"is_opt_in", kernel.is_opt_in}});
      rows.push_back(
          {"  " + kernel.name, text("{}{}", kProofTexts.at(proof),
                                    kernel.is_opt_in ? "; opt in with NYBBLE_BLACKWELL_FP4=1" : "")});
    }
    outcome.json["devices"].push_back({{"device", name_of(device.device)},
                                       {"name", device.name},
                                       {"architecture", device.architecture},
                                       {"products", products_of(device.architecture)},
                                       {"kernels", kernels}});
    outcome.text += text("\n{}: {} ({})\n{}", name_of(device.device), device.name, device.architecture,
                         rows.empty() ? "  this build has no kernels for it\n" : table("<<", rows));
  }
  return outcome;
}

}  // namespace nybble::cli
