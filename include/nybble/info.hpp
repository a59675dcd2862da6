#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "nybble/context.hpp"
#include "nybble/error.hpp"

namespace nybble {

/// The strongest evidence that nybble's authors have for a kernel on an architecture.
enum class Proof : std::uint8_t { kCompiled, kSimulated, kHardware };

struct KernelInfo {
  std::string name;
  Proof proof = Proof::kCompiled;
  bool is_opt_in = false;  ///< It runs only if the environment has NYBBLE_BLACKWELL_FP4=1.
};

struct DeviceInfo {
  Device device;
  std::string name;
  std::string architecture;         ///< Such as "sm_90", or a CPU's best instruction set.
  std::vector<KernelInfo> kernels;  ///< The multiply kernels that this build can run on it.
};

NYBBLE_API std::string_view version();

/// The instruction sets and GPU targets built in, such as "avx2" and "sm_90a".
NYBBLE_API std::vector<std::string> targets();

/// The CPU, then each GPU that a built-in back end finds.
NYBBLE_API std::vector<DeviceInfo> devices();

/// Waits for the work queued on the context's stream.
NYBBLE_API void synchronize(Device device, const Context& context = {});

/// "cpu", "cuda:0", "hip:0" or "sycl:0".
NYBBLE_API std::string name_of(Device device);

}  // namespace nybble
