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
#include "gpu/linear/ending.hpp"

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

/// Scratch in which each warp that multiplies has a place for its sums, and a flag.
///
/// Nothing clears the flags first, which would take a launch. A flag is raised to a number that is new with
/// each launch, and lowered again by its reader, for a graph repeats a launch with the same number.
struct HandOver {
  FourSums* sums = nullptr;
  uint64_t* flags = nullptr;
  uint64_t ticket = 0;

  /// `place` counts the grid's warps, and `tokens` is the item's.
  template <int kUnits>
  NYBBLE_DEVICE void give(int place, int tokens, const float* own) const {
    FourSums* to = sums + place * kUnits * kWaveSize + lane_index();
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit * 8 < tokens) to[unit * kWaveSize] = FourSums::of(own + unit * 4);
    }
    sync_wave();
    if (lane_index() == 0) raise_flag(flags + place, ticket);
  }

  template <int kUnits>
  NYBBLE_DEVICE void collect(int place, int tokens, float* own) const {
    const FourSums* from = sums + place * kUnits * kWaveSize + lane_index();
    await_flag(flags + place, ticket);
    sync_wave();
    if (lane_index() == 0) flags[place] = 0;
    add_units<kUnits>(own, from, tokens);
  }
};

}  // namespace nybble::gpu
