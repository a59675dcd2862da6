// The table of multiply kernels, which drives selection, `nybble info` and the tests.

#include <algorithm>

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
    add(stream_kernels<kDecoding>());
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

const Kernels& table_for(const Request& request) {
  return table(decoding_of(request.problem.w.quantized).value_or(Decoding{}));
}

bool is_candidate(const Kernel& kernel, const Request& request) {
  return kernel.name.starts_with(request.overrides.kernel) && kernel.runs_on(request.gpu);
}

std::optional<Choice> cheapest(const Request& request, bool must_fuse) {
  const Problem& p = request.problem;
  // What is not fused takes another launch, or one for each further weight.
  const double unfused_cycles = kLaunchCycles * greater(p.fusion->joint.count - 1, 1);
  std::optional<Choice> best;
  for (const Kernel& kernel : table_for(request)) {
    if (!is_candidate(kernel, request)) continue;
    // The kernel that takes anything is a last resort, which is not worth pricing otherwise.
    if (kernel.reads == Reads::kAnyValues && best) continue;
    const bool fuses = kernel.fuses(p);
    std::optional<Plan> plan = fuses || !must_fuse ? kernel.plan(request) : std::nullopt;
    if (!plan) continue;
    if (!fuses) plan->cycles += unfused_cycles;
    if (!best || plan->cycles < best->plan.cycles) best.emplace(Choice{kernel, *plan});
  }
  return best;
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

std::optional<Choice> choose_fusing(const Request& request) { return cheapest(request, true); }

Choice choose(const Request& request) {
  if (const std::optional<Choice> best = cheapest(request, false)) return *best;
  const Problem& p = request.problem;
  const std::string_view forced = request.overrides.kernel;
  if (std::ranges::none_of(table_for(request),
                           [&](const Kernel& kernel) { return is_candidate(kernel, request); }))
    fail("{} has no kernel named {:?}; `nybble info` lists its kernels", request.gpu.name, forced);
  if (forced.empty()) fail("the result has too many tiles for one launch; multiply in pieces");
  const QuantizedView& w = p.w.quantized;
  throw detail::KernelDeclined(
      text("kernel {} declines {} tokens of {} times {} x {} of {} in blocks of {} x {}", forced, p.tokens,
           p.x.codes != nullptr ? name_of(p.x.codes->format) : name_of(p.x.values.dtype), w.rows, w.cols,
           name_of(w.format), w.block_rows, w.block_cols));
}

}  // namespace nybble::gpu
