// dx[M, K] = dy[M, N] * w[N, K] for each expert, on MFMA or WMMA: any weight, in either form.
//
// Tile     128 tokens x 64 columns x 64 of the weight's rows. Each of four waves has a quarter of the tokens.
// Memory   Both operands as [line][row] of `T`. The weights are as `dequantize` gives them, and are turned as
//          they are stored: a thread decodes two neighbouring rows, which make one pair.
// Needs    Gradients in aligned chunks.

#include "gpu/linear/decoders/interface.hpp"
#include "gpu/packed/tiles.hpp"
#include "gpu/platform/hip/matrix.hpp"
#include "gpu/training/input_gradient.hpp"

namespace nybble::gpu {
namespace {

constexpr int kGradientWaves = 4;
constexpr int kGradientTokens = 128;

template <class F, class T>
struct MatrixGradient {
  static constexpr int kThreads = kGradientWaves * kWaveSize;
  static constexpr int kWaveTokens = kGradientTokens / kGradientWaves;
  static constexpr int kLinePairs = kPanelRows / 2 + 4;  // padded, to spread the lines over the banks

  struct Shared {
    alignas(Chunk) uint32_t w[kTileCols][kLinePairs];
    alignas(Chunk) uint32_t dy[kGradientTokens][kLinePairs];
    float elements[ElementTable<F>::kSize];
  };
  using Sums = Matrix::Sums[kWaveTokens / Matrix::kLines][kTileCols / Matrix::kLines];

  Problem p;
  TileReader<F> reader;

  static NYBBLE_DEVICE Shared& shared() { return at<Shared>(shared_memory()); }

  NYBBLE_DEVICE void operator()() const {
    if constexpr (Matrix::kExists) run();
  }

  NYBBLE_DEVICE void run() const {
    const QuantizedView& q = reader.w.quantized;
    reader.elements.fill(shared().elements, q);
    const Work work = find_own_work(p).work;
    if (work.tokens == 0) return;
    const int token = static_cast<int>(thread_index() / kWaveSize) * kWaveTokens;
    Sums sums = {};
    for (int panel = 0; work.multiplies && panel * kPanelRows < q.rows; ++panel) {
      sync_block();
      stage_gradients(work, panel * kPanelRows);
      stage_weights({work.matrix, panel, work.first_row / kTileCols});
      sync_block();
      if (token < work.tokens) multiply_tile(token, sums);
    }
    store(work, token, sums);
  }

  NYBBLE_DEVICE void stage_gradients(const Work& work, int first_row) const {
    const Rows& dy = p.x.values;
    const int own = static_cast<int>(thread_index() % 8 * 8);
    NYBBLE_NO_UNROLL
    for (int token = static_cast<int>(thread_index() / 8); token < kGradientTokens; token += kThreads / 8) {
      auto& chunk = at<Chunk>(&shared().dy[token][own / 2]);
      if (token < work.tokens && first_row + own < reader.w.quantized.rows)
        chunk = at<Chunk>(dy.data, ((work.first_token + token) * dy.stride + first_row + own) * 2);
      else
        chunk = {};
    }
  }

  NYBBLE_DEVICE void stage_weights(TileIndex tile) const {
    NYBBLE_NO_UNROLL
    for (int i = static_cast<int>(thread_index()); i < kTileRuns; i += kThreads) {
      const RunPair run = RunPair::of(i);
      float rows[2][RunPair::kCols] = {};
      reader.read(tile, run, shared().elements,
                  [&](int side, int64_t /*row*/, int64_t /*col*/, const float* values) {
                    NYBBLE_UNROLL
                    for (int j = 0; j < RunPair::kCols; ++j) rows[side][j] = values[j];
                  });
      NYBBLE_UNROLL
      for (int j = 0; j < RunPair::kCols; ++j)
        shared().w[run.col + j][run.row / 2] = round_pair<T>(rows[0][j], rows[1][j]);
    }
  }

  static NYBBLE_DEVICE void multiply_tile(int token, Sums& sums) {
    NYBBLE_NO_UNROLL
    for (int step = 0; step < kPanelRows / 16; step += Matrix::kGroups) {
      const int pair = (step + Matrix::group()) * 8;
      NYBBLE_UNROLL
      for (int t = 0; t < kWaveTokens; t += Matrix::kLines) {
        NYBBLE_UNROLL
        for (int col = 0; col < kTileCols; col += Matrix::kLines) {
          Matrix::multiply<T>(sums[t / Matrix::kLines][col / Matrix::kLines],
                              at<Step>(&shared().dy[token + t + Matrix::line()][pair]),
                              at<Step>(&shared().w[col + Matrix::line()][pair]));
        }
      }
    }
  }

  NYBBLE_DEVICE void store(const Work& work, int token, const Sums& sums) const {
    const Rows& dx = p.ending.y;
    NYBBLE_UNROLL
    for (int i = 0; i < kWaveTokens / Matrix::kLines * Matrix::kSums; ++i) {
      const int own = token + i / Matrix::kSums * Matrix::kLines + Matrix::row_of(i % Matrix::kSums);
      NYBBLE_UNROLL
      for (int c = 0; c < kTileCols / Matrix::kLines; ++c) {
        const int col = work.first_row + c * Matrix::kLines + Matrix::line();
        if (own < work.tokens && col < reader.w.quantized.cols) {
          at<uint16_t>(dx.data, ((work.first_token + own) * dx.stride + col) * 2) = static_cast<uint16_t>(
              round_pair<T>(sums[i / Matrix::kSums][c][i % Matrix::kSums] + work.fill, 0));
        }
      }
    }
  }
};

}  // namespace

void gradient_on_matrix_cores(const Problem& problem, const Stream& stream) {
  Problem p = problem;
  p.schedule = gradient_schedule(p, kTileCols, kGradientTokens);
  visit_format_with<&FormatFacts::multiplies>(p.w.quantized.format, [&]<class F>(F) {
    with_activation_type(p, [&]<class T>(T) {
      using Kernel = MatrixGradient<F, T>;
      launch(Kernel{p, TileReader<F>(p.w, p.x.values.dtype)},
             {p.schedule.items(), sizeof(typename Kernel::Shared), kGradientWaves * stream.gpu().wave_size},
             stream);
    });
  });
}

}  // namespace nybble::gpu
