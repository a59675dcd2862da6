// Threads share out blocks of the result. Each widens its operands to float32, a chunk of K at a time, and
// sums over all of K, so neither the thread count nor `split_k` changes a bit.

#include <algorithm>
#include <array>

#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

constexpr int kLines = GemmBlock::kLines;
constexpr int kDepth = GemmBlock::kDepth;

class Widener {
 public:
  Widener(const Operand& operand, const Codec& codec) : operand_(operand), codec_(codec) {
    if (!is_float8(operand.dtype)) return;
    for (uint32_t code = 0; code < table_.size(); ++code) {
      table_[code] =
          visit_float8(operand.dtype, [&](auto element) { return decltype(element)::decode(code); });
    }
  }

  /// Fills to[k][line] for `lines` lines from `first_line` on.
  void operator()(int64_t first_line, int lines, int64_t first_k, int depth, float (*to)[kLines]) const {
    if (!operand_.k_is_adjacent) {
      for (int k = 0; k < depth; ++k) widen(operand_.index(first_line, first_k + k), lines, to[k]);
      return;
    }
    float run[kDepth];
    for (int line = 0; line < lines; ++line) {
      widen(operand_.index(first_line + line, first_k), depth, run);
      for (int k = 0; k < depth; ++k) to[k][line] = run[k];
    }
  }

 private:
  void widen(int64_t index, int count, float* to) const {
    const uint8_t* from = static_cast<const uint8_t*>(operand_.data) + index * size_of(operand_.dtype);
    if (!is_float8(operand_.dtype)) return codec_.load(from, operand_.dtype, count, to);
    std::transform(from, from + count, to, [&](uint8_t code) { return table_[code]; });
  }

  const Operand& operand_;
  const Codec& codec_;
  std::array<float, 256> table_{};
};

}  // namespace

void gemm(const Gemm& p, const Call& call) {
  const InstructionSet& set = instruction_set_for(call);
  const Widener widen_a(p.a, set.codec);
  const Widener widen_b(p.b, set.codec);
  const Team team(call, ceil_div(p.a.lines, 4) * p.b.lines * p.depth);
  const std::shared_ptr<void> scratch = cpu_backend().scratch(team.size() * sizeof(GemmBlock), call);
  const int64_t col_blocks = ceil_div(p.b.lines, kLines);
  team.for_each(ceil_div(p.a.lines, kLines) * col_blocks, [&](int64_t index, int worker) {
    GemmBlock& block = *new (static_cast<GemmBlock*>(scratch.get()) + worker) GemmBlock{};
    const int64_t first_row = index / col_blocks * kLines;
    const int64_t first_col = index % col_blocks * kLines;
    const int rows = static_cast<int>(lesser<int64_t>(p.a.lines - first_row, kLines));
    const int cols = static_cast<int>(lesser<int64_t>(p.b.lines - first_col, kLines));
    for (int64_t k = 0; k < p.depth; k += kDepth) {
      const int depth = static_cast<int>(lesser<int64_t>(p.depth - k, kDepth));
      widen_a(first_row, rows, k, depth, block.a);
      widen_b(first_col, cols, k, depth, block.b);
      set.multiplier.multiply_block(block, rows, cols, depth);
    }
    for (int row = 0; row < rows; ++row) {
      float* sums = block.sums[row];
      for (int col = 0; col < cols; ++col) sums[col] = p.scaled(sums[col], first_row + row, first_col + col);
      for (int col = 0; col < cols && p.may_overflow_early(); ++col)
        sums[col] = p.mended(sums[col], first_row + row, first_col + col);
      const int64_t start = (first_row + row) * p.c.stride + first_col;
      set.codec.store(sums, cols, static_cast<uint8_t*>(p.c.data) + start * size_of(p.c.dtype), p.c.dtype);
    }
  });
}

}  // namespace nybble::cpu
