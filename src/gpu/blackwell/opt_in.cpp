#include "gpu/blackwell/opt_in.hpp"

#include <cstdlib>

#include "core/fail.hpp"
#include "gpu/convert/with_cvt.hpp"
#include "gpu/linear/fp4/operands.hpp"

namespace nybble::gpu::blackwell {
namespace {

/// Arranging a weight triples its traffic. Up to here that should cost more than the portable kernels'
/// arithmetic, and they read it once.
constexpr int64_t kMostPortableTokens = 64;

struct NativeKernel {
  std::string_view name;
  device::Feature needs;
  Fp4Launcher launcher;
};

constexpr std::array kNativeKernels = {
#ifdef NYBBLE_WITH_TCGEN05
    NativeKernel{"tcgen05", device::Feature::kTcgen05, launch_tcgen05},
#endif
#ifdef NYBBLE_WITH_SCALED_MMA
    NativeKernel{"scaled_mma", device::Feature::kBlockScaledMma, launch_scaled_mma},
#endif
};

/// Null if there is none.
const NativeKernel* kernel_for(const Gpu& gpu) {
  if (gpu.code.suffix != device::Suffix::kArchitecture) return nullptr;
  for (const NativeKernel& kernel : kNativeKernels) {
    if (gpu.code.has(kernel.needs)) return &kernel;
  }
  return nullptr;
}

bool environment_opts_in() {
  static const std::string value = [] {
    const char* found = std::getenv("NYBBLE_BLACKWELL_FP4");
    return found != nullptr ? found : "";
  }();
  if (!value.empty() && value != "0" && value != "1")
    fail("NYBBLE_BLACKWELL_FP4 is {:?}; set it to 1 for Blackwell's own FP4 instructions, or to 0", value);
  return value == "1";
}

/// Null unless the call has opted in, and `format` is one that the hardware knows.
const NativeKernel* chosen_kernel(Format format, const Stream& stream) {
  if (format != Format::kNvfp4 && format != Format::kMxfp4) return nullptr;
  const NativeKernel* kernel = kernel_for(stream.gpu());
  if (kernel == nullptr) return nullptr;
  const std::string_view forced = stream.context().overrides.kernel;
  return (forced.empty() ? environment_opts_in() : forced == kernel->name) ? kernel : nullptr;
}

/// The kernels count rows, columns and items in 32 bits.
bool fits(const Linear& problem) {
  constexpr int64_t kMost = int64_t{1} << 30;
  const QuantizedView& w = problem.w.quantized;
  return problem.tokens <= kMost && w.rows <= kMost && w.cols <= kMost &&
         ceil_div(problem.tokens, kLines) * ceil_div(w.rows, kLines) <= kMost;
}

}  // namespace

std::optional<KernelInfo> native_kernel(const Gpu& gpu) {
  const NativeKernel* kernel = kernel_for(gpu);
  if (kernel == nullptr) return {};
  return KernelInfo{.name = std::string(kernel->name), .proof = Proof::kSimulated, .is_opt_in = true};
}

bool try_quantize(const Source& x, const QuantizedView& q, ScaleRule rule, const Stream& stream) {
  if (rule == ScaleRule::kSearch || chosen_kernel(q.format, stream) == nullptr) return false;
  quantize_with_cvt(x, q, rule, stream);
  return true;
}

bool try_dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream) {
  return chosen_kernel(w.quantized.format, stream) != nullptr &&
         try_dequantize_with_cvt(w, out, dtype, stream);
}

bool try_linear(const QuantizedView& x, const Linear& problem, const Stream& stream) {
  const NativeKernel* kernel = chosen_kernel(x.format, stream);
  if (kernel == nullptr || x.format != problem.w.quantized.format || problem.offsets != nullptr ||
      !fits(problem))
    return false;
  if (problem.tokens <= kMostPortableTokens && stream.context().overrides.kernel.empty()) return false;
  multiply(kernel->launcher, x, problem, stream);
  return true;
}

}  // namespace nybble::gpu::blackwell
