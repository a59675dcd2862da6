#pragma once

// One operand's tile of `gemm` on tensor cores: from global to shared memory as it is, and from there to
// fragments.
//
// Layout   A tile is runs of adjacent elements, along K or across lines. Nothing is transposed or widened on
//          the way in. The chunks of a run are swizzled, so that no access below meets a bank conflict.
// Order    mma does not mind the order of K as long as both operands agree. Lane t of each four takes k = 2t
//          and the next of every 8 or, if K is "gathered", 8t to 8t + 7 of every 32: what one load of 8-bit
//          numbers gives it.

#include "gpu/primitives.hpp"

namespace nybble::gpu {

inline constexpr int kGemmThreads = 8 * kWaveSize;
/// Of K: two steps of mma.
inline constexpr int kSlab = 32;

struct StageLayout {
  int element_bytes;
  int lines;
  int depth;
  bool k_is_adjacent;
  bool gathered;
};

template <StageLayout kLayout>
class GemmStage {
 public:
  static constexpr int kBytes = kLayout.lines * kLayout.depth * kLayout.element_bytes;
  static constexpr bool kIsNarrow = kLayout.element_bytes == 1;
  static constexpr bool kRowsAreNeighbours = kIsNarrow && !kLayout.k_is_adjacent;

  NYBBLE_DEVICE GemmStage(const Operand& operand, int64_t first_line, int64_t first_k, int64_t end_k)
      : stride_(operand.stride * kLayout.element_bytes) {
    const int run = source_run(static_cast<int>(thread_index()) / kRunChunks);
    const int in_run = static_cast<int>(thread_index()) % kRunChunks * kChunkElements;
    const int64_t line = first_line + (kAlongK ? run : in_run);
    const int64_t k = first_k + (kAlongK ? in_run : run);
    from_ =
        static_cast<const uint8_t*>(operand.data) +
        (kAlongK ? line * stride_ + k * kLayout.element_bytes : k * stride_ + line * kLayout.element_bytes);
    lines_left_ = static_cast<int>(lesser<int64_t>(operand.lines - line, kLayout.lines));
    depth_left_ = lines_left_ > 0 ? static_cast<int>(end_k - k) : 0;
  }

  /// Starts to copy this thread's chunks of the next tile. What lies outside the operand becomes zero.
  NYBBLE_DEVICE void fetch(uint8_t* tile) {
    const int runs_left = kAlongK && depth_left_ > 0 ? lines_left_ : depth_left_;
    uint8_t* to = tile + place(thread_index() / kRunChunks, thread_index() % kRunChunks * sizeof(Chunk));
    const uint8_t* from = from_;
    NYBBLE_UNROLL
    for (int run = 0; run < kRuns; run += kRunsAtOnce) {
      if (kRuns >= kRunsAtOnce || thread_index() < kRuns * kRunChunks)
        copy_async_or_zero(to + run * kPitch, from, source_run(run) < runs_left);
      from += (source_run(run + kRunsAtOnce) - source_run(run)) * stride_;
    }
    from_ += kAlongK ? kRunBytes : kRuns * stride_;
    depth_left_ -= kLayout.depth;
  }

  /// 8 lines x a slab, as mma's right operand: two words for each step.
  static NYBBLE_DEVICE Chunk right(const uint8_t* tile, int line, int k) {
    const int lane = lane_index();
    if constexpr (!kAlongK) return load_transposed_matrices(tile + k * kPitch + place(lane, line * 2));
    tile += line * kPitch;
    if constexpr (kLayout.gathered) return at<Chunk>(tile, place(lane / 4, k * 2 + lane % 4 * 16));
    return load_matrices(tile + place(lane % 8, k * 2 + lane / 8 * 16));
  }

  /// 16 lines x 16 of K of 16-bit numbers, as mma's left operand.
  static NYBBLE_DEVICE Chunk left(const uint8_t* tile, int line, int k) {
    const int lane = lane_index();
    if constexpr (kAlongK)
      return load_matrices(tile + line * kPitch + place(lane % 16, k * 2 + lane / 16 * 16));
    return load_transposed_matrices(tile + k * kPitch +
                                    place(lane / 16 * 8 + lane % 8, line * 2 + lane / 8 % 2 * 16));
  }

  /// 16 lines x a slab of 8-bit numbers. Word 2 * step + half is all that a lane holds of its upper or lower
  /// row in that step.
  static NYBBLE_DEVICE Chunk left_bytes(const uint8_t* tile, int line, int k) {
    const int lane = lane_index();
    if constexpr (kAlongK && !kLayout.gathered) {
      Chunk bytes;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const uint8_t* row =
            tile + (line + i % 2 * 8) * kPitch + place(lane / 4, k + i / 2 * 16 + lane % 4 / 2 * 4);
        bytes.word[i] = permute_bytes(at<uint32_t>(row), at<uint32_t>(row, 8), 0x5410 + lane % 2 * 0x2222);
      }
      return bytes;
    } else if constexpr (kAlongK) {
      tile += line * kPitch + place(lane / 4, k + lane % 4 * 8);
      const uint64_t upper = at<uint64_t>(tile);
      const uint64_t lower = at<uint64_t>(tile, 8 * kPitch);
      return {{static_cast<uint32_t>(upper), static_cast<uint32_t>(lower), static_cast<uint32_t>(upper >> 32),
               static_cast<uint32_t>(lower >> 32)}};
    }
    // Transposing moves two lines as one number, so a lane gets even and odd lines in place of its rows.
    const Chunk two_lines = load_transposed_matrices(tile + k * kPitch + place(lane, line));
    const uint32_t* w = two_lines.word;
    return {{permute_bytes(w[0], w[1], 0x6420), permute_bytes(w[0], w[1], 0x7531),
             permute_bytes(w[2], w[3], 0x6420), permute_bytes(w[2], w[3], 0x7531)}};
  }

  /// Which of a left operand's 16 lines is this lane's upper or lower row.
  static NYBBLE_DEVICE int line_of_row(int half) {
    return kRowsAreNeighbours ? lane_index() / 4 * 2 + half : lane_index() / 4 + half * 8;
  }

 private:
  static constexpr bool kAlongK = kLayout.k_is_adjacent;
  static constexpr int kRuns = kAlongK ? kLayout.lines : kLayout.depth;
  static constexpr int kRunBytes = kBytes / kRuns;
  static constexpr int kPitch = lesser(kRunBytes, 128);
  static constexpr int kRunChunks = kRunBytes / sizeof(Chunk);
  static constexpr int kRunsAtOnce = kGemmThreads / kRunChunks;
  static constexpr int kChunkElements = sizeof(Chunk) / kLayout.element_bytes;
  static_assert(kRunChunks >= 2 && kRunsAtOnce >= 8, "a thread's chunks must share one swizzle");

  /// Runs longer than 128 bytes are cut into panels. The swizzle repeats every 8 runs, and is wgmma's. With K
  /// gathered it takes their bits in reverse, as one load then reads 32 or 64 bytes of neighbouring runs.
  static constexpr uint32_t place(uint32_t run, uint32_t byte) {
    constexpr uint32_t kChunks = kPitch / sizeof(Chunk);
    const uint32_t reversed = (run & 1) << 2 | (run & 2) | (run & 4) >> 2;
    const uint32_t key = kLayout.gathered ? reversed % kChunks : run % 8 * kChunks / 8;
    return (byte / kPitch * kRuns + run) * kPitch + (byte % kPitch ^ key * sizeof(Chunk));
  }

  /// Runs across lines are gathered as they are copied. This swaps bits, so it may be applied to each term of
  /// a sum that shares none.
  static constexpr int source_run(int run) {
    return kLayout.gathered && !kAlongK ? (run & ~0x1E) | (run & 0x06) << 2 | (run & 0x18) >> 2 : run;
  }

  const uint8_t* from_;
  int64_t stride_;
  int depth_left_;
  int lines_left_;
};

}  // namespace nybble::gpu
