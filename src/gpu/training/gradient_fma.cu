// dx[M, K] = dy[M, N] * w[N, K] for each expert, in float32 FMAs: any weight, either form, any gradients.
//
// Tile     64 tokens x 64 columns x 64 of the weight's rows, both operands as float32 in shared memory.
// Thread   4 neighbouring columns x 8 neighbouring tokens.

#include "gpu/linear/ending.hpp"
#include "gpu/packed/tiles.hpp"
#include "gpu/training/input_gradient.hpp"

namespace nybble::gpu {
namespace {

template <class F>
struct FmaGradient {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kTileTokens = 64;
  static constexpr int kCols = 4;
  static constexpr int kTokens = 8;
  static constexpr int kColThreads = kTileCols / kCols;
  static_assert(kThreads / kColThreads * kTokens == kTileTokens);

  struct Shared {
    alignas(Chunk) float w[kPanelRows][kTileCols];
    alignas(Chunk) float dy[kTileTokens][kPanelRows + 4];  ///< Aligned rows, in different banks.
    float elements[ElementTable<F>::kSize];
  };

  Problem p;
  TileReader<F> reader;  ///< Without the global scales, which apply to the gradients.

  static NYBBLE_DEVICE Shared& shared() { return at<Shared>(shared_memory()); }

  NYBBLE_DEVICE void operator()() const {
    if (p.rescaling != nullptr && is_finite(p.rescaling->restore)) return;
    reader.elements.fill(shared().elements, p.w.quantized);
    const Work work = find_own_work(p).work;
    if (work.tokens == 0) return;
    const QuantizedView& q = p.w.quantized;
    const int col = static_cast<int>(thread_index()) % kColThreads * kCols;
    const int token = static_cast<int>(thread_index()) / kColThreads * kTokens;
    float sums[kTokens][kCols] = {};
    for (int panel = 0; work.multiplies && panel * kPanelRows < q.rows; ++panel) {
      sync_block();
      stage_weights({work.matrix, panel, work.first_row / kTileCols});
      stage_gradients(work, panel * kPanelRows);
      sync_block();
      if (token < work.tokens) multiply_tile(col, token, sums);
    }
    // The sums go through shared memory, so that one copy of the store serves them all.
    sync_block();
    NYBBLE_UNROLL
    for (int i = 0; i < kTokens * kCols; ++i)
      shared().dy[token + i / kCols][col + i % kCols] = sums[i / kCols][i % kCols];
    sync_block();
    NYBBLE_NO_UNROLL
    for (int i = static_cast<int>(thread_index()); i < work.tokens * kTileCols; i += kThreads) {
      if (const int own_col = work.first_row + i % kTileCols; own_col < q.cols) {
        store_output(p.ending.y, (work.first_token + i / kTileCols) * p.ending.y.stride + own_col,
                     shared().dy[i / kTileCols][i % kTileCols] + work.fill);
      }
    }
  }

  NYBBLE_DEVICE void stage_weights(TileIndex tile) const {
    NYBBLE_NO_UNROLL
    for (int i = static_cast<int>(thread_index()); i < kTileRuns; i += kThreads) {
      const RunPair run = RunPair::of(i);
      NYBBLE_UNROLL
      for (int j = 0; j < 4; ++j) at<Chunk>(&shared().w[run.row + j / 2][run.col + j % 2 * 4]) = {};
      reader.read(tile, run, shared().elements,
                  [&](int side, int64_t /*row*/, int64_t /*col*/, const float* values) {
                    NYBBLE_UNROLL
                    for (int j = 0; j < RunPair::kCols; ++j)
                      shared().w[run.row + side][run.col + j] = values[j];
                  });
    }
  }

  NYBBLE_DEVICE void stage_gradients(const Work& work, int first_row) const {
    const Rows& dy = p.x.values;
    const auto rows = static_cast<int>(p.w.quantized.rows);
    const int own = static_cast<int>(thread_index() % kPanelRows);
    const int row = first_row + own;
    const float factor = multiplier_at(p.w.quantized.global, work.matrix * rows + lesser(row, rows - 1));
    NYBBLE_NO_UNROLL
    for (int token = static_cast<int>(thread_index() / kPanelRows); token < work.tokens;
         token += kThreads / kPanelRows) {
      const int64_t index = (work.first_token + token) * dy.stride + row;
      shared().dy[token][own] = row < rows ? load_float(dy.data, dy.dtype, index) * factor : 0;
    }
  }

  static NYBBLE_DEVICE void multiply_tile(int col, int token, float (&sums)[kTokens][kCols]) {
    NYBBLE_NO_UNROLL
    for (int row = 0; row < kPanelRows; row += 4) {
      Chunk weights[4];
      NYBBLE_UNROLL
      for (int r = 0; r < 4; ++r) weights[r] = at<Chunk>(&shared().w[row + r][col]);
      NYBBLE_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Chunk gradients = at<Chunk>(&shared().dy[token + t][row]);
        NYBBLE_UNROLL
        for (int i = 0; i < 4 * kCols; ++i) {
          float& sum = sums[t][i % kCols];
          sum = fused_multiply_add(float_of(gradients.word[i / kCols]),
                                   float_of(weights[i / kCols].word[i % kCols]), sum);
        }
      }
    }
  }
};

}  // namespace

void gradient_in_float32(const Problem& problem, const Stream& stream) {
  visit_format_with<&FormatFacts::multiplies>(problem.w.quantized.format, [&]<class F>(F) {
    using Kernel = FmaGradient<F>;
    Problem p = problem;
    p.schedule = gradient_schedule(p, kTileCols, Kernel::kTileTokens);
    PackedView unscaled = p.w;
    unscaled.quantized.global = {};
    launch(Kernel{p, TileReader<F>(unscaled, DType::kFloat32)},
           {p.schedule.items(), sizeof(typename Kernel::Shared)}, stream);
  });
}

}  // namespace nybble::gpu
