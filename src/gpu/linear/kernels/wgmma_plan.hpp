#pragma once

// The shapes of the kernel in wgmma.cu: what each can fuse, and what it costs.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/planning.hpp"

namespace nybble::gpu {

inline constexpr int kMaxWgmmaStages = 15;

struct WgmmaShape {
  int tokens;
  int groups;  ///< Warpgroups that multiply, a panel each.
  int stage_tiles;

  /// Narrow kernels are bound by weight traffic: their stages are long, and two blocks can share a
  /// multiprocessor. Wide ones are bound by the tensor cores.
  static constexpr WgmmaShape of(int tokens) { return {tokens, 2, tokens <= 16 ? 4 : tokens <= 128 ? 2 : 1}; }

  [[nodiscard]] constexpr int rows() const { return groups * kPanelRows; }
  /// One warp cannot gather rows as fast as wider kernels use them.
  [[nodiscard]] constexpr bool gathers() const { return tokens <= 32; }
  [[nodiscard]] constexpr int most_resident() const { return tokens <= 64 ? 2 : 1; }

  /// For barriers and plans. Like the next two, a multiple of the swizzle's period.
  [[nodiscard]] constexpr int header_bytes() const { return 1024 + groups * 1024; }

  [[nodiscard]] constexpr int panels_bytes(const TileLayout& layout) const {
    return round_up(stage_tiles * groups * (layout.code_tile_bytes + layout.scale_tile_bytes()), 1024);
  }

  [[nodiscard]] constexpr int stage_bytes(const TileLayout& layout) const {
    return panels_bytes(layout) + stage_tiles * tokens * kTileCols * 2;
  }
};

template <WgmmaShape kShape>
bool wgmma_fuses(const Problem& p) {
  const Joint& joint = p.fusion->joint;
  return !p.fusion->stages_input() && (p.sources == nullptr || kShape.gathers()) &&
         (!joint.is_gated() ||
          (p.stores_pairs && p.residual.data == nullptr && joint.up_row % kPanelRows == 0));
}

/// With `resident` blocks on each multiprocessor.
template <Decoding kDecoding, WgmmaShape kShape>
std::optional<Plan> plan_wgmma_as(const Request& request, int split, int resident) {
  constexpr double kTileCycles = 225 + 3.65 * kShape.tokens;  // to decode and multiply one tile of K
  constexpr double kPairedShare = 0.92;  // of that, when a second block fills the gaps between the wgmmas
  constexpr double kLookUpCycles = 500;  // for a code book's tile...
  constexpr double kPairedLookUpCycles = 380;                 // ...and beside a second block
  constexpr double kStoreCycles = 500 + 4.5 * kShape.tokens;  // to end an item without a split
  constexpr double kClusterCycles = 3500;                     // to end one with a split...
  constexpr double kExchangeCycles = 33.0 * kShape.tokens;    // ...and to send all of its sums
  constexpr double kHiddenEndings = 0.6;  // the share of later endings that a second block works through
  constexpr int kTables = kTableBytes<kDecoding>;

  const Gpu& gpu = request.gpu;
  const Schedule s = request.schedule(kShape.rows(), kShape.tokens, split);
  const int64_t items = request.likely_items(s);
  const int clusters = gpu.clusters.at(split);
  // A lone block takes all of shared memory: given room, the GPU doubles blocks up and leaves others idle.
  if (resident > 1 && (items * split * 4 < gpu.multiprocessors * 5 || (split > 1 && split % 2 == 1)))
    return {};
  const int fixed_bytes = kShape.header_bytes() + kTables;
  const int stage_bytes = kShape.stage_bytes(request.problem.layout);
  const int room = gpu.shared_per_multiprocessor / resident - kReservedSharedBytes - fixed_bytes;
  const int stages = lesser(room / stage_bytes, kMaxWgmmaStages);
  const int sums_bytes = split == 1 ? 0 : round_up(kShape.groups * kShape.tokens / 2, split) * 512;
  if (clusters == 0 || stages < 3) return {};

  const int64_t slots = int64_t{clusters} * resident;
  int64_t launched = s.items();
  if (split == 1)
    launched = request.experts > 0 ? lesser(launched, slots) : ceil_div(items, ceil_div(items, slots));

  const double look_up = kTables == 0 ? 0 : resident == 1 ? kLookUpCycles : kPairedLookUpCycles;
  const double tile = overlapped(kTileCycles * (resident == 1 ? 1 : kPairedShare), look_up);
  const double ending = split == 1 ? kStoreCycles : kClusterCycles + kExchangeCycles * (split - 1) / split;
  const double rounds = real(ceil_div(items, clusters));
  const double exposed_endings = resident > 1 ? kHiddenEndings + (1 - kHiddenEndings) * rounds
                                 : split > 1  ? 2 * rounds - 1
                                              : rounds;
  return Plan{
      .schedule = s,
      .blocks = launched * split,
      .stages = stages,
      .shared_bytes = fixed_bytes + greater(stages * stage_bytes, sums_bytes),
      .cycles = overlapped(rounds * real(ceil_div(request.k_tiles, split)) * tile, request.memory_cycles()) +
                exposed_endings * ending + kBlockCycles + (request.experts > 0 ? kFindExpertCycles : 0)};
}

template <Decoding kDecoding, WgmmaShape kShape>
std::optional<Plan> plan_wgmma(const Request& request) {
  const int64_t tokens = request.group_tokens;
  const bool is_plausible =
      kShape.tokens < 2 * greater<int64_t>(tokens, 16) && kShape.tokens * 8 >= lesser<int64_t>(tokens, 1024);
  if (!request.suits_tensor_cores() || (!is_plausible && !request.is_forced())) return {};
  std::optional<Plan> best;
  request.for_each_split(kMaxClusterSize, 4, [&](int split) {
    for (int resident = 1; resident <= kShape.most_resident(); ++resident) {
      if (const std::optional<Plan> plan = plan_wgmma_as<kDecoding, kShape>(request, split, resident))
        keep_cheaper(best, *plan);
    }
  });
  return best;
}

}  // namespace nybble::gpu
