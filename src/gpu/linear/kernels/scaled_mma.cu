// y[M, N] = x[M, K] * w[N, K]^T for FP4 x and w, on the block-scaled mma.sync of sm_120a and sm_121a. It is
// computed transposed, like every multiply here.
//
// Tile     128 weight rows x 128 tokens x 256 of K per stage. Two stages are what 99 KiB holds.
// Roles    One warp copies. Eight each multiply 32 rows by 64 tokens, and store them.
// Keeps    Each thread releases a stage after its own last read. K is never split, so reruns match.

#include "gpu/blackwell/scaled_mma.hpp"
#include "gpu/hopper/fence.hpp"
#include "gpu/linear/fp4/pipeline.hpp"

namespace nybble::gpu::blackwell {
namespace {

template <class F>
struct ScaledMmaLinear {
  static constexpr int kStages = 2;
  static constexpr int kStrips = 2;  // of a warp
  static constexpr int kUnits = 8;   // of eight tokens, likewise
  static constexpr int kRowWarps = kLines / (kStrips * kStripRows);
  static constexpr int kWarps = kRowWarps * kLines / (kUnits * 8);  // that multiply
  static constexpr int kThreads = (kWarps + 1) * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 1;

  using Tile = OperandTile<F>;
  using Shared = Pipeline<F, kStages>;
  using Sums = float[kStrips][kUnits * 4];

  Fp4Multiply p;

  NYBBLE_DEVICE void operator()() const {
    const int warp = shuffle(static_cast<int>(thread_index()) / kWaveSize, 0);
    auto& pipeline = at<Shared>(shared_memory());
    if (thread_index() == 0) pipeline.init(kWarps * kWaveSize);
    sync_block();
    if (warp < kWarps)
      compute(pipeline, warp % kRowWarps * kStrips * kStripRows, warp / kRowWarps * kUnits * 8);
    else if (elect_one())
      pipeline.produce(p);
  }

  NYBBLE_DEVICE void compute(Shared& pipeline, int first_line, int first_token) const {
    Ring ring;
    for_each_item(p, [&](const Work& work) {
      // Made first, so that the main loop hides the loads of their scales and biases.
      const StripOutput outputs[kStrips] = {{p, work, first_line}, {p, work, first_line + kStripRows}};
      Sums sums = {};
      NYBBLE_NO_UNROLL
      for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, ring.advance(kStages)) {
        pipeline.full[ring.index].wait(ring.parity);
        NYBBLE_UNROLL
        for (int step = 0; step < kSteps; ++step)
          multiply(pipeline.stages[ring.index], step, first_line, first_token, sums);
        fence_before_async();
        pipeline.empty[ring.index].arrive();
      }
      NYBBLE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) outputs[strip].store<kUnits>(first_token, sums[strip]);
    });
  }

  static NYBBLE_DEVICE void multiply(const Stage<F>& stage, int step, int first_line, int first_token,
                                     Sums& sums) {
    const int lane = lane_index();
    const auto codes = [&](const Tile& tile, int line, int half) {
      return load_matrices(tile.codes + Tile::code_offset(line + lane % 8, step * kStepBytes + half * 16));
    };
    const auto scales = [&](const Tile& tile, int line) -> uint32_t {
      return at<typename Tile::StepScales>(tile.scales,
                                           Tile::scale_offset(line + lane / 4, step * Tile::kStepBlocks));
    };
    Chunk w[kStrips];
    uint32_t w_scales[kStrips];
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const int line = first_line + strip * kStripRows;
      w[strip] = codes(stage.w, line + lane / 8 % 2 * 8, lane / 16);
      w_scales[strip] = scales(stage.w, line + lane % 2 * 8);
    }
    NYBBLE_UNROLL
    for (int pair = 0; pair < kUnits; pair += 2) {
      const Chunk x = codes(stage.x, first_token + (pair + lane / 16) * 8, lane / 8 % 2);
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const uint32_t x_scales = scales(stage.x, first_token + (pair + i) * 8);
        NYBBLE_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          scaled_mma_16x8x64<F>(sums[strip] + (pair + i) * 4, w[strip], x.word[2 * i], x.word[2 * i + 1],
                                w_scales[strip], x_scales);
        }
      }
    }
  }
};

void launch_scaled_mma(const Fp4Multiply& problem, const Stream& stream) {
  visit_fp4(problem.w.quantized.format, [&]<class F>(F) {
    using Body = ScaledMmaLinear<F>;
    launch(Body{problem}, {problem.blocks(stream.gpu()), sizeof(typename Body::Shared)}, stream);
  });
}

}  // namespace
}  // namespace nybble::gpu::blackwell

nybble::gpu::Kernel nybble::gpu::scaled_mma_kernel() {
  return blackwell::fp4_kernel<blackwell::kScaledMmaName, blackwell::launch_scaled_mma>();
}
