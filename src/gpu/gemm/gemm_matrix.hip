// gemm on MFMA or WMMA, for operands of one 16-bit type `T` and of any 8-bit ones.
//
// Tile     64 x 64 x 64 of K, in shared memory as [line][k] of `T`. Each of four waves multiplies a quarter.
// Loads    A thread takes runs of eight elements along the operand's adjacent axis, one tile ahead.
// Bytes    Widen through a table that formats/ fills, so OCP and FNUZ mean the same on every GPU.

#include "gpu/gemm/gemm.hpp"
#include "gpu/gemm/gemm_matrix.hpp"
#include "gpu/platform/hip/matrix.hpp"

namespace nybble::gpu {
namespace {

constexpr int kSide = 64;
constexpr int kGemmWaves = 4;
constexpr GemmShape kMatrixShape{.rows = kSide, .cols = kSide, .depth = kSide, .resident = 3};

/// One operand in shared memory.
struct StagedOperand {
  alignas(Chunk) uint16_t tile[kSide][kSide + 8];  ///< Padded to spread the lines over the banks.
  uint16_t widened[256];
};

/// Moves one operand's tiles to shared memory.
template <class T>
class TileLoader {
 public:
  NYBBLE_DEVICE TileLoader(const Operand& operand, int64_t first_line, int64_t depth, StagedOperand& staged)
      : operand_(operand), first_line_(first_line), depth_(depth), staged_(staged) {
    for (uint32_t code = thread_index(); is_float8(operand.dtype) && code < 256; code += kThreads) {
      const float value =
          visit_float8(operand.dtype, [&](auto type) { return decltype(type)::decode(code); });
      staged.widened[code] = static_cast<uint16_t>(round_pair<T>(value, 0));
    }
  }

  /// Into registers. What lies outside the operand is zero.
  NYBBLE_DEVICE void fetch(int64_t first_k) {
    const int bytes = is_float8(operand_.dtype) ? 1 : 2;
    NYBBLE_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const int64_t line = first_line_ + place_of(i).line;
      const int64_t k = first_k + place_of(i).k;
      const int64_t count = operand_.k_is_adjacent ? depth_ - k : operand_.lines - line;
      runs_[i] = {};
      if (line >= operand_.lines || k >= depth_) continue;
      const uint8_t* from = static_cast<const uint8_t*>(operand_.data) + operand_.index(line, k) * bytes;
      if (count < kRun || (reinterpret_cast<std::uintptr_t>(from) & (kRun * bytes - 1)) != 0) {
        runs_[i] = gather(from, static_cast<int>(lesser<int64_t>(count, kRun)) * bytes);
      } else if (bytes == 2) {
        runs_[i] = at<Chunk>(from);
      } else {
        runs_[i] = {{at<uint32_t>(from), at<uint32_t>(from, 4)}};
      }
    }
  }

  /// From registers to shared memory.
  NYBBLE_DEVICE void stage() const {
    NYBBLE_UNROLL
    for (int i = 0; i < kRuns; ++i) {
      const auto [line, k] = place_of(i);
      const Chunk run = is_float8(operand_.dtype) ? widen_bytes(runs_[i]) : runs_[i];
      if (operand_.k_is_adjacent) {
        at<Chunk>(&staged_.tile[line][k]) = run;
      } else {
        NYBBLE_UNROLL
        for (int j = 0; j < kRun; ++j)
          staged_.tile[line + j][k] = static_cast<uint16_t>(run.word[j / 2] >> (j % 2 * 16));
      }
    }
  }

 private:
  static constexpr int kThreads = kGemmWaves * kWaveSize;
  static constexpr int kRun = 8;
  static constexpr int kRuns = kSide * kSide / (kRun * kThreads);

  struct Place {
    int line, k;
  };

  [[nodiscard]] NYBBLE_DEVICE Place place_of(int run) const {
    const int first = (run * kThreads + static_cast<int>(thread_index())) * kRun;
    return operand_.k_is_adjacent ? Place{first / kSide, first % kSide} : Place{first % kSide, first / kSide};
  }

  static NYBBLE_DEVICE_COLD Chunk gather(const uint8_t* from, int bytes) {
    Chunk run{};
    NYBBLE_UNROLL
    for (int i = 0; i < 16; ++i) run.word[i / 4] |= i < bytes ? uint32_t{from[i]} << (i % 4 * 8) : 0;
    return run;
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk widen_bytes(const Chunk& bytes) const {
    Chunk run{};
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i)
      run.word[i / 2] |= uint32_t{staged_.widened[bytes.word[i / 4] >> (i % 4 * 8) & 0xFF]} << (i % 2 * 16);
    return run;
  }

  const Operand& operand_;
  int64_t first_line_;
  int64_t depth_;
  StagedOperand& staged_;
  Chunk runs_[kRuns];
};

template <class T>
struct MatrixGemm {
  static constexpr int kThreads = kGemmWaves * kWaveSize;

  GemmGrid p;

  NYBBLE_DEVICE void operator()() const {
    if constexpr (Matrix::kExists) run();
  }

  NYBBLE_DEVICE void run() const {
    auto* staged = &at<StagedOperand>(shared_memory());
    const GemmTile tile = p.tile({kSide, kSide});
    TileLoader<T> a(p.a, tile.first_row, p.depth, staged[0]);
    TileLoader<T> b(p.b, tile.first_col, p.depth, staged[1]);
    // A wave's two right operands are its even and its odd columns, so that a lane holds neighbours.
    const int wave = static_cast<int>(thread_index() / kWaveSize);
    const int row = wave / 2 * (kSide / 2);
    const int col = wave % 2 * (kSide / 2) + Matrix::line() * 2;
    Matrix::Sums sums[2][2] = {};
    a.fetch(tile.first_k);
    b.fetch(tile.first_k);
    for (int64_t first_k = tile.first_k; first_k < tile.end_k; first_k += kSide) {
      sync_block();
      a.stage();
      b.stage();
      sync_block();
      if (first_k + kSide < tile.end_k) {
        a.fetch(first_k + kSide);
        b.fetch(first_k + kSide);
      }
      if (tile.first_row + row >= p.a.lines) continue;
      NYBBLE_NO_UNROLL
      for (int step = 0; step < kSide / 16; step += Matrix::kGroups) {
        const int k = (step + Matrix::group()) * 16;
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) {
          Matrix::multiply<T>(sums[i / 2][i % 2],
                              at<Step>(&staged[0].tile[row + i / 2 * Matrix::kLines + Matrix::line()][k]),
                              at<Step>(&staged[1].tile[col + i % 2][k]));
        }
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * Matrix::kSums; ++i) {
      const int half = i / Matrix::kSums;
      const int sum = i % Matrix::kSums;
      store(tile.part, tile.first_row + row + half * Matrix::kLines + Matrix::row_of(sum),
            tile.first_col + col, sums[half][0][sum], sums[half][1][sum]);
    }
  }

  NYBBLE_DEVICE_COLD void store(int64_t part, int64_t row, int64_t col, float first, float second) const {
    p.store(part, row, col, first, second);
  }
};

template <class T>
bool gemm_as(DType dtype, const Gemm& problem, const Stream& stream) {
  const auto fits = [&](const Operand& side) { return side.dtype == dtype || is_float8(side.dtype); };
  if (!fits(problem.a) || !fits(problem.b)) return false;
  run_gemm(problem, kMatrixShape, stream, [&](const GemmGrid& grid, int64_t blocks) {
    launch(MatrixGemm<T>{grid}, {blocks, 2 * sizeof(StagedOperand), kGemmWaves * stream.gpu().wave_size},
           stream);
  });
  return true;
}

}  // namespace

bool gemm_matrix(const Gemm& problem, const Stream& stream) {
  return has_matrix_instructions(stream.gpu().code) &&
         (gemm_as<BFloat16>(DType::kBFloat16, problem, stream) ||
          gemm_as<Float16>(DType::kFloat16, problem, stream));
}

}  // namespace nybble::gpu
