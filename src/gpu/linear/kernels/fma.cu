// The general kernel: any weight, either form, any activations, in float32 FMAs. It takes what the tensor
// cores cannot take exactly.
//
// Tile     64 weight rows x 64 tokens x 64 of K, both operands widened to float32 in shared memory.
// Thread   4 rows, 16 apart, x 8 neighbouring tokens. Threads whose tokens do not exist skip the arithmetic.

#include "gpu/packed/tiles.hpp"
#include "gpu/linear/work.hpp"

namespace nybble::gpu {
namespace {

template <class F>
struct FmaLinear {
  static constexpr int kThreads = kTileSlots;
  static constexpr int kBlocksPerMultiprocessor = 4;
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
            col < q.cols
                ? load_float(p.x.data, p.x.dtype, (work.first_token + i / kTileCols) * p.x.stride + col)
                : 0;
      }
      sync_block();
      if (token < work.tokens) multiply_tile(w + row * kStride, x + token * kStride, sums);
    }

    NYBBLE_UNROLL
    for (int i = 0; i < kRows * kTokens; ++i) {
      const int64_t out_row = work.first_row + row + i % kRows * kRowThreads;
      if (out_row < q.rows && token + i / kRows < work.tokens) {
        store(work.first_token + token + i / kRows, work.matrix, out_row, part, work.multiplies,
              work.multiplies ? sums[i % kRows][i / kRows] : work.fill);
      }
    }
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

  NYBBLE_DEVICE_COLD void store(int64_t token, int64_t matrix, int64_t row, int part, bool is_sum,
                                float value) const {
    const int64_t index = matrix * p.w.quantized.rows + row;
    if (is_sum) value = p.x_scale.at(token).apply(p.w.quantized.global.at(index).apply(value));
    if (is_sum && part == 0 && p.bias != nullptr) value += load_float(p.bias, p.bias_dtype, index);
    store_float(p.y.data, p.y.dtype, part * p.split_stride + token * p.y.stride + row, value);
  }
};

struct SumSplits {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  const float* parts;
  int split;
  int64_t tokens;
  int64_t rows;
  Rows y;

  NYBBLE_DEVICE void operator()() const {
    release_successor();
    wait_for_predecessor();
    const int64_t i = grid_thread_index();
    if (i >= tokens * rows) return;
    float sum = parts[i];
    for (int part = 1; part < split; ++part) sum += parts[part * tokens * rows + i];
    store_float(y.data, y.dtype, i / rows * y.stride + i % rows, sum);
  }
};

}  // namespace

void launch_fma(const Problem& problem, const Launch& plan, const Stream& stream) {
  PackedView unscaled = problem.w;
  unscaled.quantized.global = {};
  visit_weight_format(unscaled.quantized.format, [&]<class F>(F) {
    launch(FmaLinear<F>{problem, TileReader<F>(unscaled)}, {plan.blocks, FmaLinear<F>::kSharedBytes}, stream);
  });
}

void sum_splits(const Linear& problem, const float* parts, int split, const Stream& stream) {
  const int64_t rows = problem.w.quantized.rows;
  launch(SumSplits{parts, split, problem.tokens, rows, problem.y},
         {.blocks = ceil_div(problem.tokens * rows, SumSplits::kThreads), .overlaps = true}, stream);
}

}  // namespace nybble::gpu
