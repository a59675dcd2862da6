// From either form of an FP4 matrix to the tiles of operands.hpp, and the multiply that starts with that.
// A block makes one tile, and a thread one step of two neighbouring rows.

#include "gpu/linear/fp4/operands.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu::blackwell {
namespace {

static_assert(kStepCols == kTileCols, "a step of a packed weight must be one of its tiles");

/// Neighbouring codes of one row, low nibble first, and their block's scale.
struct Run {
  static constexpr int kCols = 16;

  uint64_t codes = 0;
  uint32_t scale = 0;
};

template <class F>
struct Arrange {
  using Tile = OperandTile<F>;
  static constexpr int kThreads = kLines / 2 * kSteps;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kRuns = kStepCols / Run::kCols;

  PackedView matrix;
  TileLayout layout;
  bool codes_are_aligned;
  Side side;
  uint32_t k_tiles;
  Tile* tiles;

  NYBBLE_DEVICE void operator()() const {
    const int step = static_cast<int>(thread_index() % kSteps);
    const int pair = static_cast<int>(thread_index() / kSteps * 2);
    const int first_row = static_cast<int>(block_index() / k_tiles) * kLines + pair;
    const int first_col = static_cast<int>(block_index() % k_tiles) * kLineCols + step * kStepCols;
    // Every load comes before the first store, so that none waits for another.
    Run runs[2][kRuns];
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kRuns; ++i)
      runs[i % 2][i / 2] = read(first_row + i % 2, first_col + i / 2 * Run::kCols);
    write(runs[0], line_of(side, pair), step);
    write(runs[1], line_of(side, pair + 1), step);
  }

  [[nodiscard]] NYBBLE_DEVICE Run read(int row, int col) const {
    const int count = static_cast<int>(matrix.quantized.cols) - col;
    if (row >= matrix.quantized.rows || count <= 0) return {};
    Run run = matrix.tiles != nullptr ? read_packed(row, col) : read_plain(row, col);
    // The tensor cores ignore a scale's sign, so it moves to the codes.
    if (HasE4M3Scales<F> && (run.scale & E4M3::kSignBit) != 0)
      run = {run.codes ^ 0x8888888888888888, run.scale ^ E4M3::kSignBit};
    // What pads a row's last block need not be zero.
    if (count < Run::kCols) run.codes &= (uint64_t{1} << count * 4) - 1;
    return run;
  }

  [[nodiscard]] NYBBLE_DEVICE Run read_packed(int row, int col) const {
    const int panel = row / kPanelRows;
    const int k_tile = col / kTileCols;
    const Chunk chunk =
        at<Chunk>(matrix.tiles, layout.code_offset(panel, k_tile) +
                                    chunk_offset(row % kPanelRows, col % kTileCols / Run::kCols));
    Run run;
    NYBBLE_UNROLL
    for (int byte = 0; byte < 8; ++byte) {
      const uint32_t both_rows = E2M1Word::gather(chunk.word[byte % 4], byte / 4);
      run.codes |= uint64_t{both_rows >> row % 2 * 8 & 0xFF} << byte * 8;
    }
    run.scale =
        matrix.tiles[layout.scale_offset(panel, k_tile) +
                     scale_place(row % kPanelRows, col % kTileCols / F::kBlockSize, Tile::kStepBlocks)];
    if constexpr (HasE4M3Scales<F>) run.scale = NormalScale::to_e4m3(run.scale);
    run.scale -= raise_of_row<F>(matrix.tiles, layout, row);
    return run;
  }

  [[nodiscard]] NYBBLE_DEVICE Run read_plain(int row, int col) const {
    const QuantizedView& q = matrix.quantized;
    const uint8_t* codes = q.codes + (row * q.code_cols<F>() + col) / 2;
    Run run{.scale = at<uint8_t>(q.scales, q.scale_index<F>(row, col))};
    if (codes_are_aligned) {
      run.codes = at<uint64_t>(codes);
    } else {
      NYBBLE_NO_UNROLL
      for (int byte = 0; byte < 8; ++byte) run.codes |= uint64_t{codes[byte]} << byte * 8;
    }
    return run;
  }

  NYBBLE_DEVICE void write(const Run (&runs)[kRuns], int line, int step) const {
    Tile& tile = tiles[block_index()];
    NYBBLE_UNROLL
    for (int i = 0; i < kRuns; i += 2) {
      const auto word = [&](int run, int half) {
        return static_cast<uint32_t>(runs[run].codes >> half * 32);
      };
      at<Chunk>(tile.codes, Tile::code_offset(line, step * kStepBytes + i * Run::kCols / 2)) = {
          {word(i, 0), word(i, 1), word(i + 1, 0), word(i + 1, 1)}};
    }
    typename Tile::StepScales scales = 0;
    NYBBLE_UNROLL
    for (int block = 0; block < Tile::kStepBlocks; ++block)
      scales |= runs[block * F::kBlockSize / Run::kCols].scale << block * 8;
    at<typename Tile::StepScales>(tile.scales, Tile::scale_offset(line, step * Tile::kStepBlocks)) = scales;
  }
};

}  // namespace

std::shared_ptr<void> arrange(const PackedView& matrix, Side side, const Stream& stream) {
  const QuantizedView& q = matrix.quantized;
  const auto k_tiles = static_cast<uint32_t>(ceil_div(q.cols, kLineCols));
  const int64_t count = ceil_div(q.rows, kLines) * k_tiles;
  return visit_fp4(q.format, [&]<class F>(F) {
    std::shared_ptr<void> tiles = stream.scratch(count * int64_t{sizeof(OperandTile<F>)});
    launch(Arrange<F>{matrix, TileLayout(q), is_aligned(q.codes, sizeof(uint64_t)), side, k_tiles,
                      static_cast<OperandTile<F>*>(tiles.get())},
           {count}, stream);
    return tiles;
  });
}

Schedule fp4_schedule(const Problem& problem) {
  // As many rows of weights as pass over all tokens before the next ones start, and meanwhile stay in L2.
  constexpr int kBandRows = 2048;
  const auto row_tiles = static_cast<uint32_t>(ceil_div(problem.w.quantized.rows, kLines));
  return {.tile_rows = kLines,
          .tile_tokens = kLines,
          .row_tiles = row_tiles,
          .token_tiles = static_cast<uint32_t>(ceil_div(problem.tokens, kLines)),
          .band = lesser<uint32_t>(row_tiles, kBandRows / kLines)};
}

void multiply(Fp4Launcher launcher, const Problem& problem, const Stream& stream) {
  QuantizedView tokens = *problem.x.codes;
  tokens.rows = tokens.total_rows();
  tokens.matrices = 1;
  const std::shared_ptr<void> w_tiles = arrange(problem.w, Side::kWeights, stream);
  const std::shared_ptr<void> x_tiles = arrange({.quantized = tokens}, Side::kTokens, stream);
  Fp4Multiply p{problem, w_tiles.get(), x_tiles.get(), static_cast<int>(ceil_div(tokens.cols, kLineCols))};
  p.stores_pairs = p.ending.y.dtype != DType::kFloat32 && p.has_paired_rows();
  launcher(p, stream);
}

std::optional<Plan> plan_fp4(const Request& request) {
  // Arranging a weight triples its traffic. Up to here that should cost more than the other kernels'
  // arithmetic.
  constexpr int64_t kMostTokensForOthers = 64;
  constexpr int64_t kMostCount = int64_t{1} << 30;  // The kernels count columns and items in 32 bits.
  const Problem& p = request.problem;
  const QuantizedView& w = p.w.quantized;
  if (p.x.codes == nullptr || p.x.codes->format != w.format ||
      !has_opted_in(w.format, request.gpu, request.overrides))
    return {};
  const Schedule schedule = fp4_schedule(p);
  if (p.groups.exist() || w.cols == 0 || w.cols > kMostCount || schedule.items() > kMostCount) return {};
  if (p.tokens <= kMostTokensForOthers && !request.is_forced()) return {};
  return Plan{.schedule = schedule};  // No hardware has timed it, so it claims no time: opting in chooses it.
}

}  // namespace nybble::gpu::blackwell
