// y[M, N] = x[M, K] * w[N, K]^T on MFMA or WMMA. The weights are the right operand, so that all of a lane's
// sums belong to the two rows that it decodes.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens. A wave takes 32 rows, as two operands: the even
//          rows and the odd. Teams of waves take turns along K.
// Loads    Straight to registers, one multiply ahead. A lane's chunk is one step of its two rows.
// Needs    Activations padded with zeros to whole tiles.
// Keeps    Sums are float32, and teams are added in order, so reruns match bit for bit.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/ending.hpp"
#include "gpu/platform/hip/matrix.hpp"

namespace nybble::gpu {
namespace {

template <Decoding kDecoding, class T, MatrixShape kShape>
struct MatrixLinear {
  using Decode = Decoder<kDecoding, T>;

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

  NYBBLE_DEVICE void operator()() const {
    if constexpr (Matrix::kExists) run();
  }

  NYBBLE_DEVICE void run() const {
    const Decode decoder{{p, shared_memory()}};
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
    decoder.prepare(kThreads);
    typename Decode::Rows rows = decoder.rows(work, row, turn.k_tile);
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

    if (Decode::kLooksUp) sync_block();  // The sums overwrite the tables.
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
    stage.scales = decoder.read_step(p.w.tiles + p.layout.scale_offset(panel, turn.k_tile) +
                                     Decode::scale_offset(p, row, step));
    NYBBLE_UNROLL
    for (int batch = 0; batch < kBatches; ++batch) {
      // Lanes past the last token repeat it, and their sums go nowhere.
      const int token = work.first_token + lesser(batch * Matrix::kLines + Matrix::line(), work.tokens - 1);
      stage.x[batch] = at<Step>(p.x.data, (token * p.x.stride + turn.k_tile * kTileCols + step * 16) * 2);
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
    const RowTerms terms = RowTerms::of(p, work, row, part == 0);
    NYBBLE_NO_UNROLL
    for (int token = static_cast<int>(thread_index() / kRows); token < work.tokens;
         token += kThreads / kRows) {
      float sum = 0;
      for (const auto& of_team : partial) sum += of_team[token][own_row];
      store_one(p, work, part, token, row, sum, terms);
    }
  }
};

}  // namespace

template <MatrixShape kShape>
void launch_matrix(const Problem& problem, const Launch& plan, const Stream& stream) {
  const Grid grid{.blocks = plan.blocks,
                  .shared_bytes = plan.shared_bytes,
                  .threads = kShape.waves() * stream.gpu().wave_size};
  with_activation_type(problem, [&]<class T>(T) {
    using enum Decoding;
    switch (problem.constants.decoding) {
      case kNvfp4:
        return launch(MatrixLinear<kNvfp4, T, kShape>{problem}, grid, stream);
      case kMxfp4:
        return launch(MatrixLinear<kMxfp4, T, kShape>{problem}, grid, stream);
      case kMxfp8:
        return launch(MatrixLinear<kMxfp8, T, kShape>{problem}, grid, stream);
      case kFp8:
        return launch(MatrixLinear<kFp8, T, kShape>{problem}, grid, stream);
      case kCodeBook:
        return launch(MatrixLinear<kCodeBook, T, kShape>{problem}, grid, stream);
    }
  });
}

template void launch_matrix<kMatrix16>(const Problem&, const Launch&, const Stream&);
template void launch_matrix<kMatrix64>(const Problem&, const Launch&, const Stream&);

}  // namespace nybble::gpu
