#pragma once

// What every kernel's estimate of its time is made from.
//
// Estimates count the cycles of one multiprocessor. Their rates were fitted on an H100, and other GPUs are
// taken to be near enough in proportion. To fit one again, time the kernel with
// `bench/gpu.py --parts sweep --kernels NAME --splits 1 2 4`, and compare the times with the estimates at the
// GPU's clock.

#include <cmath>
#include <optional>

#include "gpu/generations.hpp"
#include "gpu/linear/fusion.hpp"

namespace nybble::gpu {

inline constexpr double kMemoryBytesPerCycle = 13;  ///< Each multiprocessor's share of the bandwidth.
inline constexpr double kLoadCycles = 1000;         ///< A load's latency while memory is busy.
inline constexpr double kLaunchCycles = 4000;       ///< Of a kernel that cannot overlap the one before.
inline constexpr double kBlockCycles = 2000;        ///< For a block to start and to end.
inline constexpr double kFindExpertCycles = 3800;   ///< For a block to read the offsets.
inline constexpr int kMaxMemorySplit = 32;

constexpr double real(int64_t n) { return static_cast<double>(n); }

/// The hardware's, for each resident block.
inline int reserved_shared_bytes(const Gpu& gpu) {
  return gpu.shared_per_multiprocessor - gpu.shared_per_block;
}

/// Two limits that overlap, though not perfectly.
inline double overlapped(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

/// One way to run a problem.
struct Plan {
  Schedule schedule;
  int64_t blocks = 0;
  int threads = 0;  ///< Of a block. 0: the kernel's kThreads.
  int stages = 0;   ///< Of a pipeline whose length is not fixed.
  int parts = 0;    ///< Of K, among the waves of a block.
  int shared_bytes = 0;
  double cycles = 0;
};

/// Keeps the first of the cheapest plans that can be launched.
inline void keep_cheaper(std::optional<Plan>& best, const Plan& plan) {
  if (plan.schedule.items() * plan.schedule.split > std::numeric_limits<int>::max()) return;
  if (!best || plan.cycles < best->cycles) best = plan;
}

/// A problem to be planned.
struct Request {
  const Problem& problem;
  const Gpu& gpu;
  const detail::Overrides& overrides;

  int64_t rows = problem.fusion != nullptr ? problem.fusion->joint.rows : problem.w.quantized.rows;
  int64_t k_tiles = ceil_div(problem.w.quantized.cols, kTileCols);
  int64_t experts = problem.groups.exist() ? problem.w.quantized.matrices : 0;
  /// Matrices that are likely to have tokens.
  int64_t busy_matrices = experts > 0 ? lesser(experts, problem.tokens) : 1;
  /// Tokens that a tile should hold. Experts get room for the spread of an even router.
  int64_t group_tokens = experts > 1
                             ? lesser(problem.tokens, with_spread(real(problem.tokens) / real(busy_matrices)))
                             : problem.tokens;

  /// A kernel that was named must not rule itself out for being slow. Others may, which keeps choosing cheap.
  [[nodiscard]] bool is_forced() const { return !overrides.kernel.empty(); }

  /// Whether the weight can be decoded, exactly, to the activations' 16-bit type, and the GPU has that.
  [[nodiscard]] bool suits_tensor_cores(bool may_halve_tiles = false) const {
    return problem.w.tiles != nullptr && problem.w.hints.fit(problem.narrow_type()) != Fit::kNone &&
           (may_halve_tiles || !problem.halves_tiles()) && tensor_cores_take(gpu.code, problem.narrow_type());
  }

  [[nodiscard]] Schedule schedule(int tile_rows, int tile_tokens, int split) const {
    // A band's weights are about as many bytes as the activations that the GPU works on at once.
    constexpr int kBandRows = 4096;
    const int64_t tokens = problem.tokens;
    // Each expert, and the tokens that none has, can add one tile that is not full.
    const int64_t token_tiles =
        experts > 0 ? lesser(tokens, tokens / tile_tokens + experts + 1) : ceil_div(tokens, tile_tokens);
    const int64_t row_tiles = ceil_div(rows, tile_rows);
    const int64_t band = experts > 0 ? row_tiles : lesser<int64_t>(row_tiles, kBandRows / tile_rows);
    return {tile_rows,
            tile_tokens,
            split,
            ceil_div(1 << 16, split),
            static_cast<uint32_t>(row_tiles),
            static_cast<uint32_t>(token_tiles),
            static_cast<uint32_t>(band)};
  }

  [[nodiscard]] int64_t likely_items(const Schedule& s) const {
    return s.row_tiles * busy_matrices * ceil_div(group_tokens, s.tile_tokens);
  }

  /// For a kernel with a block for each part of each item: how many the busiest multiprocessor gets.
  [[nodiscard]] int64_t blocks_each(const Schedule& s) const {
    return ceil_div(likely_items(s) * s.split, gpu.multiprocessors);
  }

  /// How many blocks a multiprocessor's shared memory has room for.
  [[nodiscard]] int blocks_that_fit(int shared_bytes) const {
    return gpu.shared_per_multiprocessor / (shared_bytes + reserved_shared_bytes(gpu));
  }

  /// Calls `body` with each split worth a look. Every part gets at least `least_tiles` of K.
  template <class Body>
  void for_each_split(int most, int least_tiles, Body&& body) const {
    if (overrides.split_k > 0)
      return body(
          static_cast<int>(greater<int64_t>(lesser<int64_t>(lesser(overrides.split_k, most), k_tiles), 1)));
    for (int split = 1; split == 1 || (split <= most && split * least_tiles <= k_tiles);
         split += ceil_div(split, 8))
      body(split);
  }

  /// To read the weights once.
  [[nodiscard]] double memory_cycles() const {
    const TileLayout& layout = problem.layout;
    const double row_tile_bytes =
        real(layout.code_tile_bytes + (layout.scale_tile_bytes() >> layout.scale_shift)) / kPanelRows;
    return real(busy_matrices * rows * k_tiles) * row_tile_bytes /
           (kMemoryBytesPerCycle * gpu.multiprocessors);
  }

  /// Of a split that goes through memory and a second kernel. Each part is written, then read.
  [[nodiscard]] double summing_cycles(int split) const { return split == 1 ? 0 : part_cycles(split); }

  [[nodiscard]] double part_cycles(int parts) const {
    return kLaunchCycles +
           real(problem.tokens * rows * parts) * 8 / (kMemoryBytesPerCycle * gpu.multiprocessors);
  }

  static int64_t with_spread(double mean) { return static_cast<int64_t>(mean + 1.5 * std::sqrt(mean - 1)); }
};

}  // namespace nybble::gpu
