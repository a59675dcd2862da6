// Threads share out blocks of the result. Each sums over all of K, in an order that the shapes alone decide,
// so neither the thread count nor `split_k` changes a bit.

#include <algorithm>

#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

/// Scales the sums of `count` outputs of one row, and rounds them into `c`.
void finish(const Gemm& p, const Codec& codec, int64_t row, int64_t first_col, int count, float* sums) {
  if (p.a.scales != nullptr || p.b.scales != nullptr) {
    for (int i = 0; i < count; ++i) sums[i] = p.scaled(sums[i], row, first_col + i);
  }
  if (p.may_overflow_early()) {
    for (int i = 0; i < count; ++i) sums[i] = p.mended(sums[i], row, first_col + i);
  }
  const int64_t start = row * p.c.stride + first_col;
  codec.store(sums, count, static_cast<uint8_t*>(p.c.data) + start * size_of(p.c.dtype), p.c.dtype);
}

/// `is_swapped` says that the block's tokens are the columns of `p`'s result.
void finish_block(const Gemm& p, const GemmBlock& block, bool is_swapped) {
  for (int line = 0; line < block.lines; line += kStripRows) {
    float* strip = block.memory.sums + line * block.tokens;
    const int lines = lesser(kStripRows, block.lines - line);
    if (!is_swapped) {
      for (int t = 0; t < block.tokens; ++t)
        finish(p, block.codec, block.first_token + t, block.first_line + line, lines, strip + t * kStripRows);
      continue;
    }
    for (int i = 0; i < lines; ++i) {
      float sums[GemmBlock::kMaxTokens];
      for (int t = 0; t < block.tokens; ++t) sums[t] = strip[t * kStripRows + i];
      finish(p, block.codec, block.first_line + line + i, block.first_token, block.tokens, sums);
    }
  }
}

}  // namespace

void gemm(const Gemm& p, const Call& call) {
  const InstructionSet& set = instruction_set_for(call);
  // The lines of `b` fill the lanes. If they are too few, those of `a` do.
  const bool is_swapped = p.b.lines < lesser<int64_t>(p.a.lines, kMaxPanelRows);
  const Gemm oriented = is_swapped ? Gemm{p.b, p.a, p.depth} : p;
  const int64_t all_tokens = oriented.a.lines;
  const int64_t all_lines = oriented.b.lines;

  const Team team(call, ceil_div(all_tokens, 4) * all_lines * p.depth);
  const int64_t tokens = ceil_div(all_tokens, ceil_div(all_tokens, GemmBlock::kMaxTokens));
  const int64_t down = ceil_div(all_tokens, tokens);
  // Wide blocks widen `a` less often. Narrower ones give each thread an equal count.
  const int64_t most_lines =
      all_tokens <= GemmBlock::kFewTokens ? GemmBlock::kMaxLinesForFewTokens : GemmBlock::kMaxLines;
  const int64_t wanted = round_up(down * ceil_div(all_lines, most_lines), team.size());
  const int64_t lines = round_up(ceil_div(all_lines, ceil_div(wanted, down)), kStripRows);
  const int64_t across = ceil_div(all_lines, lines);

  const auto scratch = cpu_backend().scratch(team.size() * sizeof(GemmBlock::Memory), call);
  team.for_each(down * across, [&](int64_t index, int worker) {
    const int64_t first_token = index / across * tokens;
    const int64_t first_line = index % across * lines;
    const GemmBlock block{
        .problem = oriented,
        .first_token = first_token,
        .tokens = static_cast<int>(lesser(tokens, all_tokens - first_token)),
        .first_line = first_line,
        .lines = static_cast<int>(lesser(lines, all_lines - first_line)),
        .memory = *new (static_cast<GemmBlock::Memory*>(scratch.get()) + worker) GemmBlock::Memory,
        .codec = set.codec};
    std::fill_n(block.memory.sums, block.tokens * round_up(block.lines, kStripRows), 0.0F);
    set.multiplier.multiply_block(block);
    finish_block(p, block, is_swapped);
  });
}

}  // namespace nybble::cpu
