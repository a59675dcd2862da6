// Calibrated rounding. Threads share blocks, then strips of rows.

#include "cpu/threads.hpp"
#include "cpu/training.hpp"

namespace nybble::cpu {

void search_scales(const calibration::ScaleSearch& problem, const Call& call) {
  constexpr int64_t kBlocksEach = 64;
  const int64_t blocks = problem.blocks();
  const Team team(call, problem.q.numel() * 16);
  calibration::visit_calibrator(problem.q.format, [&](const auto& calibrator) {
    team.for_each(ceil_div(blocks, kBlocksEach), [&](int64_t task, int /*worker*/) {
      for (int64_t block = task * kBlocksEach; block < lesser((task + 1) * kBlocksEach, blocks); ++block)
        calibrator.choose_scale(problem, block);
    });
  });
}

void round_with_feedback(const calibration::Feedback& problem, const Call& call) {
  constexpr int64_t kStrip = 16;  // Rows that use a panel while it is in the cache.
  const QuantizedView& q = problem.q;
  const Team team(call, q.numel() * 16);
  calibration::visit_calibrator(q.format, [&](const auto& calibrator) {
    team.for_each(ceil_div(q.rows, kStrip), [&](int64_t strip, int /*worker*/) {
      for (int64_t panel = 0; panel < ceil_div(q.cols, calibration::kPanel); ++panel) {
        for (int64_t row = strip * kStrip; row < lesser((strip + 1) * kStrip, q.rows); ++row)
          calibrator.round_panel(problem, row, panel, problem.errors + row * q.cols, 1);
      }
    });
  });
}

}  // namespace nybble::cpu
