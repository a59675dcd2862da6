// y[M, N] = x[M, K] * w[N, K]^T for FP4 x and w, on the tcgen05 of sm_100a, sm_103a and sm_110a. It is
// computed transposed, like every multiply here: a lane of tensor memory is a line of weights.
//
// Tile     128 weight rows x 128 tokens x 256 of K per stage.
// Roles    One thread copies. One issues the multiplies. Four warps each store the sums of 32 lanes.
// Columns  Two buffers of sums, so that one item is stored while the next is multiplied. Then each stage's
//          own scales: nothing orders a copy into tensor memory after the multiplies that read there before.
// Keeps    The tensor cores release a stage, and announce sums, themselves. K is never split, so reruns
//          match.

#include "gpu/linear/fp4/descriptors.hpp"
#include "gpu/linear/fp4/pipeline.hpp"

namespace nybble::gpu::blackwell {
namespace {

using tcgen05::TensorAddress;

template <class F>
struct Tcgen05Linear {
  static constexpr int kStoreWarps = kLines / kWaveSize;
  static constexpr int kCopyWarp = kStoreWarps;
  static constexpr int kIssueWarp = kStoreWarps + 1;
  static constexpr int kThreads = (kStoreWarps + 2) * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 1;

  using Scales = TileScales<F>;
  static constexpr int kBuffers = 2;
  static constexpr int kScalesAt = kBuffers * kLines;
  static constexpr int kColumns = tcgen05::allocation_for(kScalesAt + kTcgen05Stages * 2 * Scales::kColumns);

  struct Shared {
    Pipeline<F, kTcgen05Stages> pipeline;
    Barrier summed[kBuffers];
    Barrier drained[kBuffers];
    TensorAddress allocation;
  };

  Fp4Multiply p;

  static NYBBLE_DEVICE Shared& shared() { return at<Shared>(shared_memory()); }

  NYBBLE_DEVICE void operator()() const {
    const int warp = shuffle(static_cast<int>(thread_index()) / kWaveSize, 0);
    if (warp == kCopyWarp && elect_one()) {
      for (int buffer = 0; buffer < kBuffers; ++buffer) {
        shared().summed[buffer].init(1);
        shared().drained[buffer].init(kStoreWarps * kWaveSize);
      }
      shared().pipeline.init(1);
    }
    const tcgen05::Allocation<kColumns> columns(&shared().allocation);
    if (warp < kStoreWarps) store(columns.warp_address(), warp * kWaveSize);
    if (warp == kCopyWarp && elect_one()) shared().pipeline.produce(p);
    if (warp == kIssueWarp && elect_one()) issue(columns.address());
  }

  NYBBLE_DEVICE void issue(TensorAddress columns) const {
    auto& pipeline = shared().pipeline;
    Ring ring;
    Ring buffer;
    for_each_item(p, [&](const Work& /*work*/) {
      shared().drained[buffer.index].wait(buffer.parity ^ 1);
      NYBBLE_NO_UNROLL
      for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, ring.advance(kTcgen05Stages)) {
        pipeline.full[ring.index].wait(ring.parity);
        tcgen05::fence_after_thread_sync();
        multiply(pipeline.stages[ring.index], columns.plus_columns(buffer.index * kLines),
                 columns.plus_columns(kScalesAt + ring.index * 2 * Scales::kColumns), k_tile > 0);
        tcgen05::commit(&pipeline.empty[ring.index].state);
      }
      tcgen05::commit(&shared().summed[buffer.index].state);
      buffer.advance(kBuffers);
    });
  }

  static NYBBLE_DEVICE void multiply(const Stage<F>& stage, TensorAddress sums, TensorAddress w_scales,
                                     bool accumulate) {
    const TensorAddress x_scales = w_scales.plus_columns(Scales::kColumns);
    tcgen05::cp(Scales{}, w_scales, shared_address(stage.w.scales));
    tcgen05::cp(Scales{}, x_scales, shared_address(stage.x.scales));
    NYBBLE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      tcgen05::mma<kTileMma<F>>(sums, TileCodes::descriptor(shared_address(stage.w.codes), step),
                                TileCodes::descriptor(shared_address(stage.x.codes), step),
                                Scales::scales(w_scales, step), Scales::scales(x_scales, step),
                                accumulate || step > 0);
    }
  }

  NYBBLE_DEVICE void store(TensorAddress own_lanes, int first_line) const {
    constexpr int kUnits = kLines / 8;
    Ring buffer;
    for_each_item(p, [&](const Work& work) {
      shared().summed[buffer.index].wait(buffer.parity);
      tcgen05::fence_after_thread_sync();
      NYBBLE_NO_UNROLL
      for (int lane = 0; lane < kWaveSize; lane += kStripRows) {
        const StripOutput output(p, work, first_line + lane);
        float sums[kUnits * 4];  // This shape deals them as mma.sync does.
        tcgen05::ld<tcgen05::Shape::k16x256b>(sums,
                                              own_lanes.plus_lanes(lane).plus_columns(buffer.index * kLines));
        tcgen05::wait_ld();
        output.store<kUnits>(0, sums);
      }
      tcgen05::fence_before_thread_sync();
      shared().drained[buffer.index].arrive();
      buffer.advance(kBuffers);
    });
  }
};

void launch_tcgen05(const Fp4Multiply& problem, const Stream& stream) {
  visit_fp4(problem.w.quantized.format, [&]<class F>(F) {
    using Body = Tcgen05Linear<F>;
    launch(Body{problem}, {problem.blocks(stream.gpu()), sizeof(typename Body::Shared)}, stream);
  });
}

}  // namespace
}  // namespace nybble::gpu::blackwell

nybble::gpu::Kernel nybble::gpu::tcgen05_kernel() {
  return blackwell::fp4_kernel<blackwell::kTcgen05Name, blackwell::launch_tcgen05>();
}
