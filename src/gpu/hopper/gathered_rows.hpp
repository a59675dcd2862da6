#pragma once

// What copy_box does for neighbouring rows, for rows that lie anywhere. The copy engine cannot gather, so the
// lanes of one warp copy chunks, and swizzle them as it would.

#include "gpu/hopper/async.hpp"
#include "gpu/hopper/fence.hpp"

namespace nybble::gpu {

/// Up to `kRows` rows of an aligned matrix of 16-bit numbers. Every lane of the warp calls each method.
template <int kRows>
class GatheredRows {
 public:
  NYBBLE_DEVICE GatheredRows(const Rows& matrix, const int32_t* indexes, int count) : count_(count) {
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i)
      chunks_[i] =
          &at<Chunk>(matrix.data, indexes[lesser(row_of(i), count - 1)] * matrix.stride * 2) + chunk();
  }

  /// Starts `boxes` boxes of 64 columns, from the `first`, as one group of copies. Places past the last row
  /// are left as they are.
  template <int kMostBoxes>
  NYBBLE_DEVICE void copy(uint8_t* to, int first, int boxes) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      Chunk* target = &at<Chunk>(to) + row_of(i) * kRowChunks + (chunk() ^ row_of(i) % 8);
      NYBBLE_UNROLL
      for (int box = 0; box < kMostBoxes; ++box) {
        if (row_of(i) < count_ && (box == 0 || box < boxes))
          copy_async(target + box * kRows * kRowChunks, chunks_[i] + (first + box) * kRowChunks);
      }
    }
    commit_copies();
  }

 private:
  static constexpr int kRowChunks = 8;
  static constexpr int kRowsAtOnce = kWaveSize / kRowChunks;
  static constexpr int kEach = kRows / kRowsAtOnce;

  /// A lane copies one chunk of each of its rows.
  static NYBBLE_DEVICE int chunk() { return lane_index() % kRowChunks; }
  static NYBBLE_DEVICE int row_of(int i) { return i * kRowsAtOnce + lane_index() / kRowChunks; }

  int count_;
  const Chunk* chunks_[kEach];
};

/// Arrives once all but the last `kPending` groups of this thread's copies can be read by wgmma.
template <int kPending>
NYBBLE_DEVICE void arrive_after_copies(Barrier& barrier) {
  wait_for_copies<kPending>();
  fence_before_async();
  barrier.arrive();
}

}  // namespace nybble::gpu
