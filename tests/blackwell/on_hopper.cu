// Blackwell's kernels, built for sm_90a: the sm_120a one whole, with its instruction emulated, and the
// tcgen05 one up to its stages. wgmma reads those back through the kernel's own descriptors, which differ
// from Hopper's in one bit.

#include "gpu/linear/fp4/arrange.cu"
#include "gpu/linear/fp4/descriptors.hpp"
#include "gpu/linear/kernels/scaled_mma.cu"
#include "on_hopper.hpp"

namespace nybble::gpu::blackwell {
namespace {

constexpr int kRowsAtOnce = 32;

/// Calls `visit(row, byte, value)` for 32 rows of 32 bytes, by multiplying them with an identity matrix.
template <class Visitor>
NYBBLE_DEVICE void read_through(tcgen05::SharedDescriptor descriptor, Visitor visit) {
  constexpr uint64_t kBlackwellOnly = uint64_t{1} << 46;
  const int own_byte = static_cast<int>(thread_index() / kWaveSize) * 16 + lane_index() / 4;
  uint32_t identity[4];
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int place = own_byte + i % 2 * 8 - (lane_index() % 4 * 4 + i / 2 * 16);
    identity[i] = place >= 0 && place < 4 ? 1U << place * 8 : 0;
  }
  uint32_t d[16] = {};
  asm volatile(
      "wgmma.fence.sync.aligned;"
      "wgmma.mma_async.sync.aligned.m64n32k32.s32.u8.u8 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1;"
      "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]), "+r"(d[4]), "+r"(d[5]), "+r"(d[6]), "+r"(d[7]),
        "+r"(d[8]), "+r"(d[9]), "+r"(d[10]), "+r"(d[11]), "+r"(d[12]), "+r"(d[13]), "+r"(d[14]), "+r"(d[15])
      : "r"(identity[0]), "r"(identity[1]), "r"(identity[2]), "r"(identity[3]),
        "l"(descriptor.bits & ~kBlackwellOnly)
      : "memory");
  NYBBLE_UNROLL
  for (int i = 0; i < 16; ++i) {
    const int byte = own_byte + i / 2 % 2 * 8;
    if (byte < kStepBytes) visit(i / 4 * 8 + lane_index() % 4 * 2 + i % 2, byte, static_cast<uint8_t>(d[i]));
  }
}

template <class F>
struct ReadBack {
  static constexpr int kReaders = 4 * kWaveSize;
  static constexpr int kThreads = kReaders + kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 1;
  using Shared = Pipeline<F, kTcgen05Stages>;

  Fp4Multiply p;

  NYBBLE_DEVICE void operator()() const {
    auto& pipeline = at<Shared>(shared_memory());
    if (thread_index() == 0) pipeline.init(kReaders);
    sync_block();
    if (shuffle(thread_index(), 0) >= kReaders) {
      if (elect_one()) pipeline.produce(p);
      return;
    }
    Ring ring;
    for_each_item(p, [&](const Work& work) {
      const int64_t item = work.first_row / kLines * p.schedule.token_tiles + work.first_token / kLines;
      for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, ring.advance(kTcgen05Stages)) {
        SeenLine* lines = static_cast<SeenLine*>(p.ending.y.data) + (item * p.k_tiles + k_tile) * 2 * kLines;
        pipeline.full[ring.index].wait(ring.parity);
        read(pipeline.stages[ring.index].w, lines);
        read(pipeline.stages[ring.index].x, lines + kLines);
        pipeline.empty[ring.index].arrive();
      }
    });
  }

  static NYBBLE_DEVICE void read(const OperandTile<F>& tile, SeenLine* lines) {
    NYBBLE_NO_UNROLL
    for (int i = 0; i < kSteps * kLines / kRowsAtOnce; ++i) {
      const int step = i % kSteps;
      const int first = i / kSteps * kRowsAtOnce;
      read_through(TileCodes::descriptor(shared_address(tile.codes), step).plus_bytes(first * kLineBytes),
                   [&](int row, int byte, uint8_t value) {
                     lines[first + row].codes[step * kStepBytes + byte] = value;
                   });
    }
    // tcgen05.cp takes 16 bytes of each row to four columns of a lane, and a column serves 32 lines.
    NYBBLE_NO_UNROLL
    for (int atom = 0; atom < TileScales<F>::kAtoms; ++atom) {
      read_through(TileScales<F>::descriptor(shared_address(tile.scales), atom),
                   [&](int row, int byte, uint8_t value) {
                     if (byte < 16) lines[byte / 4 * 32 + row].scales[atom * 4 + byte % 4] = value;
                   });
    }
  }
};

}  // namespace

void launch_emulated_scaled_mma(const Fp4Multiply& problem, const Stream& stream) {
  launch_scaled_mma(problem, stream);
}

void launch_read_back(const Fp4Multiply& problem, const Stream& stream) {
  visit_fp4(problem.w.quantized.format, [&]<class F>(F) {
    launch(ReadBack<F>{problem}, {problem.blocks(stream.gpu()), sizeof(typename ReadBack<F>::Shared)},
           stream);
  });
}

}  // namespace nybble::gpu::blackwell
