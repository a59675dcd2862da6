// gemm's plan, and its general kernel: any types, widened to float32 in shared memory and summed by FMAs.

#include "core/shape.hpp"
#include "gpu/gemm/gemm.hpp"
#include "gpu/gemm/gemm_matrix.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

constexpr int kFmaLines = 64;
constexpr int kFmaDepth = 32;
constexpr GemmShape kFmaShape{.rows = kFmaLines, .cols = kFmaLines, .depth = kFmaDepth, .resident = 4};

struct FmaGemm {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = kFmaShape.resident;
  static constexpr int kEach = 4;  // rows, and columns, for a thread
  static_assert(kThreads * kEach * kEach == kFmaLines * kFmaLines);

  /// [k][line], padded to spread a line over the banks.
  using Widened = float[kFmaDepth][kFmaLines + 4];
  struct Shared {
    Widened a, b;
  };

  GemmGrid p;

  NYBBLE_DEVICE void operator()() const {
    auto& shared = at<Shared>(shared_memory());
    const GemmTile tile = p.tile({kFmaLines, kFmaLines});
    const int row = static_cast<int>(thread_index()) / (kFmaLines / kEach) * kEach;
    const int col = static_cast<int>(thread_index()) % (kFmaLines / kEach) * kEach;
    float sums[kEach][kEach] = {};
    for (int64_t first_k = tile.first_k; first_k < tile.end_k; first_k += kFmaDepth) {
      sync_block();
      widen_tile(p.a, tile.first_row, first_k, shared.a);
      widen_tile(p.b, tile.first_col, first_k, shared.b);
      sync_block();
      for (int k = 0; k < kFmaDepth && tile.first_row + row < p.a.lines; ++k) {
        const Chunk a = at<Chunk>(&shared.a[k][row]);
        const Chunk b = at<Chunk>(&shared.b[k][col]);
        NYBBLE_UNROLL
        for (int i = 0; i < kEach * kEach; ++i) {
          float& sum = sums[i / kEach][i % kEach];
          sum = fused_multiply_add(float_of(a.word[i / kEach]), float_of(b.word[i % kEach]), sum);
        }
      }
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kEach * kEach; i += 2) {
      const float* two = &sums[i / kEach][i % kEach];
      p.store(tile.part, tile.first_row + row + i / kEach, tile.first_col + col + i % kEach, two[0], two[1]);
    }
  }

  /// Neighbouring threads read neighbouring elements.
  NYBBLE_DEVICE void widen_tile(const Operand& operand, int64_t first_line, int64_t first_k,
                                Widened& to) const {
    for (int i = static_cast<int>(thread_index()); i < kFmaLines * kFmaDepth; i += kThreads) {
      const int line = operand.k_is_adjacent ? i / kFmaDepth : i % kFmaLines;
      const int k = operand.k_is_adjacent ? i % kFmaDepth : i / kFmaLines;
      const bool inside = first_line + line < operand.lines && first_k + k < p.depth;
      to[k][line] = inside ? operand.value(operand.index(first_line + line, first_k + k)) : 0;
    }
  }
};

/// Adds the parts of a split, in order.
struct AddParts {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  const float* parts;
  int64_t count;
  int64_t rows;
  int64_t cols;
  Rows c;

  NYBBLE_DEVICE void operator()() const {
    release_successor();
    wait_for_predecessor();
    const int64_t i = grid_thread_index();
    if (i >= rows * cols) return;
    float sum = parts[i];
    for (int64_t part = 1; part < count; ++part) sum += parts[part * rows * cols + i];
    store_float(c.data, c.dtype, i / cols * c.stride + i % cols, sum);
  }
};

/// A pass over the result, for the rare outputs whose sums overflowed.
struct MendOutputs {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Gemm p;

  NYBBLE_DEVICE void operator()() const {
    release_successor();
    wait_for_predecessor();
    const int64_t row = grid_thread_index() / p.b.lines;
    const int64_t col = grid_thread_index() - row * p.b.lines;
    if (row >= p.a.lines) return;
    const int64_t index = row * p.c.stride + col;
    if (const float value = load_float(p.c.data, p.c.dtype, index); !is_finite(value))
      store_float(p.c.data, p.c.dtype, index, p.mended(value, row, col));
  }
};

void multiply(const Gemm& problem, const Stream& stream) {
  const std::string_view forced = stream.context().overrides.kernel;
#ifdef NYBBLE_WITH_MMA
  if (forced != "fma" && gemm_mma(problem, stream)) return;
#elif defined(NYBBLE_PLATFORM_HIP)
  if (forced != "fma" && gemm_matrix(problem, stream)) return;
#endif
  if (!forced.empty() && forced != "fma")
    throw detail::KernelDeclined("gemm: the tensor cores decline these operands");
  if (problem.depth > 0)
    stream.report_slow_path(
        "gemm runs without tensor cores, which need one 16-bit type that holds both operands");
  run_gemm(problem, kFmaShape, stream, [&](const GemmGrid& grid, int64_t blocks) {
    launch(FmaGemm{grid}, {blocks, sizeof(FmaGemm::Shared)}, stream);
  });
}

}  // namespace

void run_gemm(const Gemm& problem, GemmShape shape, const Stream& stream,
              const std::function<void(const GemmGrid&, int64_t)>& launch_blocks) {
  // Any shorter, and a part's sums cost more to move than its operands.
  constexpr int64_t kLeastPartDepth = 512;
  const int64_t row_tiles = ceil_div(problem.a.lines, shape.rows);
  const int64_t col_tiles = ceil_div(problem.b.lines, shape.cols);
  const int64_t to_fill_the_gpu =
      int64_t{stream.gpu().multiprocessors} * shape.resident / (row_tiles * col_tiles);
  const int64_t wanted =
      problem.split_k > 0 ? problem.split_k : lesser(to_fill_the_gpu, problem.depth / kLeastPartDepth);
  const int64_t depth = greater<int64_t>(problem.depth, 1);
  const int64_t part_depth = round_up(ceil_div(depth, greater<int64_t>(wanted, 1)), shape.depth);
  const int64_t parts = ceil_div(depth, part_depth);

  GemmGrid grid{problem, static_cast<uint32_t>(row_tiles), static_cast<uint32_t>(col_tiles), part_depth};
  if (parts == 1) return launch_blocks(grid, row_tiles * col_tiles);
  const std::shared_ptr<void> sums =
      stream.scratch(checked_numel({parts, problem.a.lines, problem.b.lines}) * size_of(DType::kFloat32));
  grid.c = {sums.get(), DType::kFloat32, problem.b.lines};
  launch_blocks(grid, row_tiles * col_tiles * parts);
  const AddParts adder{static_cast<const float*>(sums.get()), parts, problem.a.lines, problem.b.lines,
                       problem.c};
  launch(adder, {.blocks = ceil_div(adder.rows * adder.cols, AddParts::kThreads), .overlaps = true}, stream);
}

void gemm(const Gemm& problem, const Stream& stream) {
  multiply(problem, stream);
  if (!problem.may_overflow_early()) return;
  const int64_t outputs = problem.a.lines * problem.b.lines;
  launch(MendOutputs{problem}, {.blocks = ceil_div(outputs, MendOutputs::kThreads), .overlaps = true},
         stream);
}

}  // namespace nybble::gpu
