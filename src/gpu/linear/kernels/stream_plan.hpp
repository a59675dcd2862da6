#pragma once

// How the kernel in stream.cu deals its work and its shared memory, and what that costs.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/joint_ending.hpp"
#include "gpu/linear/planning.hpp"

namespace nybble::gpu {

/// Divides by multiplying, as long as the dividend times the divisor is under 2^31.
class SmallDivisor {
 public:
  explicit SmallDivisor(int divisor) : reciprocal_(ceil_div(1U << 31, static_cast<uint32_t>(divisor))) {}

  [[nodiscard]] constexpr int quotient(int n) const {
    return static_cast<int>(uint64_t{reciprocal_} * static_cast<uint32_t>(n * 2) >> 32);
  }

 private:
  uint32_t reciprocal_;
};

struct StreamLayout {
  static constexpr int kMaxWaves = 16;
  static constexpr int kLeastHelpers = 2;
  static constexpr int kMostHelpers = 4;
  static constexpr int kMaxWorkers = kMaxWaves - kLeastHelpers;
  static constexpr int kLeastStages = 2;
  static constexpr int kMostStages = 4;
  static constexpr int kStageCodeBytes = 2048;

  int strips;                   ///< Of a block.
  int parts;                    ///< Of K. Each is whole stages.
  int stages;                   ///< Of a ring.
  int k_stages;                 ///< In all of K.
  int visits;                   ///< That are added into each output.
  int y_rows;                   ///< Each has blocks of its own.
  int outputs;                  ///< Of a block.
  int x_chunks;                 ///< Of a row.
  int shares = parts * visits;  ///< The workers that add into one strip's sums.
  int workers = strips * shares;
  int helpers = lesser(kMaxWaves - workers, kMostHelpers);
  SmallDivisor by_y_rows{y_rows};
  SmallDivisor by_strips{strips};
  SmallDivisor by_parts{parts};
  int x_at = 0;
  int destinations_at = 0;
  int terms_at = 0;
  int sums_at = 0;
  int shared_bytes = 0;

  StreamLayout(const Problem& p, int table_bytes, int strips, int parts, int stages)
      : strips(strips),
        parts(parts),
        stages(stages),
        k_stages(ceil_div(p.layout.k_tiles, stage_tiles(p.layout))),
        visits(p.fusion->visits_per_output()),
        y_rows(static_cast<int>(p.fusion->routing.visits()) / visits),
        outputs(strips * kStripRows / (p.fusion->joint.is_gated() ? 2 : 1)),
        x_chunks(p.layout.k_tiles * kTileCols / 8) {
    x_at = table_bytes + workers * stages * (kStageCodeBytes + stage_scale_bytes(p.layout));
    destinations_at = x_at + visits * x_chunks * int{sizeof(Chunk)};
    terms_at = destinations_at + outputs * int{sizeof(Destination)};
    sums_at = terms_at + visits * strips * kStripRows * int{sizeof(RowTerms)};
    shared_bytes = sums_at + strips * kStripRows * sums_stride() * int{sizeof(float)};
  }

  static int stage_tiles(const TileLayout& layout) {
    return kStageCodeBytes * (kPanelRows / kStripRows) / layout.code_tile_bytes;
  }

  static int stage_scale_bytes(const TileLayout& layout) {
    return stage_tiles(layout) * layout.scale_strip_bytes;
  }

  /// Sums lie as [row][share], and this odd stride puts neighbouring rows in different banks.
  [[nodiscard]] constexpr int sums_stride() const { return shares | 1; }
};

inline bool suits_stream(const Request& request, int table_bytes) {
  constexpr int64_t kMostRows = 1 << 22;  // for SmallDivisor
  const Problem& p = request.problem;
  return request.suits_tensor_cores() && (table_bytes == 0 || p.layout.blocks_per_tile == 1) &&
         p.fusion->joint.up_row % kStripRows == 0 && request.rows <= kMostRows &&
         request.k_tiles * kTileCols * 2 <= request.gpu.shared_per_block &&
         StreamLayout::stage_scale_bytes(p.layout) <= kMinWaveSize * int{sizeof(Chunk)};
}

/// With blocks of up to `most_units` units of `unit` strips.
inline std::optional<Plan> plan_stream_as(const Request& request, int table_bytes, int parts, int unit,
                                          int most_units) {
  constexpr double kStageCycles = 88;   // of a multiprocessor, to decode and multiply a worker's stage...
  constexpr double kLoneCycles = 1000;  // ...and of a worker that has it to itself
  constexpr double kInputChunksPerCycle = 2.5;
  constexpr double kAloneCycles = 1500;  // that a block loses if it cannot start beside the one before
  constexpr int kSchedulers = 4;

  const Problem& p = request.problem;
  const Gpu& gpu = request.gpu;
  const int64_t all_visits = p.fusion->routing.visits();
  const int64_t y_rows = all_visits / p.fusion->visits_per_output();
  const int64_t units = ceil_div(request.rows, unit * kStripRows);
  // The smallest blocks that need no more rounds than the largest.
  const int64_t rounds = ceil_div(ceil_div(units, most_units) * y_rows, gpu.multiprocessors);
  const int strips = unit * static_cast<int>(ceil_div(units, rounds * gpu.multiprocessors / y_rows));
  StreamLayout layout(p, table_bytes, strips, parts, StreamLayout::kMostStages);
  while (layout.stages > StreamLayout::kLeastStages && request.blocks_that_fit(layout.shared_bytes) < 2)
    layout = StreamLayout(p, table_bytes, strips, parts, layout.stages - 1);
  if (layout.shared_bytes > gpu.shared_per_block) return {};

  const int64_t row_tiles = ceil_div(request.rows, strips * kStripRows);
  const double loop = real(ceil_div(layout.k_stages, parts)) *
                      greater(kLoneCycles, round_up(layout.workers, kSchedulers) * kStageCycles);
  const double edges = layout.visits * layout.x_chunks / kInputChunksPerCycle +
                       (request.blocks_that_fit(layout.shared_bytes) > 1 ? 0 : kAloneCycles);
  return Plan{
      .schedule = {.tile_rows = strips * kStripRows,
                   .tile_tokens = 1,
                   .row_tiles = static_cast<uint32_t>(row_tiles),
                   .token_tiles = static_cast<uint32_t>(y_rows)},
      .blocks = row_tiles * y_rows,
      .threads = (layout.workers + layout.helpers) * kMinWaveSize,
      .stages = layout.stages,
      .parts = parts,
      // With room for two, the GPU would double blocks up even when each could have a multiprocessor.
      .shared_bytes = greater(layout.shared_bytes, rounds > 1 ? 0 : gpu.shared_per_multiprocessor / 2),
      .cycles =
          overlapped(real(rounds) * loop, request.memory_cycles() * real(all_visits)) + real(rounds) * edges};
}

template <Decoding kDecoding>
std::optional<Plan> plan_stream(const Request& request) {
  const Problem& p = request.problem;
  const int unit = p.fusion->joint.pairing == Pairing::kHalves ? 2 : 1;  // A gate's strip and its up's meet.
  const int seats = StreamLayout::kMaxWorkers / (unit * p.fusion->visits_per_output());
  if (seats == 0 || !suits_stream(request, kTableBytes<kDecoding>)) return {};
  std::optional<Plan> best;
  request.for_each_split(seats, StreamLayout::stage_tiles(p.layout), [&](int parts) {
    std::optional<Plan> plan;
    for (int most_units = seats / parts; most_units > 0 && !plan; most_units /= 2)
      plan = plan_stream_as(request, kTableBytes<kDecoding>, parts, unit, most_units);
    if (plan) keep_cheaper(best, *plan);
  });
  return best;
}

}  // namespace nybble::gpu
