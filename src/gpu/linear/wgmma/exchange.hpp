#pragma once

// How the blocks of a cluster that splits K add up their sums.
//
// A warp's sums for eight tokens are a unit, and units are dealt to the blocks in rounds. Each is sent to its
// owner, where the same warp adds them up in the order of their ranks.

#include "gpu/hopper/async.hpp"
#include "gpu/linear/ending.hpp"

namespace nybble::gpu {

template <int kUnits>
class Exchange {
 public:
  /// Sends a warp's sums, and waits for those that it is to finish. They arrive in `memory`, which is in use
  /// until every warp of the cluster is here.
  NYBBLE_DEVICE Exchange(const Schedule& schedule, uint8_t* memory, Barrier& arrived, int warp,
                         const float* sums)
      : split_(schedule.split), memory_(memory), warp_(warp) {
    const auto rounds_before = [&](int unit) {
      return schedule.divide_by_split(unit + split_ - 1 - cluster_rank());
    };
    first_ = rounds_before(warp * kUnits);
    end_ = rounds_before((warp + 1) * kUnits);
    if (lane_index() == 0) arrived.arrive_expecting((end_ - first_) * (split_ - 1) * kWaveSize * 16);
    sync_cluster();
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const int round = schedule.divide_by_split(warp * kUnits + unit);
      const int owner = warp * kUnits + unit - round * split_;
      FourSums& place = received(round, cluster_rank());
      if (owner == cluster_rank())
        place = FourSums::of(sums + unit * 4);
      else
        send(&place, sums + unit * 4, arrived, owner);
    }
    arrived.wait(0);
  }

  template <class Ending>
  NYBBLE_DEVICE SpoiledUnits finish(const Ending& ending) const {
    SpoiledUnits spoiled = 0;
    // A few rounds at once hide the latency of shared memory.
    constexpr int kAtOnce = lesser(kUnits / 2, 4);
    NYBBLE_NO_UNROLL
    for (int round = first_; round < end_; round += kAtOnce) {
      FourSums totals[kAtOnce] = {};
      NYBBLE_NO_UNROLL
      for (int sender = 0; sender < split_; ++sender) {
        NYBBLE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) totals[i] += received(lesser(round + i, end_ - 1), sender);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int unit = (round + i) * split_ + cluster_rank() - warp_ * kUnits;
        if (round + i < end_) spoiled |= ending.store(unit * 8 + lane_index() % 4 * 2, totals[i]);
      }
    }
    return spoiled;
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE FourSums& received(int round, int sender) const {
    return at<FourSums>(memory_, ((round * split_ + sender) * kWaveSize + lane_index()) * 16);
  }

  int split_;
  uint8_t* memory_;
  int warp_;
  int first_;  ///< The rounds in which this block owns one of the warp's units.
  int end_;
};

}  // namespace nybble::gpu
