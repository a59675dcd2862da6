#pragma once

// The table's rows for the kernel in pipeline.hpp, and their launch.

#include <atomic>

#include "gpu/linear/kernel.hpp"
#include "gpu/linear/wgmma/pipeline.hpp"
#include "gpu/linear/wgmma/plan.hpp"

namespace nybble::gpu {

/// A new number for HandOver, of a kind that no other data is likely to hold.
inline uint64_t next_ticket() {
  static std::atomic<uint64_t> tickets = 0x9E3779B97F4A7C15;
  return ++tickets;
}

template <class Loop, WgmmaShape kShape>
void launch_wgmma(const Problem& problem, const Plan& plan, const Stream& stream) {
  const Schedule& s = problem.schedule;
  const auto box_tokens = static_cast<int>(lesser<int64_t>(s.tile_tokens, problem.tokens));
  const auto last_tokens = static_cast<int>(problem.groups.exist() ? 0 : problem.tokens % box_tokens);
  const auto map_of = [&](int tokens) {
    return kShape.rounds()
               ? swizzled_tensor_map(problem.rounded.codes, problem.tokens, problem.rounded.codes.stride,
                                     tokens)
               : swizzled_tensor_map(problem.terms.count > 1 ? problem.terms.values : problem.x.values,
                                     problem.tokens, problem.w.quantized.cols, tokens);
  };
  std::shared_ptr<void> scratch;
  HandOver hand_over;
  if (s.spread > 0) {
    const int64_t sums = plan.blocks * WgmmaShape::kRows * kShape.tokens / 4;
    scratch = stream.scratch(sums * sizeof(FourSums) + plan.blocks * sizeof(uint64_t));
    auto* first = static_cast<FourSums*>(scratch.get());
    hand_over = {first, reinterpret_cast<uint64_t*>(first + sums), next_ticket()};
  }
  const Grid grid{.blocks = plan.blocks,
                  .shared_bytes = plan.shared_bytes,
                  .cluster = s.split * s.together,
                  .overlaps = true,
                  .is_ordered = s.spread > 0};
  with_activation_type(problem, [&]<class T>(T) {
    // A loop for terms, which are always bfloat16, has no decoder for float16.
    if constexpr (requires { typename Loop::template DecoderFor<T>; })
      launch(
          WgmmaPipeline<Loop, T, kShape>{.x_map = map_of(box_tokens),
                                         .p = problem,
                                         .stages = plan.stages,
                                         .stage_bytes = kShape.stage_bytes(problem.layout),
                                         .x_at = kShape.panels_bytes(problem.layout),
                                         .box_tokens = box_tokens,
                                         .hand_over = hand_over,
                                         .last_x_map = last_tokens > 0 ? map_of(last_tokens) : CUtensorMap{}},
          grid, stream);
  });
}

template <class Loop, WgmmaShape kShape>
Kernel wgmma_row() {
  return {.name = tile_name(family_name("wgmma", kShape.rounding), kShape.tokens, WgmmaShape::kRows),
          .reads = kShape.rounds() ? Reads::kRounded : Reads::kAlignedValues,
          .takes_terms = kShape.rounds() ? TakesTerms::kNo : TakesTerms::kFolding,
          .splits_in_clusters = true,
          .runs_on = [](const Gpu& gpu) { return gpu.has_wgmma; },
          .fuses = [](const Problem& p) { return wgmma_fuses(p, kShape); },
          .plan =
              [](const Request& request) {
                return plan_wgmma(request, kShape, Loop::template DecoderFor<BFloat16>::kTableBytes);
              },
          .launch = launch_wgmma<Loop, kShape>};
}

}  // namespace nybble::gpu
