#pragma once

// y[M, N] = x[M, K] * w[N, K]^T on sm_90a: all but the main loop, which kernels/wgmma.cu and
// kernels/wgmma_rounded.cu supply. It is computed transposed: wgmma takes only its left operand from
// registers, and the weights are decoded there.
//
// Tile     128 weight rows x up to kShape.tokens tokens.
// Roles    One warp copies. One plans: it finds each item, loads its scales and biases, and passes flags to
//          other blocks, which keeps that latency and state out of the main loop. Two warpgroups each decode
//          and multiply a panel.
// Memory   Barriers and plans, the decoder's tables, then the stages. A stage holds each panel's codes, each
//          panel's scales, and from the next 1024-byte boundary its boxes of activations.
// Cluster  Either its blocks split one item's K, and each finishes some of its rows (exchange.hpp). Or
//          blocks loop over items (shares.hpp), alone or in pairs that take turns to fetch the activations.
// Joins    Each of a tile's two panels has its own weight. If one is a gate and the other its up, every warp
//          takes eight rows of both, so that their sums meet in neighbouring lanes.
// Keeps    A stage is released only after the last wgmma that reads it has finished. Sums are float32 and
//          added in a fixed order, so reruns match bit for bit. Only weights are read before the previous
//          kernel ends.
// Avoids   Anything that compiles to a call, such as exact or 64-bit division: it would serialize the wgmmas.

#include "gpu/hopper/gathered_rows.hpp"
#include "gpu/hopper/ring.hpp"
#include "gpu/hopper/wgmma.hpp"
#include "gpu/linear/decoders/interface.hpp"
#include "gpu/linear/joint_ending.hpp"
#include "gpu/linear/terms.hpp"
#include "gpu/linear/wgmma/exchange.hpp"
#include "gpu/linear/wgmma/shape.hpp"
#include "gpu/linear/wgmma/shares.hpp"

namespace nybble::gpu {

/// `Loop` has a `DecoderFor<T>`, `restore_of(rescaling)` for RowTerms, and `multiply<kWidth>(pipeline,
/// decoder, rows, tiles, warp, ring, sums)`, which releases every stage that it has waited for. `T` is the
/// type of the activations before any rounding.
template <class Loop, class T, WgmmaShape kShape>
struct WgmmaPipeline {
  static constexpr WgmmaShape kOwnShape = kShape;
  using Narrow = T;
  using Decode = typename Loop::template DecoderFor<T>;

  static constexpr int kGroups = WgmmaShape::kGroups;
  static constexpr int kWarps = WgmmaShape::kWarps;  // that multiply
  static constexpr int kCopyWarp = kWarps;
  static constexpr int kPlanWarp = kWarps + 1;
  // Registers move only between whole warpgroups, so a kernel that needs more pads the other warps to one.
  static constexpr bool kMovesRegisters = kShape.tokens > (kShape.has_tables ? 64 : 128);
  static constexpr int kManyRegisters = kShape.rounds() ? 232 : 224;
  static constexpr int kFewRegisters = 504 - 2 * kManyRegisters;
  static constexpr int kThreads = (kWarps + (kMovesRegisters ? 4 : 2)) * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = kShape.most_resident();

  static constexpr int kStageTiles = kShape.stage_tiles();
  static constexpr int kBoxBytes = kShape.tokens * kBoxRowBytes;
  static constexpr int kUnits = kShape.tokens / 8;
  static constexpr int kCodeTileBytes = Decode::kChunks * kChunkPlaneBytes;
  static constexpr int kPanelCodeBytes = kStageTiles * kCodeTileBytes;
  static constexpr int kScalesAt = kGroups * kPanelCodeBytes;
  static constexpr int kStagesAt = kShape.header_bytes() + Decode::kTableBytes;
  static constexpr bool kCopiesScales = !Decode::Tiled::facts().scales_sums;
  static constexpr int kPlans = 2;
  static constexpr int kRowsEach = WgmmaShape::kRows / kWaveSize;  // that a lane plans for, all in one panel
  static constexpr bool kFolds = kIsBf16<T> && !kShape.rounds() && !kShape.has_x_blocks;
  static_assert(!kShape.has_x_blocks || kStageTiles == 1);

  /// What the planning warp tells those that multiply. The terms and the tokens' scales come later than the
  /// rest: their loads wait for the previous kernel, and then queue behind the first copies.
  struct Brief {
    Share share;
    Work outputs;  ///< The share's work, once any terms are folded.
    Spot panels[kGroups];
    Rescaling rescalings[kGroups];
    RowTerms terms[WgmmaShape::kRows];
    alignas(8) float token_scales[kShape.rounds() ? kShape.tokens : 1];
  };

  struct Header {
    Barrier full[kMaxWgmmaStages];
    Barrier empty[kMaxWgmmaStages];
    Barrier planned[kPlans];
    Barrier may_end[kPlans];
    Barrier plan_read[kPlans];
    Barrier sums_arrived[kWarps];
    Barrier sums_given;
    Brief plans[kPlans];
  };
  static_assert(sizeof(Header) <= kShape.parked_at());

  CUtensorMap x_map;
  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);
  int stages;
  int stage_bytes;
  int x_at;        ///< Within a stage.
  int box_tokens;  ///< Of `x_map`.
  Joint joint = joint_of(p);
  HandOver hand_over;
  /// With a box for the tokens that are left for the last tile: the copy engine is slow to fill rows past the
  /// end.
  CUtensorMap last_x_map;

  static NYBBLE_DEVICE Header& header() { return at<Header>(shared_memory()); }

  /// In the tile: the first of the two rows that lanes 4 * `quad` and the next three of a warp multiply.
  [[nodiscard]] NYBBLE_DEVICE int row_of(int warp, int quad) const {
    return joint.pairing == Pairing::kHalves ? quad % 2 * kPanelRows + warp * 8 + quad / 2 * 2
                                             : warp * kStripRows + quad * 2;
  }

  /// Within a stage: the chunk that this lane names to StagedStrip::read_codes.
  [[nodiscard]] NYBBLE_DEVICE int named_chunk_of(int warp) const {
    const int row = row_of(warp, lane_index() % 8);
    return row / kPanelRows * kPanelCodeBytes + chunk_offset(row % kPanelRows, lane_index() / 8);
  }

  [[nodiscard]] NYBBLE_DEVICE Spot spot_of(const Work& work, int group) const {
    return joint.locate<kPanelRows>(work.first_row + group * kPanelRows);
  }

  [[nodiscard]] NYBBLE_DEVICE bool is_paired() const { return kShape.is_wide() && p.schedule.together == 2; }

  NYBBLE_DEVICE void operator()() const {
    const int warp = shuffle(static_cast<int>(thread_index()) / kWaveSize, 0);
    Decode decoder{p, constants, shared_memory() + kShape.header_bytes()};
    release_successor();
    if (warp < kWarps) {
      if (warp == 0) init_barriers();
      if constexpr (kMovesRegisters) grow_registers<kManyRegisters>();
      meet();
      decoder.prepare(joint.pieces.data(), joint.count, kWarps * kWaveSize);
      wait_for_predecessor();
      compute(decoder, warp);
      return;
    }
    if constexpr (kMovesRegisters) shrink_registers<kFewRegisters>();
    if (warp > kPlanWarp) return meet();
    if (warp == kPlanWarp) prefetch_line(p.rescaling);
    if (warp == kCopyWarp && elect_one()) prefetch_tensor_map(x_map);

    ShareFinder<kShape.box_tiles(), kShape.is_wide()> finder(p);
    Ring ring;
    bool has_given = false;
    for (bool is_first = true;; is_first = false) {
      const Share share = finder.next();
      if (is_first) meet();
      if (warp == kPlanWarp) {
        plan(share, ring, has_given);
        has_given = share.helpers == Share::kHandsOver;
      }
      if (share.work.tokens == 0) break;
      if (warp != kCopyWarp) continue;
      if constexpr (kShape.gathers()) {
        if (p.sources != nullptr) {
          copy_gathering(share, ring);
          continue;
        }
      }
      copy(share, ring, is_first);
    }
    // The other block releases this one's stages too, so they must outlast it.
    if (is_paired() && warp == kCopyWarp && elect_one()) {
      for (int left = stages; left > 0; --left, ring.advance(stages))
        header().empty[ring.index].wait(ring.parity ^ 1);
    }
  }

  /// Before any barrier is used. The first item is found while they are set up.
  NYBBLE_DEVICE void meet() const {
    sync_block();
    if (is_paired()) sync_cluster();
  }

  NYBBLE_DEVICE void init_barriers() const {
    const int lane = lane_index();
    if (lane < stages) {
      header().full[lane].init(p.sources != nullptr ? 1 + kWaveSize : 1);
      header().empty[lane].init(kWarps * kWaveSize + (is_paired() ? kWarps : 0));
    }
    if (lane < kPlans) {
      header().planned[lane].init(kWaveSize);
      header().may_end[lane].init(kWaveSize);
      header().plan_read[lane].init(kWarps * kWaveSize);
    }
    if (lane < kWarps) header().sums_arrived[lane].init(1);
    if (lane == 0) header().sums_given.init(kWarps * kWaveSize);
    Barrier::publish();
  }

  /// A group past the last panel multiplies that one again, and stores nothing.
  [[nodiscard]] NYBBLE_DEVICE std::array<TileAddress, kGroups> panels_of(const Work& work) const {
    const auto panel_of = [&](int group) {
      const Spot spot = spot_of(work, group);
      return joint.visit(p, spot.piece, [&](const Piece& piece) {
        return piece.strip_at(work.matrix, spot.row & -kPanelRows);
      });
    };
    return {panel_of(0), panel_of(1)};
  }

  /// Of the scale tiles that serve `count` code tiles from `k_tile` on.
  [[nodiscard]] NYBBLE_DEVICE int scale_bytes(int k_tile, int count) const {
    return (Decode::scale_tile(p, k_tile + count - 1) - Decode::scale_tile(p, k_tile) + 1) *
           Decode::scale_tile_bytes(p);
  }

  /// `has_given`: the share before this one is handed over.
  NYBBLE_DEVICE void plan(const Share& share, Ring& ring, bool has_given) const {
    const Work& work = share.work;
    const int row = lane_index() * kRowsEach;
    const Spot panel = spot_of(work, row / kPanelRows);
    const Rescaling rescaling =
        joint.visit(p, panel.piece, [](const Piece& piece) { return *piece.rescaling; });
    Brief& next = header().plans[ring.index];
    header().plan_read[ring.index].wait(ring.parity ^ 1);
    if (row == 0) {
      next.share = share;
      next.outputs = kFolds && p.terms.count > 1 ? folded_work(p.terms, work) : work;
    }
    if (row % kPanelRows == 0) {
      next.panels[row / kPanelRows] = panel;
      next.rescalings[row / kPanelRows] = rescaling;
    }
    header().planned[ring.index].arrive();
    if (work.tokens > 0) find_terms(work, panel, rescaling, next);
    if (kShape.is_wide() && lane_index() == 0) {
      if (has_given) {
        header().sums_given.wait(0);
        hand_over.announce();
      }
      NYBBLE_NO_UNROLL
      for (int back = 1; back <= share.helpers; ++back) hand_over.await(back * p.schedule.together);
    }
    header().may_end[ring.index].arrive();
    ring.advance(kPlans);
  }

  NYBBLE_DEVICE void find_terms(const Work& work, Spot panel, const Rescaling& rescaling, Brief& next) const {
    const int row = lane_index() * kRowsEach;
    wait_for_predecessor();
    float token_scales[ceil_div(kShape.tokens, kWaveSize)];
    if constexpr (kShape.rounds()) {
      NYBBLE_UNROLL
      for (int i = 0; i * kWaveSize < kShape.tokens; ++i) {
        const int token = i * kWaveSize + lane_index();
        token_scales[i] =
            token < work.tokens && work.multiplies ? p.rounded.scales[work.first_token + token] : 0;
      }
    }
    RowTerms terms[kRowsEach];
    joint.visit(p, panel.piece, [&](const Piece& piece) {
      NYBBLE_UNROLL
      for (int i = 0; i < kRowsEach; ++i)
        terms[i] =
            RowTerms::of(p, piece, work, panel.row + row % kPanelRows + i, Loop::restore_of(rescaling));
    });
    NYBBLE_UNROLL
    for (int i = 0; i < kRowsEach; ++i) next.terms[row + i] = terms[i];
    if constexpr (kShape.rounds()) {
      NYBBLE_UNROLL
      for (int i = 0; i * kWaveSize < kShape.tokens; ++i)
        next.token_scales[i * kWaveSize + lane_index()] = token_scales[i];
    }
  }

  /// By one lane, which also announces `x_bytes` of activations.
  NYBBLE_DEVICE void copy_weights(const std::array<TileAddress, kGroups>& panels, int k_tile, int count,
                                  int x_bytes, int stage) const {
    const uint64_t policy = cache_policy(p.weights_read_once);
    const int scale_run = scale_bytes(k_tile, count);
    Barrier& landed = header().full[stage];
    // If K ends in the middle of a span, its last tile comes twice. The second meets only zeros.
    const int times = kShape.rounds() && count == 1 ? 2 : 1;
    landed.arrive_expecting(x_bytes + times * kGroups * (count * kCodeTileBytes + scale_run));
    NYBBLE_NO_UNROLL
    for (int time = 0; time < times; ++time) {
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const TileAddress from = at_tile<Decode>(p, panels[group], k_tile);
        bulk_copy_weights(stage_at(stage) + group * kPanelCodeBytes + time * kCodeTileBytes, from.codes,
                          count * kCodeTileBytes, landed, policy);
        if (kCopiesScales)
          bulk_copy_weights(stage_at(stage) + scales_at(group) + time * scale_run, from.scales, scale_run,
                            landed, policy);
      }
    }
  }

  /// The narrowest blocks start well before the previous kernel has ended, so more of their weights can go to
  /// L2 meanwhile. For others, that would only hold up the copies.
  NYBBLE_DEVICE void prefetch(const std::array<TileAddress, kGroups>& panels, int tiles) const {
    constexpr int kEarlyBytes = 32 << 10;  // of each panel
    const int count = lesser(kEarlyBytes / kCodeTileBytes, tiles);
    NYBBLE_UNROLL
    for (const TileAddress& panel : panels) {
      wave_prefetch(panel.codes, count * kCodeTileBytes);
      if (kCopiesScales) wave_prefetch(panel.scales, scale_bytes(0, count));
    }
  }

  NYBBLE_DEVICE void copy(const Share& share, Ring& ring, bool is_first) const {
    // Their weights do not wait for the previous kernel. With more, the first activations would queue too
    // long.
    constexpr int kEarlyStages = 2;
    const TileRange<int> tiles = share.tiles;
    const auto panels = panels_of(share.work);
    if (kShape.tokens <= 16 && is_first && p.schedule.split == 1 && !p.groups.exist())
      prefetch(panels, tiles.end);
    if (!elect_one()) return;  // the same lane every time, and the only one whose ring is used
    const int tokens = p.groups.exist() ? box_tokens : share.work.tokens;
    const CUtensorMap& map = tokens == box_tokens ? x_map : last_x_map;
    const auto boxes_at = [&](int k_tile) {
      return ceil_div(lesser(kStageTiles, tiles.end - k_tile), kShape.box_tiles());
    };
    const auto factor_bytes = [&](int k_tile) {
      return kShape.has_x_blocks && (ends_x_block(k_tile) || k_tile + 1 == tiles.end)
                 ? round_up(tokens, InputBlocks::kRun) * 4
                 : 0;
    };
    const auto start = [&](int k_tile, int stage) {
      copy_weights(panels, k_tile, lesser(kStageTiles, tiles.end - k_tile),
                   boxes_at(k_tile) * tokens * kBoxRowBytes + factor_bytes(k_tile), stage);
    };
    int started = tiles.begin;
    NYBBLE_NO_UNROLL
    for (int stage = 0; is_first && stage < kEarlyStages && started < tiles.end;
         ++stage, started += kStageTiles)
      start(started, stage);
    wait_for_predecessor();
    NYBBLE_NO_UNROLL
    for (int k_tile = tiles.begin; k_tile < tiles.end; k_tile += kStageTiles) {
      if (k_tile >= started) {
        header().empty[ring.index].wait(ring.parity ^ 1);
        start(k_tile, ring.index);
      }
      NYBBLE_UNROLL
      for (int box = 0; box < kStageTiles / kShape.box_tiles(); ++box) {
        if (box > 0 && box >= boxes_at(k_tile)) break;
        uint8_t* to = stage_at(ring.index) + x_at + box * kBoxBytes;
        const int col = (k_tile + box) * kTileCols;
        if (!is_paired())
          copy_box(to, map, share.work.first_token, col, header().full[ring.index]);
        else if (ring.index % 2 == cluster_rank())
          copy_box_to_both(to, map, share.work.first_token, col, header().full[ring.index]);
      }
      if (factor_bytes(k_tile) > 0) {
        const float* factors = k_tile + 1 == tiles.end ? p.x_blocks.mantissas : p.x_blocks.ratios;
        bulk_copy(factors_at(ring.index),
                  factors + p.x_blocks.place_of(share.work.first_token, k_tile * kTileCols),
                  factor_bytes(k_tile), header().full[ring.index], cache_policy(false));
      }
      ring.advance(stages);
    }
  }

  /// `copy` for tokens that lie anywhere in `x`. Lanes copy those, and arrive for a stage once the next is
  /// under way.
  NYBBLE_DEVICE void copy_gathering(const Share& share, Ring& ring) const {
    const TileRange<int> tiles = share.tiles;
    if (tiles.begin == tiles.end) return;
    const auto panels = panels_of(share.work);
    const GatheredRows<kShape.tokens> rows(p.x.values, p.sources + share.work.first_token, share.work.tokens);
    int previous_stage = -1;
    NYBBLE_NO_UNROLL
    for (int k_tile = tiles.begin; k_tile < tiles.end; k_tile += kStageTiles) {
      const int count = lesser(kStageTiles, tiles.end - k_tile);
      header().empty[ring.index].wait(ring.parity ^ 1);
      if (elect_one()) copy_weights(panels, k_tile, count, 0, ring.index);
      rows.template copy<kStageTiles>(stage_at(ring.index) + x_at, k_tile, count);
      if (previous_stage >= 0) arrive_after_copies<1>(header().full[previous_stage]);
      previous_stage = ring.index;
      ring.advance(stages);
    }
    arrive_after_copies<0>(header().full[previous_stage]);
  }

  [[nodiscard]] NYBBLE_DEVICE uint8_t* stage_at(int index) const {
    return shared_memory() + kStagesAt + index * stage_bytes;
  }

  [[nodiscard]] NYBBLE_DEVICE uint8_t* factors_at(int stage) const {
    return stage_at(stage) + x_at + kBoxBytes;
  }

  [[nodiscard]] NYBBLE_DEVICE bool ends_x_block(int k_tile) const {
    return ((k_tile + 1) * kTileCols & ((1 << p.x_blocks.shift) - 1)) == 0;
  }

  [[nodiscard]] NYBBLE_DEVICE int scales_at(int group) const {
    return kScalesAt + group * kStageTiles * Decode::scale_tile_bytes(p);
  }

  NYBBLE_DEVICE void await(const Ring& ring) const { header().full[ring.index].wait(ring.parity); }

  /// Each thread arrives for its own reads, which costs no more than one lane doing so. -1 is no stage.
  NYBBLE_DEVICE void release(int stage) const {
    if (stage < 0) return;
    header().empty[stage].arrive();
    if constexpr (kShape.is_wide())
      header().empty[stage].arrive_in(cluster_rank() ^ (p.schedule.together - 1), is_paired());
  }

  NYBBLE_DEVICE void compute(Decode& decoder, int warp) const {
    const int row = row_of(warp, lane_index() / 4);
    Ring ring;
    for (Ring plans;; plans.advance(kPlans)) {
      const Brief& current = header().plans[plans.index];
      header().planned[plans.index].wait(plans.parity);
      const Work& work = current.share.work;
      const int tokens = shuffle(work.tokens, 0);  // shuffled values are known to be uniform
      if (tokens == 0) return;
      const TileRange<int> tiles{shuffle(current.share.tiles.begin, 0), shuffle(current.share.tiles.end, 0)};
      const Spot panel = current.panels[row / kPanelRows];
      decoder.rescaling = current.rescalings[row / kPanelRows];
      const auto rows =
          decoder.rows(joint.pieces[panel.piece], work, panel.row + row % kPanelRows, tiles.begin);
      float sums[kUnits * 4] = {};
      if (tiles.begin < tiles.end) {
        with_width(tokens, [&]<int kWidth>() {
          Loop::template multiply<kWidth>(*this, decoder, rows, tiles, warp, ring, sums);
        });
      }
      header().may_end[plans.index].wait(plans.parity);
      if (gather_sums(current.share, warp, sums)) finish(current, row, sums);
      if (p.schedule.split > 1) return;
      header().plan_read[plans.index].arrive();
    }
  }

  template <int kWidth = kShape.least_width(), class Body>
  static NYBBLE_DEVICE void with_width(int tokens, Body&& body) {
    if constexpr (kWidth < kShape.tokens) {
      if (tokens > kWidth) return with_width<kWidth + kShape.width_step()>(tokens, body);
    }
    body.template operator()<kWidth>();
  }

  /// From the other blocks that have a part of the item. Returns whether this one is to finish the warp's
  /// rows.
  NYBBLE_DEVICE bool gather_sums(const Share& share, int warp, float* sums) const {
    if (p.schedule.split > 1) {
      return exchange_sums<kUnits>(p.schedule, stage_at(0), header().sums_arrived[warp], warp,
                                   share.work.tokens, sums);
    }
    if constexpr (kShape.is_wide()) {
      const int helpers = shuffle(share.helpers, 0);
      if (helpers == Share::kHandsOver) {
        hand_over.give<kUnits>(warp, share.work.tokens, sums);
        header().sums_given.arrive();
        return false;
      }
      NYBBLE_NO_UNROLL
      for (int back = 1; back <= helpers; ++back)
        hand_over.collect<kUnits>(back * p.schedule.together, warp, share.work.tokens, sums);
    }
    return true;
  }

  NYBBLE_DEVICE void finish(const Brief& brief, int row, float* sums) const {
    const Work& work = brief.outputs;
    const Spot panel = brief.panels[row / kPanelRows];
    const int token = lane_index() % 4 * 2;
    if constexpr (kShape.rounds()) {
      NYBBLE_UNROLL
      for (int i = 0; i < kUnits * 4; ++i) sums[i] *= brief.token_scales[i / 4 * 8 + token + i % 2];
    }
    if (kFolds && p.terms.count > 1) [[unlikely]]
      p.terms.count == 2 ? fold_sums<2, kUnits>(sums) : fold_sums<3, kUnits>(sums);
    // Among the tile's outputs: the first of this thread's two.
    const int index = !joint.is_gated()                   ? row
                      : joint.pairing == Pairing::kHalves ? row % kPanelRows
                                                          : row / 4 * 2;
    const RowTerms* terms = brief.terms + row;
    SpoiledUnits spoiled = 0;
    if (joint.is_gated()) [[unlikely]] {
      spoiled = GateEnding<T>(joint, work, work.first_row / 2 + index, terms[0], terms[1])
                    .template store_pairs<kUnits>(token, sums);
    } else {
      spoiled =
          PairEnding<T>(p, joint.pieces[panel.piece], work, panel.row + row % kPanelRows, terms[0], terms[1])
              .template store_units<kUnits>(token, sums);
    }
    if (spoiled == 0) [[likely]]
      return;
    for_each_spoiled(spoiled, work, [&](int its_token, int side) {
      const JointOutput<kPanelRows> output(p, joint, work.first_row, index + side);
      if (output.exists() && (!joint.is_gated() || its_token % 2 == GateEnding<T>::own_token()))
        output.template mend<typename Decode::Tiled, kShape.rounding, kShape.has_x_blocks>(work, its_token);
    });
  }
};

}  // namespace nybble::gpu
