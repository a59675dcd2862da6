// After a multiply on tensor cores: the outputs of the few rows that those cannot take exactly, which they
// have left as NaN. A block takes one output at a time, and shares K among its threads.

#include "gpu/linear/mend.hpp"
#include "gpu/linear/planning.hpp"

namespace nybble::gpu {
namespace {

template <class F>
struct OddRows {
  static constexpr int kThreads = 512;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kRun = RunPair::kCols;  // that a thread takes at once

  using WaveSums = Float64[kThreads / kMinWaveSize];

  Problem p;
  Piece pieces[2];  ///< The weight whose rows are listed or, if there is a gate, the gate's and the up's.
  Pairing pairing;
  int up_row;
  GateFormula gate;
  const int32_t* list;  ///< See tile_layout.hpp.

  NYBBLE_DEVICE void operator()() const {
    release_successor();
    const int count = lesser(list[0], pieces[0].layout.most_odd_rows());
    // The first blocks get any idle multiprocessors, so they have the first row of the list.
    const auto items = static_cast<uint32_t>(p.schedule.items());
    WorkFinder finder(p);
    if (p.groups.exist()) wait_for_predecessor();
    finder.start();
    const Work work = finder.find(block_index() % items);
    const auto part = static_cast<int>(block_index() / items);
    const auto rows = static_cast<uint32_t>(pieces[0].w.quantized.rows);
    NYBBLE_NO_UNROLL
    for (int i = part; i < count && work.tokens > 0 && work.multiplies; i += p.schedule.split) {
      const uint32_t row = list[1 + i] - work.matrix * rows;
      if (row < rows) compute(work, static_cast<int>(row));
    }
    // Even without work, so that the next kernel waits for both. Other blocks make room for it sooner.
    if (block_index() == 0) wait_for_predecessor();
  }

  NYBBLE_DEVICE void compute(const Work& work, int row) const {
    const bool alternates = pairing == Pairing::kNeighbours;
    const int col = alternates ? row / 2 : row < up_row ? row : row - up_row;
    const int sides = pairing == Pairing::kNone ? 1 : 2;
    float value = 0;
    NYBBLE_NO_UNROLL
    for (int side = 0; side < sides; ++side) {
      const int own_row = alternates ? 2 * col + side : col + side * up_row;
      const float own = value_of(work, ExactRow<F>(p, pieces[side], own_row));
      value = side == 0 ? own : gate.apply(value, own);
    }
    if (thread_index() == 0) complete(p, pieces[0].ending.y, output_row(p, work, 0), col, value);
  }

  /// Every thread calls it, and the first gets the value.
  [[nodiscard]] NYBBLE_DEVICE float value_of(const Work& work, const ExactRow<F>& row) const {
    const auto cols = static_cast<int>(p.w.quantized.cols);
    Float64 sum = 0;
    NYBBLE_NO_UNROLL
    for (int first = static_cast<int>(thread_index()) * kRun; first < cols; first += kThreads * kRun) {
      const auto weights = row.template tiled_weights<kRun>(work.matrix, first);
      wait_for_predecessor();
      Float64 own = 0;
      const auto add_products = [&](DType dtype, int bytes) {
        const uint8_t* x = p.row_of_token(work.first_token, bytes);
        NYBBLE_UNROLL
        for (int i = 0; i < kRun; ++i) {
          const Float64 product = weights[i] * load_float(x, dtype, lesser(first + i, cols - 1));
          own += first + i < cols ? product : Float64{};
        }
      };
      // With the type known, no branch parts the loads.
      if (p.x.values.dtype == DType::kFloat16)
        add_products(DType::kFloat16, 2);
      else if (p.x.values.dtype == DType::kBFloat16)
        add_products(DType::kBFloat16, 2);
      else
        add_products(DType::kFloat32, 4);
#ifdef NYBBLE_PLATFORM_HIP
      sum += own;  // No kernel of AMD's takes an `x` in blocks, and gfx90a has no register left for them.
#else
      const InputBlocks& blocks = p.x_blocks;
      sum += own * (blocks.exist() ? blocks.mantissas[blocks.place_of(work.first_token, first)] : 1.0F);
#endif
    }
    wait_for_predecessor();
    auto& by_wave = at<WaveSums>(shared_memory());
    sum = wave_sum(sum);
    sync_block();
    if (lane_index() == 0) by_wave[thread_index() / kWaveSize] = sum;
    sync_block();
    if (thread_index() != 0) return 0;
    for (int wave = 1; wave < kThreads / kWaveSize; ++wave) sum += by_wave[wave];
    return row.finish(sum, Visit::of(p, work, 0));
  }
};

}  // namespace

void compute_odd_rows(const Problem& problem, const Stream& stream) {
  const Joint joint = joint_of(problem);
  const Gpu& gpu = stream.gpu();
  Problem p = problem;
  p.schedule = Request{problem, gpu, stream.context().overrides}.schedule(kPanelRows, 1, 1);
  p.schedule.row_tiles = p.schedule.band = 1;
  p.schedule.split = static_cast<int>(ceil_div(gpu.multiprocessors, p.schedule.items()));
  for (const Piece& piece : std::span(joint.pieces).first(joint.count)) {
    if (piece.w.hints.fit(problem.narrow_type()) != Fit::kOddRows) continue;
    const Piece& first = joint.is_gated() ? joint.pieces[0] : piece;
    const auto* list = reinterpret_cast<const int32_t*>(piece.notes + piece.layout.noted_rows);
    visit_format_with<&FormatFacts::is_tiled>(p.w.quantized.format, [&]<class F>(F) {
      // ExactRow needs only a format that is tiled alike.
      using Alike =
          std::conditional_t<HasCodeBook<F>, Nf4, std::conditional_t<std::is_same_v<F, Mxfp8E5M2>, Mxfp8, F>>;
      launch(
          OddRows<Alike>{
              p, {first, joint.pieces.at(joint.count - 1)}, joint.pairing, joint.up_row, joint.gate, list},
          {.blocks = p.schedule.items() * p.schedule.split,
           .shared_bytes = sizeof(typename OddRows<Alike>::WaveSums),
           .overlaps = true},
          stream);
    });
  }
}

}  // namespace nybble::gpu
