#pragma once

// How the blocks of a cluster that splits K add up their sums.
//
// Each block *owns* a run of the warps that multiply. The same warp of every other block sends its sums
// there, and is done. The owner adds them to its own, in the order of their ranks, and ends as if it had all
// of K.

#include "gpu/hopper/async.hpp"
#include "gpu/linear/ending.hpp"
#include "gpu/linear/wgmma/shape.hpp"

namespace nybble::gpu {

/// Adds the units of eight tokens that another thread has left in memory, a wave's lanes apart.
template <int kUnits>
NYBBLE_DEVICE void add_units(float* sums, const FourSums* from, int tokens) {
  NYBBLE_UNROLL
  for (int unit = 0; unit < kUnits; ++unit) {
    const FourSums four = unit * 8 < tokens ? from[unit * kWaveSize] : FourSums{};
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) sums[unit * 4 + i] += four.sum[i];
    if (unit % 16 == 15) sync_wave();  // More loads in flight would not fit in registers.
  }
}

/// Returns whether this block owns the warp. Sums arrive in `memory`, which is in use until every warp of the
/// cluster is here. `arrived` is the warp's own.
template <int kUnits>
NYBBLE_DEVICE bool exchange_sums(const Schedule& s, uint8_t* memory, Barrier& arrived, int warp, int tokens,
                                 float* sums) {
  const int owner = warp * s.split / WgmmaShape::kWarps;
  const int owned_before = warp - s.divide_by_split(owner * WgmmaShape::kWarps + s.split - 1);
  const int senders = s.split - 1;
  const int units = ceil_div(tokens, 8);
  const bool owns = owner == cluster_rank();
  FourSums* place = &at<FourSums>(memory) + owned_before * senders * kUnits * kWaveSize + lane_index();
  if (owns && lane_index() == 0) arrived.arrive_expecting(senders * units * kWaveSize * sizeof(FourSums));
  sync_cluster();
  if (!owns) {
    place += (cluster_rank() - (cluster_rank() > owner ? 1 : 0)) * kUnits * kWaveSize;
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit < units) send(place, unit * kWaveSize * sizeof(FourSums), sums + unit * 4, arrived, owner);
    }
    return false;
  }
  arrived.wait(0);
  NYBBLE_NO_UNROLL
  for (int left = senders; left > 0; --left, place += kUnits * kWaveSize)
    add_units<kUnits>(sums, place, tokens);
  return true;
}

}  // namespace nybble::gpu
