#include "gpu/blackwell/opt_in.hpp"

#include <cstdlib>

#include "core/fail.hpp"

namespace nybble::gpu::blackwell {
namespace {

bool environment_opts_in() {
  static const std::string value = [] {
    const char* found = std::getenv("NYBBLE_BLACKWELL_FP4");
    return found != nullptr ? found : "";
  }();
  if (!value.empty() && value != "0" && value != "1")
    fail("NYBBLE_BLACKWELL_FP4 is {:?}; set it to 1 for Blackwell's own FP4 instructions, or to 0", value);
  return value == "1";
}

}  // namespace

std::string_view fp4_kernel_name(const Gpu& gpu) {
  if (gpu.code.suffix != device::Suffix::kArchitecture) return {};
  if (gpu.code.has(device::Feature::kTcgen05)) return kTcgen05Name;
  return gpu.code.has(device::Feature::kBlockScaledMma) ? kScaledMmaName : "";
}

bool has_opted_in(Format format, const Gpu& gpu, const detail::Overrides& overrides) {
  const std::string_view kernel = fp4_kernel_name(gpu);
  if (kernel.empty() || (format != Format::kNvfp4 && format != Format::kMxfp4)) return false;
  return overrides.kernel.empty() ? environment_opts_in() : kernel.starts_with(overrides.kernel);
}

}  // namespace nybble::gpu::blackwell
