// gemm on wgmma, which reads the right operand from its stage in either layout. block.hpp describes the
// tile. Each warpgroup's four strips of 16 lines make one instruction, though they are not neighbours.
//
// Keeps    A stage's last wgmmas may still run at the next barrier, so it is refilled only after the one
//          after that.

#include "gpu/gemm/block.hpp"
#include "gpu/hopper/fence.hpp"
#include "gpu/hopper/wgmma.hpp"

namespace nybble::gpu {
namespace {

template <class T, OperandForms kForms>
struct WgmmaGemm {
  static constexpr BlockShape kShape{256, 128, 64, kForms.left_is_narrow ? 6 : 4, 1};
  using Block = GemmBlock<T, kShape, kForms, false>;

  static constexpr int kThreads = kGemmThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;

  TensorGemm p;

  NYBBLE_DEVICE void operator()() const {
    constexpr int kSums = Block::kGroups * 4;
    constexpr int kStep = kForms.right_along_k ? kWgmmaStep : kWgmmaTransposedStep;
    Block block(p);
    block.start(kShape.stages - 2);
    NYBBLE_UNROLL
    for (float* strip : block.sums) pin<kSums>(strip);
    NYBBLE_NO_UNROLL
    for (int left = block.k_tiles(); left > 0; --left, block.advance()) {
      wait_for_copies<kShape.stages - 3>();
      fence_before_async();
      sync_block();
      const uint32_t right = wgmma_start(block.right_tile());
      NYBBLE_UNROLL
      for (int k = 0; k < kShape.depth; k += kSlab) {
        const auto slab = block.left_slab(k);
        wgmma_fence();
        NYBBLE_UNROLL
        for (int i = 0; i < 2 * Block::kStrips; ++i) {
          const int step = i / Block::kStrips;
          const int strip = i % Block::kStrips;
          wgmma<T, kShape.right, !kForms.right_along_k>(block.sums[strip], slab.step[step][strip],
                                                        right + (k / 16 + step) * kStep);
        }
        wgmma_commit();
        if (k == 0) block.fetch();
        wgmma_wait<1>();
      }
    }
    NYBBLE_UNROLL
    for (float* strip : block.sums) finish_wgmmas<kSums>(strip);
    block.finish();
  }
};

}  // namespace

void gemm_wgmma(const TensorGemm& problem, const Stream& stream) {
  launch_fitting<WgmmaGemm>(problem, stream);
}

}  // namespace nybble::gpu
