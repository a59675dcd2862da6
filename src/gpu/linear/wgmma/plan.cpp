#include "gpu/linear/wgmma/plan.hpp"

#include <utility>

namespace nybble::gpu {
namespace {

/// Prices the ways to run a problem with one shape.
class WgmmaPlanner {
 public:
  WgmmaPlanner(const Request& request, WgmmaShape shape, int table_bytes)
      : request_(request), gpu_(request.gpu), shape_(shape), table_bytes_(table_bytes) {}

  std::optional<Plan> best() {
    const int64_t tokens = request_.group_tokens;
    const bool is_plausible = shape_.least_width() <= 2 * greater<int64_t>(tokens, 16) &&
                              shape_.tokens * 8 >= lesser<int64_t>(tokens, 1024);
    const bool is_possible =
        shape_.rounds() ? may_round(request_, shape_.rounding) : request_.suits_tensor_cores(true);
    if (!is_possible || (!is_plausible && !request_.is_forced())) return {};
    // Of the widths that need equally many tiles, the narrowest is the best.
    int64_t last_tiles = 0;
    for (int width = shape_.least_width(); width <= shape_.tokens; width += shape_.width_step()) {
      // A tile holds all terms of its runs of eight tokens.
      const int used = width - width % (8 * request_.problem.terms.count);
      const int64_t tiles = used == 0 ? 0 : ceil_div(tokens, used);
      if (std::exchange(last_tiles, tiles) != tiles) consider(used);
    }
    if (best_ && shape_.rounds()) best_->cycles += rounding_cycles(request_);
    return best_;
  }

 private:
  void consider(int width) {
    const int forced = request_.overrides.split_k;
    const bool may_spread = shape_.is_wide() && request_.experts == 0;
    if (forced >= 0 || !may_spread) {
      request_.for_each_split(kMaxClusterSize, 4, [&](int split) {
        for (int resident = 1; resident <= shape_.most_resident(); ++resident)
          price(in_rounds(schedule(width, split), resident));
      });
    }
    if (may_spread && forced <= 0) price(spread(schedule(width, 1)));
  }

  void price(const std::optional<Plan>& plan) {
    if (plan) keep_cheaper(best_, *plan);
  }

  [[nodiscard]] Schedule schedule(int width, int split) const {
    Schedule s = request_.schedule(WgmmaShape::kRows, width, split);
    if (shape_.is_wide() && split == 1 && s.row_tiles % 2 == 0 &&
        gpu_.clusters[2] * 2 == gpu_.multiprocessors)
      s.together = 2;
    return s;
  }

  /// To decode and multiply one tile of K, while `busy` multiprocessors work.
  [[nodiscard]] double tile_cycles(int width, int resident, double busy) const {
    constexpr double kPairedShare = 0.92;  // when a second block fills the gaps between the wgmmas
    // Wide kernels run more slowly the more of the GPU they use, so filling it gains less than it seems to.
    const double crowding = shape_.is_wide() ? 1 + 0.48 * busy / gpu_.multiprocessors : 1;
    const Problem& p = request_.problem;
    if (shape_.rounds()) {
      const bool has_nibbles = facts_of(p.w.quantized.format).code_bits == 4;
      const double each = shape_.rounding == Activations::kInt8 ? 2.15 : 1.85;  // Integer sums are converted.
      return greater(200 + 0.85 * width, has_nibbles ? 140 + each * width : 0) * crowding;
    }
    if (p.weight_terms() > 1) return (1010 + 3.3 * width) * crowding;
    const double usual = shape_.is_wide() ? (100 + 2.9 * width) * crowding
                                          : (225 + 3.65 * width) * (resident == 1 ? 1 : kPairedShare);
    const int scales = p.scales_in_tile();
    if (shape_.sums_apart(*decoding_of(p.w.quantized), greater(width, shape_.least_width()), scales))
      return usual + (shape_.is_wide() ? 140 : resident == 1 ? 60 : 10) * scales;
    if (table_bytes_ > 0) return overlapped(usual, shape_.is_wide() ? 720 : resident == 1 ? 520 : 390);
    // To change the scale of the sums: twice in a tile, or every few tiles.
    if (p.halves_tiles() || (p.keeps_weights && scales > 1)) return usual + (resident == 1 ? 650 : 440);
    return usual * (p.keeps_weights || shape_.has_x_blocks ? 1.15 : 1);
  }

  /// To end an item, once its sums are whole.
  static double store_cycles(int width) { return 500 + 11 * width; }

  /// Until a block's first stage has landed, and after its last store.
  [[nodiscard]] double edge_cycles() const {
    return kBlockCycles + (request_.experts > 0 ? kFindExpertCycles : 1.5 * kLoadCycles);
  }

  /// All but its blocks and its time.
  [[nodiscard]] std::optional<Plan> with_stages(const Schedule& s, int resident) const {
    const int fixed_bytes = shape_.header_bytes() + table_bytes_;
    const int stage_bytes = shape_.stage_bytes(request_.problem.layout);
    const int room = gpu_.shared_per_multiprocessor / resident - reserved_shared_bytes(gpu_) - fixed_bytes;
    const int stages = lesser(room / stage_bytes, kMaxWgmmaStages);
    const int sums_bytes = shape_.exchanged_bytes(s.split);
    if (stages < 3 || sums_bytes > room || gpu_.clusters.at(s.split) == 0) return {};
    return Plan{.schedule = s,
                .stages = stages,
                .shared_bytes = fixed_bytes + greater(stages * stage_bytes, sums_bytes)};
  }

  /// With `resident` blocks on each multiprocessor.
  [[nodiscard]] std::optional<Plan> in_rounds(const Schedule& s, int resident) const {
    constexpr double kClusterCycles = 300;  // to exchange the sums of a split...
    constexpr double kExchangeCycles = 3;   // ...and for each token of each warp that sends to a block
    constexpr double kHiddenEndings = 0.6;  // the share of later endings that a second block works through

    const int split = s.split;
    const int64_t items = request_.likely_items(s);
    // A lone block takes all of shared memory: given room, the GPU doubles blocks up and leaves others idle.
    if (resident > 1 && (items * split * 4 < gpu_.multiprocessors * 5 || (split > 1 && split % 2 == 1)))
      return {};
    std::optional<Plan> plan = with_stages(s, resident);
    if (!plan) return {};

    const int clusters = gpu_.clusters.at(split);
    const int64_t slots = int64_t{clusters} * resident;
    // Lone blocks get equally many items each. Blocks that share multiprocessors could not be spread evenly.
    plan->blocks = split > 1 ? s.items() * split
                   : request_.experts > 0 || resident > 1
                       ? lesser(s.items(), slots)
                       : round_up(ceil_div(items, ceil_div(items, slots)), s.together);

    const double rounds = real(ceil_div(items, clusters));
    const double multiplying = rounds * real(ceil_div(request_.k_tiles, split)) *
                               tile_cycles(s.tile_tokens, resident, real(items * split) / rounds);
    plan->cycles = overlapped(multiplying, request_.memory_cycles());
    if (split == 1) {
      const double exposed = resident > 1 ? kHiddenEndings + (1 - kHiddenEndings) * rounds : rounds;
      plan->cycles += edge_cycles() + exposed * store_cycles(s.tile_tokens);
    } else {
      const double exchange = kClusterCycles + kExchangeCycles * s.tile_tokens * WgmmaShape::senders(split);
      plan->cycles += real(ceil_div(items, slots)) * (edge_cycles() + exchange + store_cycles(s.tile_tokens));
    }
    return plan;
  }

  /// Spreads the last round and what is left after it, so that few items have more than two parts.
  [[nodiscard]] std::optional<Plan> spread(Schedule s) const {
    constexpr double kHandOverCycles = 700;        // to give sums or to collect them...
    constexpr double kHandOverTokenCycles = 13.5;  // ...and for each token

    const int64_t turns = s.items() / s.together;
    const int64_t grains = ceil_div(request_.k_tiles, shape_.box_tiles());
    const int64_t clusters = lesser<int64_t>(gpu_.multiprocessors / s.together, turns * grains);
    s.spread = static_cast<uint32_t>(lesser(turns, clusters + turns % clusters));
    std::optional<Plan> plan = with_stages(s, 1);
    if (!plan || s.spread * grains > std::numeric_limits<int>::max()) return {};
    plan->blocks = clusters * s.together;
    const double multiplying = real(ceil_div(turns * grains, clusters) * shape_.box_tiles()) *
                               tile_cycles(s.tile_tokens, 1, real(plan->blocks));
    plan->cycles =
        overlapped(multiplying, request_.memory_cycles()) +
        real(ceil_div(turns, clusters)) * store_cycles(s.tile_tokens) +
        real(1 + ceil_div(clusters, turns)) * (kHandOverCycles + kHandOverTokenCycles * s.tile_tokens) +
        edge_cycles();
    return plan;
  }

  const Request& request_;
  const Gpu& gpu_;
  WgmmaShape shape_;
  int table_bytes_;
  std::optional<Plan> best_;
};

}  // namespace

std::optional<Plan> plan_wgmma(const Request& request, WgmmaShape shape, int table_bytes) {
  return WgmmaPlanner(request, shape, table_bytes).best();
}

bool wgmma_fuses(const Problem& p, WgmmaShape shape) {
  const Joint& joint = p.fusion->joint;
  const bool takes_input = shape.rounds()
                               ? can_prepare_rounded(p)
                               : !p.fusion->norm.exists() && (p.sources == nullptr || shape.gathers());
  return takes_input && (!joint.is_gated() ||
                         (p.stores_pairs && p.residual.data == nullptr && joint.up_row % kPanelRows == 0));
}

}  // namespace nybble::gpu
