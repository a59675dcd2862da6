// y[M, N] = x[M, K] * w[N, K]^T on MFMA or WMMA. The weights are the right operand, so that all of a lane's
// sums belong to the two rows that it decodes.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens. A wave takes 32 rows, as two operands: the even
//          rows and the odd. Teams of waves take turns along K.
// Loads    Straight to registers, one multiply ahead. A lane's chunk is one step of its two rows.
// Needs    Activations padded with zeros to whole tiles.
// Keeps    Sums are float32, and teams are added in order, so reruns match bit for bit.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/linear/mend.hpp"
#include "gpu/platform/hip/matrix.hpp"

namespace nybble::gpu {
namespace {

/// A block has `teams` teams of `row_waves` waves, and the teams take turns along K.
struct MatrixShape {
  int tokens;
  int row_waves;
  int teams;

  static constexpr int kWaveRows = 32;

  [[nodiscard]] constexpr int rows() const { return row_waves * kWaveRows; }
  [[nodiscard]] constexpr int waves() const { return row_waves * teams; }
  [[nodiscard]] constexpr int sums_bytes() const { return teams * tokens * rows() * 4; }
};

template <Decoding kDecoding, class T, MatrixShape kShape>
struct MatrixLinear {
  using Decode = Decoder<kDecoding, T>;
  static_assert(WeightDecoder<Decode>);

  static constexpr int kThreads = kShape.waves() * kWaveSize;
  static constexpr int kRows = kShape.rows();
  static constexpr int kBatches = kShape.tokens / Matrix::kLines;
  static_assert(kThreads % kRows == 0);

  using Sums = Matrix::Sums[2][kBatches];
  using Partial = float[kShape.teams][kShape.tokens][kRows];
  static_assert(sizeof(Partial) == kShape.sums_bytes());

  /// A place along K. The lane's own step is this one plus its group.
  struct Turn {
    int k_tile;
    int step;

    [[nodiscard]] NYBBLE_DEVICE Turn next() const {
      if (step + Matrix::kGroups < kTileSteps) return {k_tile, step + Matrix::kGroups};
      return {k_tile + kShape.teams, 0};
    }
  };

  /// A lane's part of one turn.
  struct Stage {
    Chunk codes[Decode::kChunks];
    typename Decode::Staged scales;
    Step x[kBatches];
  };

  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);

  NYBBLE_DEVICE void operator()() const {
    if constexpr (Matrix::kExists) run();
  }

  NYBBLE_DEVICE void run() const {
    Decode decoder{{p, constants, shared_memory()}};
    const auto [work, part] = find_own_work(p);
    if (work.tokens == 0) return;
    const int wave = static_cast<int>(thread_index() / kWaveSize);
    const int team = wave / kShape.row_waves;
    const int own_row = wave % kShape.row_waves * MatrixShape::kWaveRows + Matrix::line() * 2;
    const int row = work.first_row + own_row;
    const auto tiles = TileRange<int>::of(work, p.layout.k_tiles, part, p.schedule.split);

    Turn turn{tiles.begin + team, 0};
    Stage next{};
    if (turn.k_tile < tiles.end) next = load(decoder, work, row, turn);
    decoder.rescaling = *p.rescaling;
    decoder.prepare(&p, 1, kThreads);
    typename Decode::RowState rows = decoder.rows(p, work, row, turn.k_tile);
    Sums sums = {};
    NYBBLE_NO_UNROLL
    for (; turn.k_tile < tiles.end; turn = turn.next()) {
      const Stage stage = next;
      if (turn.next().k_tile < tiles.end) next = load(decoder, work, row, turn.next());
      if constexpr (Decode::kScalesSums) {
        if (float ratio[2]; decoder.enter(rows, turn.k_tile, ratio)) scale_rows(sums, ratio);
      }
      multiply(decoder, stage, decoder.scale(stage.scales, rows, turn.k_tile, turn.step + Matrix::group()),
               sums);
    }
    if constexpr (Decode::kScalesSums) scale_rows(sums, rows.scale);

    if (Decode::kTableBytes > 0) sync_block();  // The sums overwrite the tables.
    auto& partial = at<Partial>(shared_memory());
    NYBBLE_UNROLL
    for (int i = 0; i < kBatches * Matrix::kSums; ++i) {
      const int batch = i / Matrix::kSums;
      float* pair = &partial[team][batch * Matrix::kLines + Matrix::row_of(i % Matrix::kSums)][own_row];
      pair[0] = sums[0][batch][i % Matrix::kSums];
      pair[1] = sums[1][batch][i % Matrix::kSums];
    }
    sync_block();
    finish(work, part, partial);
  }

  [[nodiscard]] NYBBLE_DEVICE Stage load(const Decode& decoder, const Work& work, int row, Turn turn) const {
    const int step = turn.step + Matrix::group();
    // A wave past the last panel multiplies that one again, and stores nothing.
    const int panel = work.matrix * p.layout.panels + lesser(row / kPanelRows, p.layout.panels - 1);
    row %= kPanelRows;
    Stage stage;
    const uint8_t* codes = p.w.tiles + p.layout.code_offset(panel, turn.k_tile) + chunk_offset(row, step);
    NYBBLE_UNROLL
    for (int c = 0; c < Decode::kChunks; ++c) stage.codes[c] = at<Chunk>(codes, c * kChunkPlaneBytes);
    stage.scales = decoder.read_step(
        p.w.tiles + p.layout.scale_offset(panel, turn.k_tile) + Decode::scale_offset(p, row, step), row,
        step);
    NYBBLE_UNROLL
    for (int batch = 0; batch < kBatches; ++batch) {
      // Lanes past the last token repeat it, and their sums go nowhere.
      const int token = work.first_token + lesser(batch * Matrix::kLines + Matrix::line(), work.tokens - 1);
      stage.x[batch] =
          at<Step>(p.x.values.data, (token * p.x.values.stride + turn.k_tile * kTileCols + step * 16) * 2);
    }
    return stage;
  }

  static NYBBLE_DEVICE void multiply(const Decode& decoder, const Stage& stage, typename Decode::Scale scale,
                                     Sums& sums) {
    Step weights[2];
    NYBBLE_UNROLL
    for (int word = 0; word < 4; ++word) {
      const Chunk pairs = decoder.operand(stage.codes, word, scale);
      NYBBLE_UNROLL
      for (int pair = 0; pair < 4; ++pair) weights[pair % 2].word[pair / 2 * 4 + word] = pairs.word[pair];
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kBatches; ++i)
      Matrix::multiply<T>(sums[i % 2][i / 2], stage.x[i / 2], weights[i % 2]);
  }

  static NYBBLE_DEVICE void scale_rows(Sums& sums, const float (&factor)[2]) {
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kBatches; ++i) {
      NYBBLE_UNROLL
      for (float& sum : sums[i % 2][i / 2]) sum *= factor[i % 2];
    }
  }

  /// A thread finishes tokens of one row.
  NYBBLE_DEVICE void finish(const Work& work, int part, const Partial& partial) const {
    const int own_row = static_cast<int>(thread_index() % kRows);
    const int row = work.first_row + own_row;
    if (row >= p.w.quantized.rows) return;
    finish_tokens<typename Decode::Tiled>(
        p, work, part, row, RowTerms::of(p, p, work, row, p.rescaling->restore),
        static_cast<int>(thread_index() / kRows), kThreads / kRows, [&](int token) {
          float sum = 0;
          for (const auto& of_team : partial) sum += of_team[token][own_row];
          return sum;
        });
  }
};

/// No AMD GPU has been timed: these rates come from counting instructions.
template <Decoding kDecoding, MatrixShape kShape>
std::optional<Plan> plan_matrix(const Request& request) {
  constexpr double kWavesAtOnce = 4;
  constexpr double kTileCycles = 400 + 8 * kShape.tokens;  // for a wave to decode and multiply one tile of K
  if (!request.suits_tensor_cores()) return {};
  std::optional<Plan> best;
  request.for_each_split(kMaxMemorySplit, 4 * kShape.teams, [&](int split) {
    const Schedule s = request.schedule(kShape.rows(), kShape.tokens, split);
    const double loop =
        real(ceil_div(request.k_tiles, split * kShape.teams)) *
        overlapped(kLoadCycles, real(request.blocks_each(s) * kShape.waves()) / kWavesAtOnce * kTileCycles);
    keep_cheaper(best, {.schedule = s,
                        .blocks = s.items() * split,
                        .threads = kShape.waves() * request.gpu.wave_size,
                        .shared_bytes = greater(kTableBytes<kDecoding>, kShape.sums_bytes()),
                        .cycles = overlapped(loop, request.memory_cycles()) + request.summing_cycles(split)});
  });
  return best;
}

template <Decoding kDecoding, MatrixShape kShape>
void launch_matrix(const Problem& problem, const Plan& plan, const Stream& stream) {
  with_activation_type(problem, [&]<class T>(T) {
    launch(MatrixLinear<kDecoding, T, kShape>{problem}, {plan.blocks, plan.shared_bytes, plan.threads},
           stream);
  });
}

bool has_matrix_unit(const Gpu& gpu) { return has_matrix_instructions(gpu.code); }

template <Decoding kDecoding, MatrixShape... kShapes>
Kernels matrix_rows() {
  return {Kernel{.name = tile_name("matrix", kShapes.tokens, kShapes.rows()),
                 .reads = Reads::kPaddedValues,
                 .takes_terms = TakesTerms::kAsTokens,
                 .runs_on = has_matrix_unit,
                 .plan = plan_matrix<kDecoding, kShapes>,
                 .launch = launch_matrix<kDecoding, kShapes>}...};
}

constexpr MatrixShape kFewTokens{.tokens = 16, .row_waves = 1, .teams = 8};
constexpr MatrixShape kManyTokens{.tokens = 64, .row_waves = 4, .teams = 1};

}  // namespace

Kernels matrix_kernels(Decoding decoding) {
  const auto rows = []<Decoding kDecoding>() { return matrix_rows<kDecoding, kFewTokens, kManyTokens>(); };
  return for_each_decoding(rows).at(static_cast<size_t>(decoding));
}

}  // namespace nybble::gpu
