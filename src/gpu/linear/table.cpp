// The table of multiply kernels, which drives selection, `nybble info` and the tests.

#include "core/fail.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

/// Rows have the same names for every Decoding.
const Kernels& table(Decoding decoding) {
  static const auto tables = for_each_decoding([]<Decoding kDecoding>() {
    Kernels all;
    const auto add = [&](const Kernels& rows) { all.insert(all.end(), rows.begin(), rows.end()); };
#ifdef NYBBLE_WITH_HOPPER
    add(wgmma_kernels<kDecoding>());
#endif
#ifdef NYBBLE_WITH_MMA
    add(skinny_kernels<kDecoding>());
    add(mma_kernels<kDecoding>());
#endif
#ifdef NYBBLE_PLATFORM_HIP
    add(matrix_kernels(kDecoding));
#endif
    add({fma_kernel()});
#ifdef NYBBLE_WITH_TCGEN05
    add({tcgen05_kernel()});
#endif
#ifdef NYBBLE_WITH_SCALED_MMA
    add({scaled_mma_kernel()});
#endif
    return all;
  });
  return tables.at(static_cast<size_t>(decoding));
}

}  // namespace

std::vector<KernelInfo> linear_kernels(const Gpu& gpu) {
  std::vector<KernelInfo> kernels;
  for (const Kernel& kernel : table({})) {
    if (gpu.has_code && kernel.runs_on(gpu))
      kernels.push_back({kernel.name, kernel.is_opt_in ? Proof::kSimulated : gpu.proof, kernel.is_opt_in});
  }
  return kernels;
}

Choice choose(const Request& request) {
  const Problem& p = request.problem;
  const std::string_view forced = request.overrides.kernel;
  const Kernel* best = nullptr;
  Plan best_plan;
  bool is_named = false;
  for (const Kernel& kernel : table(decoding_of(p.w.quantized).value_or(Decoding{}))) {
    if (!kernel.name.starts_with(forced) || !kernel.runs_on(request.gpu)) continue;
    is_named = true;
    // The kernel that takes anything is a last resort, which is not worth pricing otherwise.
    if (kernel.reads == Reads::kAnyValues && best != nullptr) continue;
    const std::optional<Plan> plan = kernel.plan(request);
    if (!plan || (best != nullptr && plan->cycles >= best_plan.cycles)) continue;
    best = &kernel;
    best_plan = *plan;
  }
  if (best != nullptr) return {*best, best_plan};
  if (!is_named)
    fail("{} has no kernel named {:?}; `nybble info` lists its kernels", request.gpu.name, forced);
  if (forced.empty()) fail("the result has too many tiles for one launch; multiply in pieces");
  const QuantizedView& w = p.w.quantized;
  throw detail::KernelDeclined(
      text("kernel {} declines {} tokens of {} times {} x {} of {} in blocks of {} x {}", forced, p.tokens,
           p.x.codes != nullptr ? name_of(p.x.codes->format) : name_of(p.x.values.dtype), w.rows, w.cols,
           name_of(w.format), w.block_rows, w.block_cols));
}

}  // namespace nybble::gpu
