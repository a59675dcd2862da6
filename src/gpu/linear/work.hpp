#pragma once

// From an item's number to the rows, tokens and tiles that it stands for.

#include "gpu/linear/problem.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {

struct Work {
  int first_token = 0;
  int tokens = 0;  ///< 0 if there is no such item.
  int matrix = 0;
  int first_row = 0;
  /// Tokens that no expert has are not multiplied: they are filled with `fill`.
  bool multiplies = true;
  float fill = 0;
};

/// Of `total` things that are dealt as evenly as may be.
template <class Int>
NYBBLE_DEVICE Int start_of_part(Int total, int part, int parts) {
  return total / parts * part + lesser<Int>(part, total % parts);
}

/// The part of K that falls to one block of a split.
template <class Int>
struct TileRange {
  Int begin, end;

  static NYBBLE_DEVICE TileRange of(const Work& work, Int k_tiles, int part, int split) {
    if (!work.multiplies) return {0, 0};
    if (split == 1) return {0, k_tiles};
    return {start_of_part(k_tiles, part, split), start_of_part(k_tiles, part + 1, split)};
  }
};

/// Every lane of a wave calls each method together, with the same item, and items never go back.
///
/// Experts are taken a wave at a time: each lane holds one expert's tokens, and the count of token tiles up
/// to and including it. One more expert, past the last, owns the tokens that no expert has.
class WorkFinder {
 public:
  NYBBLE_DEVICE explicit WorkFinder(const Problem& problem) : p_(problem) {}

  /// Reads the offsets, so it comes after wait_for_predecessor().
  NYBBLE_DEVICE void start() {
    if (!p_.groups.exist()) return;
    bool bad = false;
    NYBBLE_NO_UNROLL
    for (int e = lane_index(); e < experts(); e += kWaveSize) {
      const int64_t end = p_.groups.end_of(e);
      bad |= end < (e == 0 ? 0 : p_.groups.end_of(e - 1)) || end > p_.tokens;
    }
    offsets_are_bad_ = count_lanes(bad) > 0;
    load_experts(0);
  }

  NYBBLE_DEVICE Work find(uint32_t item) {
    const Schedule& s = p_.schedule;
    if (item >= s.items()) return {};
    const uint32_t first_row_tile = item / (s.band * s.token_tiles) * s.band;
    const uint32_t width = lesser(s.band, s.row_tiles - first_row_tile);
    item -= first_row_tile * s.token_tiles;
    const uint32_t token_tile = item / width;
    Work work{.first_row = static_cast<int>(first_row_tile + item % width) * s.tile_rows};
    if (!p_.groups.exist()) return with_tokens(work, 0, static_cast<uint32_t>(p_.tokens), token_tile);

    int lane = 0;
    while ((lane = count_lanes(tiles_through_ <= token_tile)) == kWaveSize) {
      if (first_expert_ + kWaveSize > experts()) return {};
      first_expert_ += kWaveSize;
      load_experts(shuffle(tiles_through_, kWaveSize - 1));
    }
    const uint32_t count = shuffle(count_, lane);
    work.multiplies = first_expert_ + lane < experts();
    work.matrix = work.multiplies ? first_expert_ + lane : 0;
    work.fill = offsets_are_bad_ ? kNan : 0;
    return with_tokens(work, shuffle(begin_, lane), count,
                       token_tile + tiles_of(count) - shuffle(tiles_through_, lane));
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int experts() const { return static_cast<int>(p_.w.quantized.matrices); }

  [[nodiscard]] NYBBLE_DEVICE uint32_t tiles_of(uint32_t tokens) const {
    return ceil_div(tokens, static_cast<uint32_t>(p_.schedule.tile_tokens));
  }

  [[nodiscard]] NYBBLE_DEVICE Work with_tokens(Work work, uint32_t begin, uint32_t count,
                                               uint32_t tile) const {
    const auto each = static_cast<uint32_t>(p_.schedule.tile_tokens);
    work.first_token = static_cast<int>(begin + tile * each);
    work.tokens = static_cast<int>(lesser(each, count - tile * each));
    return work;
  }

  NYBBLE_DEVICE void load_experts(uint32_t tiles_before) {
    const auto end_of = [&](int e) {
      return static_cast<uint32_t>(e >= experts()              ? p_.tokens
                                   : e < 0 || offsets_are_bad_ ? 0
                                                               : p_.groups.end_of(e));
    };
    const int lane = lane_index();
    begin_ = end_of(first_expert_ + lane - 1);
    count_ = end_of(first_expert_ + lane) - begin_;
    tiles_through_ = tiles_before + wave_running_sum(tiles_of(count_));
  }

  const Problem& p_;
  bool offsets_are_bad_ = false;
  int first_expert_ = 0;
  uint32_t begin_ = 0;
  uint32_t count_ = 0;
  uint32_t tiles_through_ = 0;
};

struct OwnWork {
  Work work;
  int part;
};

/// For kernels that have a block for each part of each item. Only with experts does it wait for the previous
/// kernel.
NYBBLE_DEVICE OwnWork find_own_work(const Problem& p) {
  const uint32_t block = block_index();
  const Schedule& s = p.schedule;
  if (s.token_tiles == 1 && s.split == 1 && !p.groups.exist()) {
    return {{.tokens = static_cast<int>(p.tokens), .first_row = static_cast<int>(block) * s.tile_rows}, 0};
  }
  WorkFinder finder(p);
  if (p.groups.exist()) wait_for_predecessor();
  finder.start();
  return {finder.find(block / s.split), static_cast<int>(block % s.split)};
}

}  // namespace nybble::gpu
