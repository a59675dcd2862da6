#pragma once

// Which items a block multiplies, and which part of their K.
//
// Clusters take whole items in turn. Where the last round would leave many idle, the last items are *spread*:
// laid end to end along K, and cut evenly among the clusters.
//
//   items      |        a        |        b        |        c        |
//   clusters   |     0      |      1      |      2     |      3      |
//
// The cluster that has an item's end finishes it. Those before it *hand over* their sums through memory. Each
// works from its right to its left, so it hands over first and collects last, and hardly ever waits.

#include "gpu/hopper/async.hpp"
#include "gpu/linear/wgmma/exchange.hpp"

namespace nybble::gpu {

struct Share {
  static constexpr int kHandsOver = -1;

  Work work;
  TileRange<int> tiles;
  int helpers = 0;  ///< How many of the clusters before this one hand it their sums, or kHandsOver.
};

/// Every lane of a wave calls each method together. K is cut at multiples of `kGrain` tiles. Unless
/// `kMaySpread`, the schedule has neither pairs nor spread items.
template <int kGrain, bool kMaySpread>
class ShareFinder {
 public:
  NYBBLE_DEVICE explicit ShareFinder(const Problem& p) : p_(p), finder_(p) {
    if (kMaySpread && p.schedule.spread > 0) spread_end_ = spread_start(cluster_index() + 1);
    if (!p.groups.exist()) return;
    wait_for_predecessor();
    finder_.start();
  }

  /// The last has no tokens.
  NYBBLE_DEVICE Share next() {
    const Schedule& s = p_.schedule;
    if (kMaySpread && s.spread > 0 && turn_ >= whole_turns()) return next_spread();
    const Work work = find(turn_);
    turn_ += grid_clusters();
    return {work, in_tiles(TileRange<int>::of(work, grains(), cluster_rank(), s.split))};
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int grains() const { return ceil_div(p_.layout.k_tiles, kGrain); }
  [[nodiscard]] NYBBLE_DEVICE bool is_paired() const { return kMaySpread && p_.schedule.together == 2; }
  [[nodiscard]] NYBBLE_DEVICE uint32_t whole_turns() const {
    return (static_cast<uint32_t>(p_.schedule.items()) >> (is_paired() ? 1 : 0)) - p_.schedule.spread;
  }

  NYBBLE_DEVICE Work find(uint32_t turn) {
    return finder_.find(is_paired() ? turn * 2 + cluster_rank() : turn);
  }

  [[nodiscard]] NYBBLE_DEVICE TileRange<int> in_tiles(TileRange<int> range) const {
    return kGrain == 1 ? range
                       : TileRange<int>{range.begin * kGrain, lesser(range.end * kGrain, p_.layout.k_tiles)};
  }

  /// In grains, from the first spread item's start.
  [[nodiscard]] NYBBLE_DEVICE int spread_start(int cluster) const {
    return start_of_part(static_cast<int>(p_.schedule.spread) * grains(), cluster, grid_clusters());
  }

  NYBBLE_DEVICE Share next_spread() {
    const int own_start = spread_start(cluster_index());
    if (spread_end_ == own_start) return {};
    const int item = (spread_end_ - 1) / grains();
    const int item_start = item * grains();
    const int end = spread_end_;
    spread_end_ = greater(own_start, item_start);
    Share share{find(whole_turns() + item), in_tiles({spread_end_ - item_start, end - item_start})};
    if (end < item_start + grains()) share.helpers = Share::kHandsOver;
    while (share.helpers >= 0 && spread_start(cluster_index() - share.helpers) > item_start) ++share.helpers;
    return share;
  }

  const Problem& p_;
  WorkFinder finder_;
  uint32_t turn_ = cluster_index();
  int spread_end_ = 0;
};

/// Scratch in which each warp that multiplies has a place for its sums, and each block a flag. Flags take
/// microseconds to pass, so they are left to a warp that does not multiply.
///
/// Nothing clears the flags first, which would take a launch. A flag is raised to a number that is new with
/// each launch, and lowered again by its reader, for a graph repeats a launch with the same number.
struct HandOver {
  FourSums* sums = nullptr;
  uint64_t* flags = nullptr;
  uint64_t ticket = 0;

  /// `tokens` is the item's.
  template <int kUnits>
  NYBBLE_DEVICE void give(int warp, int tokens, const float* own) const {
    FourSums* to = place_of<kUnits>(0, warp);
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit * 8 < tokens) to[unit * kWaveSize] = FourSums::of(own + unit * 4);
    }
  }

  /// By one thread, once it has seen every warp give.
  NYBBLE_DEVICE void announce() const { raise_flag(flags + block_index(), ticket); }

  /// For the block that lies so far before this one. By one thread, before any warp collects.
  NYBBLE_DEVICE void await(int blocks_back) const {
    uint64_t* flag = flags + (block_index() - blocks_back);
    await_flag(flag, ticket);
    *flag = 0;
  }

  template <int kUnits>
  NYBBLE_DEVICE void collect(int blocks_back, int warp, int tokens, float* own) const {
    add_units<kUnits>(own, place_of<kUnits>(blocks_back, warp), tokens);
  }

 private:
  template <int kUnits>
  [[nodiscard]] NYBBLE_DEVICE FourSums* place_of(int blocks_back, int warp) const {
    const int block = static_cast<int>(block_index()) - blocks_back;
    return in_global(sums) + (block * WgmmaShape::kWarps + warp) * kUnits * kWaveSize + lane_index();
  }
};

}  // namespace nybble::gpu
