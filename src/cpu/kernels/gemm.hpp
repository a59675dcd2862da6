#pragma once

// One block of `gemm`. As in `linear`, lanes are the lines of `b`, and the values of `a` are broadcast.

#include "cpu/kernels/plain.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

/// An operand as a source. Its runs are its lines if K is adjacent, and otherwise its values of K.
struct OperandRuns {
  const Operand& operand;
  const Codec& codec;
  int runs_ahead;  ///< How much later its caller wants the run that is prefetched.
  int64_t size = size_of(operand.dtype);

  NYBBLE_INLINE const float* operator()(int64_t run, int64_t start, int count, float* buffer) const {
    const uint8_t* from = static_cast<const uint8_t*>(operand.data) + (run * operand.stride + start) * size;
    prefetch_far(from + runs_ahead * operand.stride * size, count * size);
    // Callers may read whole panels' worth.
    if (operand.dtype == DType::kFloat32 && count % kPanelRows == 0)
      return reinterpret_cast<const float*>(from);
    codec.load(from, operand.dtype, count, buffer);
    return buffer;
  }
};

/// Fills `x`, as [chunk][token], for some columns.
inline void widen_tokens(const GemmBlock& block, int64_t first_col, int64_t end_col) {
  const OperandRuns a{block.problem.a, block.codec, 8};
  float* to = block.memory.x;
  for (int64_t col = first_col; col < end_col; col += kChunkCols, to += block.tokens * kChunkCols) {
    const auto cols = static_cast<int>(lesser<int64_t>(kChunkCols, end_col - col));
    if (!a.operand.k_is_adjacent) {
      widen_across(a, col, cols, block.first_token, block.tokens, to, kChunkCols);
      continue;
    }
    for (int t = 0; t < block.tokens; ++t) {
      float* buffer = to + t * kChunkCols;
      const float* values = a(block.first_token + t, col, cols, buffer);
      if (values != buffer) std::copy_n(values, cols, buffer);
    }
  }
}

/// For a `b` whose lines are adjacent. It is read along them, and dealt to all of the block's panels at once.
inline void multiply_across_lines(const GemmBlock& block, const RowProduct& p) {
  // For few tokens, the panels are so shallow that they stay in the first-level cache.
  const int depth = block.problem.a.lines <= GemmBlock::kFewTokens ? 8 : kChunkCols;
  const OperandRuns b{block.problem.b, block.codec, 8};
  alignas(64) float buffer[kChunkCols] = {};
  // The extra step keeps the panels out of each other's cache sets.
  const int panel_words = (depth + 1) * kPanelRows;
  p.for_each_chunk([&](int64_t first_col, int cols, const uint8_t* x) {
    for (int col = 0; col < cols; col += depth) {
      const int steps = lesser(depth, cols - col);
      for (int step = 0; step < steps; ++step) {
        uint32_t* to = p.panel + step * kPanelRows;
        for (int first = 0; first < p.rows; first += kChunkCols) {
          const int count = lesser(kChunkCols, p.rows - first);
          const float* values = b(first_col + col + step, p.first_row + first, count, buffer);
          for (int i = 0; i < count; i += kPanelRows, to += panel_words) {
            NYBBLE_UNROLLED(v, kPanelVectors) store(to + v * kLanes, load<Floats>(values + i + v * kLanes));
          }
        }
      }
      for (int row = 0; row < p.rows; row += kPanelRows) {
        multiply_panel({.weights = p.panel + row / kPanelRows * panel_words,
                        .steps = steps,
                        .x = x + 4 * col,
                        .sums = p.sums_at(row)},
                       p.tokens);
      }
    }
  });
}

inline void multiply_block(const GemmBlock& block) {
  const Gemm& p = block.problem;
  const int64_t slab = GemmBlock::kMaxTokens / block.tokens * kChunkCols;
  for (int64_t col = 0; col < p.depth; col += slab) {
    const RowProduct product{.first_row = block.first_line,
                             .rows = block.lines,
                             .first_col = col,
                             .end_col = lesser(col + slab, p.depth),
                             .tokens = block.tokens,
                             .x = reinterpret_cast<const uint8_t*>(block.memory.x),
                             .x_chunk_bytes = block.tokens * kChunkCols * int64_t{sizeof(float)},
                             .sums = block.memory.sums,
                             .panel = block.memory.panels};
    widen_tokens(block, col, product.end_col);
    if (!p.b.k_is_adjacent) {
      multiply_across_lines(block, product);
    } else if (p.a.lines <= kMaxDotTokens) {
      multiply_by_dots(OperandRuns{p.b, block.codec, 1}, product);
    } else {
      multiply_by_panels(OperandRuns{p.b, block.codec, kPanelRows}, product);
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
