#pragma once

// One wave's ldmatrix and mma.sync on given fragments. It is compiled for CUDA and for the simulator.

#include "gpu/primitives.hpp"

namespace nybble::gpu {

/// By lane.
struct Fragments {
  Chunk a[32];
  Chunk b[32];  ///< Two right operands.
  float d[32][2][4];
  Chunk loaded[32][2];  ///< `a` through ldmatrix, plain and transposed.
};

/// `fragments` is host memory.
void run_on_cuda(Fragments& fragments, DType dtype);

struct FragmentKernel {
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr Grid kGrid{.shared_bytes = sizeof(Fragments::a), .threads = kThreads};

  Fragments* fragments;
  DType dtype;

  NYBBLE_DEVICE void operator()() const {
    Fragments& f = *fragments;
    const int lane = lane_index();
    for (int i = 0; i < 2; ++i) {
      const uint32_t* b = f.b[lane].word + 2 * i;
      if (dtype == DType::kBFloat16)
        mma_16x8x16<BFloat16>(f.d[lane][i], f.a[lane], b[0], b[1]);
      else
        mma_16x8x16<Float16>(f.d[lane][i], f.a[lane], b[0], b[1]);
    }
    auto* rows = &at<Chunk>(shared_memory());
    rows[lane] = f.a[lane];
    sync_block();
    f.loaded[lane][0] = load_matrices(&rows[lane * 5 % 32]);
    f.loaded[lane][1] = load_transposed_matrices(&rows[lane * 5 % 32]);
  }
};

}  // namespace nybble::gpu
