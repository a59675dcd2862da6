// The general kernel: any weight, either form, any activations, in float32 FMAs. It takes what the tensor
// cores cannot take exactly.
//
// Tile     64 weight rows x 64 tokens x 64 of K, both operands widened to float32 in shared memory.
// Thread   4 rows, 16 apart, x 8 neighbouring tokens. Threads whose tokens do not exist skip the arithmetic.

#include "gpu/linear/kernel.hpp"
#include "gpu/linear/mend.hpp"

namespace nybble::gpu {
namespace {

constexpr int kFmaTokens = 64;
constexpr int kFmaResident = 4;

template <class F>
struct FmaLinear {
  static constexpr int kThreads = kTileSlots;
  static constexpr int kBlocksPerMultiprocessor = kFmaResident;
  static constexpr int kRows = 4;
  static constexpr int kTokens = 8;
  static constexpr int kRowThreads = kPanelRows / kRows;
  static constexpr int kStride = kTileCols + 4;  // aligned rows, in different banks
  static constexpr int kSharedBytes = 2 * kPanelRows * kStride * sizeof(float) + ElementTable<F>::kBytes;
  static_assert(kThreads / kRowThreads * kTokens == kFmaTokens && kFmaTokens == kPanelRows);

  Problem p;
  TileReader<F> reader;  ///< Without the global scale, which applies to the sums.

  NYBBLE_DEVICE void operator()() const {
    const QuantizedView& q = p.w.quantized;
    auto* w = &at<float>(shared_memory());
    float* x = w + kPanelRows * kStride;
    float* table = x + kFmaTokens * kStride;
    reader.elements.fill(table, q);
    const auto [work, part] = find_own_work(p);
    if (work.tokens == 0) return;

    const int row = static_cast<int>(thread_index()) % kRowThreads;
    const int token = static_cast<int>(thread_index()) / kRowThreads * kTokens;
    float sums[kRows][kTokens] = {};
    const auto tiles = TileRange<int64_t>::of(work, ceil_div(q.cols, kTileCols), part, p.schedule.split);
    for (int64_t k_tile = tiles.begin; k_tile < tiles.end; ++k_tile) {
      sync_block();
      stage_weights({work.matrix, work.first_row / kPanelRows, k_tile}, table, w);
      for (int i = static_cast<int>(thread_index()); i < work.tokens * kTileCols; i += kThreads) {
        const int64_t col = k_tile * kTileCols + i % kTileCols;
        x[i / kTileCols * kStride + i % kTileCols] =
            col < q.cols ? load_float(p.x.values.data, p.x.values.dtype,
                                      (work.first_token + i / kTileCols) * p.x.values.stride + col)
                         : 0;
      }
      sync_block();
      if (token < work.tokens) multiply_tile(w + row * kStride, x + token * kStride, sums);
    }

    // The sums go through shared memory, so that one copy of the ending serves them all.
    sync_block();
    NYBBLE_UNROLL
    for (int i = 0; i < kRows * kTokens; ++i)
      w[(token + i / kRows) * kStride + row + i % kRows * kRowThreads] = sums[i % kRows][i / kRows];
    sync_block();
    finish(work, part, w);
  }

  /// A thread finishes tokens of one row.
  NYBBLE_DEVICE void finish(const Work& work, int part, const float* sums) const {
    const int own_row = static_cast<int>(thread_index() % kPanelRows);
    const int row = work.first_row + own_row;
    if (row >= p.w.quantized.rows) return;
    finish_tokens<F, false>(p, work, part, row, RowTerms::of(p, p, work, row),
                            static_cast<int>(thread_index() / kPanelRows), kThreads / kPanelRows,
                            [&](int token) { return sums[token * kStride + own_row]; });
  }

  NYBBLE_DEVICE void stage_weights(TileIndex tile, const float* table, float* w) const {
    NYBBLE_NO_UNROLL
    for (int i = static_cast<int>(thread_index()); i < kTileRuns; i += kThreads) {
      const RunPair run = RunPair::of(i);
      Chunk chunks[2][2] = {};
      reader.read(tile, run, table, [&](int side, int64_t /*row*/, int64_t /*col*/, const float* values) {
        NYBBLE_UNROLL
        for (int j = 0; j < RunPair::kCols; ++j) chunks[side][j / 4].word[j % 4] = bits_of(values[j]);
      });
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j)
        at<Chunk>(w + (run.row + j / 2) * kStride + run.col + j % 2 * 4) = chunks[j / 2][j % 2];
    }
  }

  static NYBBLE_DEVICE void multiply_tile(const float* w, const float* x, float (&sums)[kRows][kTokens]) {
    for (int k = 0; k < kTileCols; k += 4) {
      Chunk weights[kRows];
      NYBBLE_UNROLL
      for (int r = 0; r < kRows; ++r) weights[r] = at<Chunk>(w + r * kRowThreads * kStride + k);
      NYBBLE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Chunk values = at<Chunk>(x + t * kStride + k);
        NYBBLE_UNROLL
        for (int i = 0; i < kRows * 4; ++i) {
          float& sum = sums[i % kRows][t];
          sum = fused_multiply_add(float_of(weights[i % kRows].word[i / kRows]),
                                   float_of(values.word[i / kRows]), sum);
        }
      }
    }
  }
};

std::optional<Plan> plan_fma(const Request& request) {
  constexpr double kTileCycles = 5000;
  std::optional<Plan> best;
  request.for_each_split(kMaxMemorySplit, 2, [&](int split) {
    const Schedule s = request.schedule(kPanelRows, kFmaTokens, split);
    const int64_t rounds = ceil_div(request.blocks_each(s), kFmaResident);
    keep_cheaper(best, {.schedule = s,
                        .blocks = s.items() * split,
                        .cycles = real(rounds * ceil_div(request.k_tiles, split)) * kTileCycles +
                                  request.summing_cycles(split)});
  });
  return best;
}

void launch_fma(const Problem& problem, const Plan& plan, const Stream& stream) {
  PackedView unscaled = problem.w;
  unscaled.quantized.global = {};
  visit_format_with<&FormatFacts::multiplies>(unscaled.quantized.format, [&]<class F>(F) {
    launch(FmaLinear<F>{problem, TileReader<F>(unscaled, DType::kFloat32)},
           {plan.blocks, FmaLinear<F>::kSharedBytes}, stream);
  });
}

}  // namespace

Kernel fma_kernel() { return {.name = "fma", .plan = plan_fma, .launch = launch_fma}; }

}  // namespace nybble::gpu
