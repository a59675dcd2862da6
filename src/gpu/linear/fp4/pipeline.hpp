#pragma once

// What both FP4 x FP4 kernels do around their matrix instructions: bring tiles into a ring of stages, and
// store sums. All of it also runs on sm_90.

#include "gpu/hopper/async.hpp"
#include "gpu/hopper/ring.hpp"
#include "gpu/linear/ending.hpp"
#include "gpu/linear/fp4/operands.hpp"

namespace nybble::gpu::blackwell {

/// Calls `body` with each of this block's items. Every role of a kernel walks the same ones.
template <class Body>
NYBBLE_DEVICE void for_each_item(const Problem& p, Body&& body) {
  if (p.groups.exist()) __builtin_unreachable();  // which spares each role the code that finds experts
  NYBBLE_NO_UNROLL
  for (uint32_t item = block_index(); item < p.schedule.items(); item += grid_blocks())
    body(WorkFinder(p).find(item));
}

template <class F>
struct Stage {
  OperandTile<F> w;
  OperandTile<F> x;
  static_assert(sizeof(OperandTile<F>) % kSwizzleBytes == 0);
};

/// It must lie at the start of shared memory: the swizzle is a function of the address.
template <class F, int kStages>
struct Pipeline {
  Stage<F> stages[kStages];
  Barrier full[kStages];
  Barrier empty[kStages];

  /// By one thread. A stage is free again after `readers` arrivals on its `empty`.
  NYBBLE_DEVICE void init(int readers) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(1);
      empty[stage].init(readers);
    }
    Barrier::publish();
  }

  /// By one thread: fills a stage for each tile of K of each item.
  NYBBLE_DEVICE void produce(const Fp4Multiply& p) {
    using Tile = OperandTile<F>;
    const uint64_t policy = cache_policy(false);
    Ring ring;
    for_each_item(p, [&](const Work& work) {
      const Tile* w = static_cast<const Tile*>(p.w_tiles) + int64_t{work.first_row / kLines} * p.k_tiles;
      const Tile* x = static_cast<const Tile*>(p.x_tiles) + int64_t{work.first_token / kLines} * p.k_tiles;
      NYBBLE_NO_UNROLL
      for (int k_tile = 0; k_tile < p.k_tiles; ++k_tile, ring.advance(kStages)) {
        empty[ring.index].wait(ring.parity ^ 1);
        full[ring.index].arrive_expecting(sizeof(Stage<F>));
        bulk_copy(&stages[ring.index].w, w + k_tile, sizeof(Tile), full[ring.index], policy);
        bulk_copy(&stages[ring.index].x, x + k_tile, sizeof(Tile), full[ring.index], policy);
      }
    });
    // Tensor cores arrive in their own time, and the block must outlive that.
    NYBBLE_NO_UNROLL
    for (int i = 0; i < kStages; ++i, ring.advance(kStages)) empty[ring.index].wait(ring.parity ^ 1);
  }
};

/// A thread's part of the sums of 16 lines of weights, as mma_16x8x16 deals them.
class StripOutput {
 public:
  NYBBLE_DEVICE StripOutput(const Problem& p, const Work& work, int first_line)
      : p_(p),
        work_(work),
        row_(work.first_row + first_line + lane_index() / 4 * 2),
        first_(RowTerms::of(p, p, work, row_)),
        second_(RowTerms::of(p, p, work, row_ + 1)) {}

  /// Uses up four sums for each unit of eight tokens. `first_token` counts from the item's first.
  template <int kUnits>
  NYBBLE_DEVICE void store(int first_token, float* sums) const {
    const int token = first_token + lane_index() % 4 * 2;
    if (!p_.stores_pairs) {
      // Registers cannot be indexed, so the sums move past one copy of the general store.
      NYBBLE_NO_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) {
        as<BFloat16>().store_any(token + unit * 8, FourSums::of(sums));
        NYBBLE_UNROLL
        for (int i = 4; i < kUnits * 4; ++i) sums[i - 4] = sums[i];
      }
    } else if (p_.ending.y.dtype == DType::kBFloat16) {
      as<BFloat16>().store_pairs<kUnits>(token, sums);
    } else {
      as<Float16>().store_pairs<kUnits>(token, sums);
    }
  }

 private:
  template <class T>
  [[nodiscard]] NYBBLE_DEVICE PairEnding<T> as() const {
    return {p_, p_, work_, row_, first_, second_};
  }

  const Problem& p_;
  const Work& work_;
  int row_;
  RowTerms first_;
  RowTerms second_;
};

}  // namespace nybble::gpu::blackwell
