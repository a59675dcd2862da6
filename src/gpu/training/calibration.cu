// Calibrated rounding: a thread for each block's scale, then a thread for each row.
//
// A row's columns must be rounded in turn, so rows are all the parallelism there is. Blocks are small, to
// spread them over the multiprocessors. A wave's threads read the same shares, and keep their errors side by
// side.

#include "gpu/primitives.hpp"
#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

template <class Calibrator>
struct SearchScales {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Calibrator calibrator;
  calibration::ScaleSearch problem;
  int64_t blocks;

  NYBBLE_DEVICE void operator()() const {
    NYBBLE_NO_UNROLL
    for (int64_t block = grid_thread_index(); block < blocks; block += grid_threads())
      calibrator.choose_scale(problem, block);
  }
};

template <class Calibrator>
struct RoundWithFeedback {
  static constexpr int kThreads = 64;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Calibrator calibrator;
  calibration::Feedback problem;

  NYBBLE_DEVICE void operator()() const {
    const int64_t row = grid_thread_index();
    if (row >= problem.q.rows) return;
    NYBBLE_NO_UNROLL
    for (int64_t panel = 0; panel < ceil_div(problem.q.cols, calibration::kPanel); ++panel)
      calibrator.round_panel(problem, row, panel, problem.errors + row, problem.q.rows);
  }
};

}  // namespace

void search_scales(const calibration::ScaleSearch& problem, const Stream& stream) {
  const int64_t blocks = problem.blocks();
  if (blocks == 0) return;
  calibration::visit_calibrator(problem.q.format, [&]<class Calibrator>(const Calibrator& calibrator) {
    using Kernel = SearchScales<Calibrator>;
    launch(Kernel{calibrator, problem, blocks},
           Grid{blocks_to_stride(stream.gpu(), blocks, Kernel::kThreads)}, stream);
  });
}

void round_with_feedback(const calibration::Feedback& problem, const Stream& stream) {
  calibration::visit_calibrator(problem.q.format, [&]<class Calibrator>(const Calibrator& calibrator) {
    using Kernel = RoundWithFeedback<Calibrator>;
    launch(Kernel{calibrator, problem}, Grid{ceil_div(problem.q.rows, Kernel::kThreads)}, stream);
  });
}

}  // namespace nybble::gpu
