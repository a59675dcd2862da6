// gemm on mma.sync, and the way to the tensor cores. block.hpp describes the tile.

#include "core/shape.hpp"
#include "gpu/gemm/block.hpp"

namespace nybble::gpu {
namespace {

template <class T, BlockShape kShape, OperandForms kForms>
struct MmaGemm {
  using Block = GemmBlock<T, kShape, kForms, kForms.left_is_narrow && kForms.left_along_k>;

  static constexpr int kThreads = kGemmThreads;
  static constexpr int kBlocksPerMultiprocessor = kShape.resident;

  TensorGemm p;

  /// More than two stages are of use only to asynchronous copies, and only they are given more.
  static constexpr bool suits(device::Target code) {
    return tensor_cores_take<T>(code) && has_async_copies(code) == (kShape.stages > 2);
  }

  NYBBLE_DEVICE void operator()() const {
    Block block(p);
    block.start(kShape.stages - 1);
    NYBBLE_NO_UNROLL
    for (int left = block.k_tiles(); left > 0; --left, block.advance()) {
      wait_for_copies<kShape.stages - 2>();
      sync_block();
      NYBBLE_UNROLL
      for (int k = 0; k < kShape.depth; k += kSlab) {
        const auto slab = block.left_slab(k);
        NYBBLE_UNROLL
        for (int group = 0; group < Block::kGroups; ++group) {
          // Not straight after the barrier, when the tensor cores would stand idle.
          if (k == 0 && group == Block::kGroups / 4) block.fetch();
          const Chunk right = Block::Right::right(block.right_tile(), group * 8, k);
          NYBBLE_UNROLL
          for (int i = 0; i < 2 * Block::kStrips; ++i) {
            const int step = i / Block::kStrips;
            const int strip = i % Block::kStrips;
            mma_16x8x16<T>(block.sums[strip] + group * 4, slab[strip][step], right.word[2 * step],
                           right.word[2 * step + 1]);
          }
        }
      }
    }
    block.finish();
  }
};

constexpr int kFewLines = 16;

/// Bound by the traffic of the left operand: read 128 bytes of a line at once, and keep many in flight.
template <class T, OperandForms kForms>
using FewLinesGemm = MmaGemm<T, BlockShape{128, kFewLines, kForms.left_is_narrow ? 128 : 64, 4, 2}, kForms>;

/// Bound by the tensor cores: the largest tile whose stages fit every GPU from Ampere on.
template <class T, OperandForms kForms>
using ManyLinesGemm = MmaGemm<T, BlockShape{256, 128, kForms.left_is_narrow ? 64 : 32, 3, 1}, kForms>;

/// The largest that fits Turing, where it also keeps up with memory for a few lines.
template <class T, OperandForms kForms>
using TuringGemm = MmaGemm<T, BlockShape{128, 64, kForms.left_is_narrow ? 128 : 64, 2, 1}, kForms>;

/// Runs the one of a family of kernels that fits the operands.
template <template <class, OperandForms> class Kernel>
void launch_fitting(const TensorGemm& p, const Stream& stream) {
  visit_forms(p, [&]<class T, OperandForms kForms>() {
    using Block = typename Kernel<T, kForms>::Block;
    run_gemm(p.grid, Block::shape(p.is_transposed), stream, [&](const GemmGrid& grid, int64_t blocks) {
      launch(Kernel<T, kForms>{{grid, p.is_transposed, p.widening}},
             {.blocks = blocks, .shared_bytes = Block::kSharedBytes, .overlaps = true}, stream);
    });
  });
}

/// Copies an operand as a 16-bit type, with its runs padded with zeros. A thread makes one chunk.
struct Widen {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Operand from;
  int64_t runs;
  int64_t length;
  int64_t run_chunks;
  DType dtype;
  Chunk* to;

  NYBBLE_DEVICE void operator()() const {
    const int64_t run = grid_thread_index() / run_chunks;
    const int64_t first = grid_thread_index() % run_chunks * 8;
    const auto value = [&](int64_t i) { return i < length ? from.value(run * from.stride + i) : 0; };
    release_successor();
    wait_for_predecessor();
    if (run >= runs) return;
    Chunk chunk;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i)
      chunk.word[i] = round_pair_to(dtype, value(first + 2 * i), value(first + 2 * i + 1));
    to[grid_thread_index()] = chunk;
  }
};

/// Points `operand` at a widened, padded copy, unless `keeps_type` and it is in whole, aligned chunks.
std::shared_ptr<void> make_ready(Operand& operand, DType wide, bool keeps_type, int64_t depth,
                                 const Stream& stream) {
  const int64_t runs = operand.k_is_adjacent ? operand.lines : depth;
  const int64_t length = operand.k_is_adjacent ? depth : operand.lines;
  const int64_t in_chunk = int64_t{sizeof(Chunk)} / size_of(operand.dtype);
  if (keeps_type && length % in_chunk == 0 && operand.stride % in_chunk == 0 &&
      is_aligned(operand.data, sizeof(Chunk))) {
    return {};
  }
  const int64_t run_chunks = ceil_div(length, 8);
  std::shared_ptr<void> memory = stream.scratch(checked_numel({runs, run_chunks, sizeof(Chunk)}));
  launch(Widen{operand, runs, length, run_chunks, wide, static_cast<Chunk*>(memory.get())},
         {.blocks = ceil_div(runs * run_chunks, Widen::kThreads), .overlaps = true}, stream);
  operand.data = memory.get();
  operand.dtype = wide;
  operand.stride = run_chunks * 8;
  return memory;
}

}  // namespace

bool gemm_mma(const Gemm& problem, const Stream& stream) {
  // float16 holds every 8-bit float.
  const DType wide = problem.a.dtype == DType::kBFloat16 || problem.b.dtype == DType::kBFloat16
                         ? DType::kBFloat16
                         : DType::kFloat16;
  const auto fits = [&](const Operand& operand) { return operand.dtype == wide || is_float8(operand.dtype); };
  if (!fits(problem.a) || !fits(problem.b) || problem.depth == 0 || problem.depth >= 1 << 30 ||
      !tensor_cores_take(stream.gpu().code, wide))
    return false;

  // The longer operand goes left, but an 8-bit one that fills a tile goes there first, which saves a copy.
  const auto rank = [](const Operand& operand) {
    return std::tuple(is_float8(operand.dtype) && operand.lines >= 256, operand.lines,
                      is_float8(operand.dtype));
  };
  TensorGemm p{{problem}, rank(problem.b) >= rank(problem.a)};
  Operand& left = p.is_transposed ? p.grid.b : p.grid.a;
  Operand& right = p.is_transposed ? p.grid.a : p.grid.b;
  std::optional<Widening> widening = Widening();
  if (is_float8(left.dtype)) {
    widening = visit_float8(left.dtype, [&]<class Element>(Element) {
      return wide == DType::kFloat16 ? Widening::of<Element, Float16>() : Widening::of<Element, BFloat16>();
    });
  }
  p.widening = widening.value_or(Widening());
  const std::array copies = {make_ready(left, wide, widening.has_value(), problem.depth, stream),
                             make_ready(right, wide, right.dtype == wide, problem.depth, stream)};

  if (is_turing(stream.gpu().code)) {
    launch_fitting<TuringGemm>(p, stream);
  } else if (right.lines <= 3 * kFewLines) {
    // Several tiles of a few lines each read all of the left operand, but find it in the cache.
    launch_fitting<FewLinesGemm>(p, stream);
#ifdef NYBBLE_WITH_HOPPER
  } else if (stream.gpu().has_wgmma && stream.context().overrides.kernel != "mma" && suits_wgmma(p)) {
    gemm_wgmma(p, stream);
#endif
  } else {
    launch_fitting<ManyLinesGemm>(p, stream);
  }
  return true;
}

}  // namespace nybble::gpu
