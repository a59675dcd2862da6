// The table of multiply kernels, which drives selection, `nybble info` and the tests.

#include <algorithm>

#include "core/fail.hpp"
#include "gpu/linear/inputs.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

const Kernels& table(Decoding decoding) {
  static const auto tables = for_each_decoding([]<Decoding kDecoding>() {
    Kernels all;
    const auto add = [&](const Kernels& rows) { all.insert(all.end(), rows.begin(), rows.end()); };
#ifdef NYBBLE_WITH_HOPPER
    add(wgmma_kernels<kDecoding>());
    if constexpr (kByteDecoding<kDecoding>) add(rounded_wgmma_kernels<*kByteDecoding<kDecoding>>());
#endif
#ifdef NYBBLE_WITH_MMA
    add(skinny_kernels<kDecoding>());
    add(mma_kernels<kDecoding>());
    if constexpr (kByteDecoding<kDecoding>) add(rounded_mma_kernels<*kByteDecoding<kDecoding>>());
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

/// For its names. int4 is the one format that every kernel has a row for.
const Kernels& every_row() { return table(Decoding::kInt4); }

Decoding decoding_for(const Request& request) {
  const Decoding decoding = decoding_of(request.problem.w.quantized).value_or(Decoding{});
  // Of int4's two decoders, only the more general can leave the scales to the sums.
  return decoding == Decoding::kInt4 && request.problem.keeps_weights ? Decoding::kAsymmetricInt4 : decoding;
}

const Kernels& table_for(const Request& request) { return table(decoding_for(request)); }

bool is_candidate(const Kernel& kernel, const Request& request) {
  return kernel.name.starts_with(request.overrides.kernel) && kernel.runs_on(request.gpu);
}

std::optional<Plan> plan_with(const Kernel& kernel, const Request& request) {
  const Problem& p = request.problem;
  if (p.terms.count == 1 || kernel.reads == Reads::kAnyValues) return kernel.plan(request);
  if (kernel.takes_x_blocks && p.x_blocks.exist()) {
    Problem in_x_blocks = p;
    drop_terms_for_x_blocks(in_x_blocks);
    return kernel.plan({in_x_blocks, request.gpu, request.overrides});
  }
  if (kernel.takes_terms == TakesTerms::kNo || (p.keeps_weights && !kernel.can_keep_weights(p))) return {};
  const Problem stacked = with_terms_as_tokens(kernel, p);
  const Request for_terms{stacked, request.gpu, request.overrides};
  std::optional<Plan> plan = kernel.plan(for_terms);
  if (plan) plan->cycles *= launches_for_terms(kernel, p);
  // Unlike blocks, terms are made in two passes.
  if (plan && p.x_blocks.exist()) plan->cycles += kLaunchCycles;
  // A split through memory has paid for the second kernel already.
  if (plan && !folds_terms(kernel, p) && (plan->schedule.split == 1 || kernel.splits_in_clusters))
    plan->cycles += for_terms.part_cycles(1);
  return plan;
}

std::optional<Choice> cheapest(const Request& request) {
  const Problem& p = request.problem;
  // What is not fused takes another launch, or one for each further weight.
  const double unfused_cycles = kLaunchCycles * greater(p.fusion->joint.count - 1, 1);
  std::optional<Choice> best;
  for (const Kernel& kernel : table_for(request)) {
    if (!is_candidate(kernel, request)) continue;
    // The kernel that takes anything is a last resort, which is not worth pricing otherwise.
    if (kernel.reads == Reads::kAnyValues && best) continue;
    std::optional<Plan> plan = plan_with(kernel, request);
    if (!plan) continue;
    if (!kernel.fuses(p)) plan->cycles += unfused_cycles;
    if (!best || plan->cycles < best->plan.cycles) best.emplace(Choice{kernel, *plan});
  }
  return best;
}

}  // namespace

std::vector<KernelInfo> linear_kernels(const Gpu& gpu) {
  std::vector<KernelInfo> kernels;
  for (const Kernel& kernel : every_row()) {
    if (gpu.has_code && kernel.runs_on(gpu))
      kernels.push_back({kernel.name, kernel.is_opt_in ? Proof::kSimulated : gpu.proof, kernel.is_opt_in});
  }
  return kernels;
}

std::optional<Choice> choose_unsorted([[maybe_unused]] const Request& request) {
#ifdef NYBBLE_WITH_MMA
  static const auto kernels =
      for_each_decoding([]<Decoding kDecoding>() { return stream_kernel<kDecoding>(); });
  const Kernel& kernel = kernels.at(static_cast<size_t>(decoding_for(request)));
  if (!is_candidate(kernel, request)) return {};
  if (const std::optional<Plan> plan = kernel.plan(request)) return Choice{kernel, *plan};
#endif
  return {};
}

Choice choose(const Request& request) {
  if (const std::optional<Choice> best = cheapest(request)) return *best;
  const Problem& p = request.problem;
  const std::string_view forced = request.overrides.kernel;
  if (std::ranges::none_of(every_row(), [&](const Kernel& kernel) { return is_candidate(kernel, request); }))
    fail("{} has no kernel named {:?}; `nybble info` lists its kernels", request.gpu.name, forced);
  if (forced.empty()) fail("the result has too many tiles for one launch; multiply in pieces");
  const QuantizedView& w = p.w.quantized;
  throw detail::KernelDeclined(
      text("kernel {} declines {} tokens of {} times {} x {} of {} in blocks of {} x {}", forced, p.tokens,
           p.x.codes != nullptr ? name_of(p.x.codes->format) : name_of(p.x.values.dtype), w.rows, w.cols,
           name_of(w.format), w.block_rows, w.block_cols));
}

}  // namespace nybble::gpu
