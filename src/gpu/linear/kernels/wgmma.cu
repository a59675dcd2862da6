// y[M, N] = x[M, K] * w[N, K]^T on sm_90a. It is computed transposed: wgmma takes only its left operand from
// registers, and the weights are decoded there.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens.
// Roles    One warp copies. One plans: it finds each item and loads its scales and biases, which keeps that
//          latency and state out of the main loop. kShape.groups warpgroups each decode and multiply a panel.
// Memory   Barriers and plans, the decoder's tables, then the stages. A stage holds each panel's codes, each
//          panel's scales, and from the next 1024-byte boundary each tile's activations.
// Cluster  Its blocks split K, and each finishes a share of the sums. Without a split, blocks loop over
//          items.
// Joins    Each of a tile's two panels has its own weight. If one is a gate and the other its up, every warp
//          takes eight rows of both, so that their sums meet in neighbouring lanes.
// Keeps    A stage is released only after the last wgmma that reads it has finished. Sums are float32 and
//          added in rank order, so reruns match bit for bit. Only weights are read before the previous kernel
//          ends.
// Avoids   Anything that compiles to a call, such as exact or 64-bit division: it would serialize the wgmmas.

#include "gpu/hopper/async.hpp"
#include "gpu/hopper/gathered_rows.hpp"
#include "gpu/hopper/ring.hpp"
#include "gpu/hopper/wgmma.hpp"
#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/decoders/staged_strip.hpp"
#include "gpu/linear/joint_ending.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/linear/kernels/wgmma_plan.hpp"

namespace nybble::gpu {
namespace {

template <Decoding kDecoding, class T, WgmmaShape kShape>
struct WgmmaLinear {
  using Decode = Decoder<kDecoding, T>;
  static_assert(WeightDecoder<Decode>);

  static constexpr int kWarps = kShape.groups * 4;  // that multiply
  static constexpr int kCopyWarp = kWarps;
  static constexpr int kPlanWarp = kWarps + 1;
  // Registers move only between whole warpgroups, so a kernel that needs more pads the other warps to one.
  static constexpr bool kIsWide = kShape.tokens > 160;
  static constexpr int kThreads = (kWarps + (kIsWide ? 4 : 2)) * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = kShape.most_resident();

  static constexpr int kTokenBytes = kTileCols * 2;
  static constexpr int kXTileBytes = kShape.tokens * kTokenBytes;
  static constexpr int kUnits = kShape.tokens / 8;
  static constexpr int kCodeTileBytes = Decode::kChunks * kChunkPlaneBytes;
  static constexpr int kPanelCodeBytes = kShape.stage_tiles * kCodeTileBytes;
  static constexpr int kScalesAt = kShape.groups * kPanelCodeBytes;
  static constexpr int kStagesAt = kShape.header_bytes() + Decode::kTableBytes;
  static constexpr int kPlans = 2;

  /// This block's share of an item.
  struct Share {
    Work work;
    TileRange<int> tiles;
  };

  /// What the planning warp tells those that multiply.
  struct Brief {
    Share share;
    Spot panels[kShape.groups];
    Rescaling rescalings[kShape.groups];
    RowTerms terms[kShape.rows()];
  };

  struct Header {
    Barrier full[kMaxWgmmaStages];
    Barrier empty[kMaxWgmmaStages];
    Barrier planned[kPlans];
    Barrier plan_read[kPlans];
    Barrier sums_arrived;
    Brief plans[kPlans];
  };
  static_assert(sizeof(Header) <= kShape.header_bytes());

  CUtensorMap x_map;
  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);
  int stages;
  int stage_bytes;
  int x_at;        ///< Within a stage.
  int box_tokens;  ///< Fewer than the tile's if the problem has fewer.
  Joint joint = joint_of(p);

  static NYBBLE_DEVICE Header& header() { return at<Header>(shared_memory()); }

  /// In the tile: the first of the two rows that lanes 4 * `quad` and the next three of a warp multiply.
  [[nodiscard]] NYBBLE_DEVICE int row_of(int warp, int quad) const {
    return joint.pairing == Pairing::kHalves ? quad % 2 * kPanelRows + warp * 8 + quad / 2 * 2
                                             : warp * kStripRows + quad * 2;
  }

  [[nodiscard]] NYBBLE_DEVICE Spot spot_of(const Work& work, int group) const {
    return joint.locate<kPanelRows>(work.first_row + group * kPanelRows);
  }

  [[nodiscard]] NYBBLE_DEVICE Share share_of(WorkFinder& finder, uint32_t item) const {
    Work work = finder.find(item);
    if (!p.groups.exist() && work.tokens > 0) {
      // The copy engine is slow to fill rows past the end, so the last tile steps back to end on the last
      // token. What it then shares with the tile before, both write, with the same bits.
      work.first_token += work.tokens - box_tokens;
      work.tokens = box_tokens;
    }
    return {work, TileRange<int>::of(work, p.layout.k_tiles, cluster_rank(), p.schedule.split)};
  }

  NYBBLE_DEVICE void operator()() const {
    const int warp = shuffle(static_cast<int>(thread_index()) / kWaveSize, 0);
    Decode decoder{{p, constants, shared_memory() + kShape.header_bytes()}};
    release_successor();
    if (warp == 0) init_barriers();
    if (warp == kPlanWarp) prefetch_line(p.rescaling);
    if (warp == kCopyWarp && elect_one()) prefetch_tensor_map(x_map);
    sync_block();

    if (warp < kWarps) {
      if constexpr (kIsWide) grow_registers<224>();
      decoder.prepare(joint.pieces.data(), joint.count, kWarps * kWaveSize);
      wait_for_predecessor();
      compute(decoder, warp);
      return;
    }
    if constexpr (kIsWide) shrink_registers<56>();
    if (warp > kPlanWarp) return;

    WorkFinder finder(p);
    if (p.groups.exist()) {
      wait_for_predecessor();
      finder.start();
    }
    Ring ring;
    for (uint32_t item = cluster_index();; item += grid_clusters()) {
      const Share share = share_of(finder, item);
      if (warp == kPlanWarp) plan(share, ring);
      if (share.work.tokens == 0) return;
      if (warp != kCopyWarp) continue;
      if constexpr (kShape.gathers()) {
        if (p.sources != nullptr) {
          copy_gathering(share, ring);
          continue;
        }
      }
      if (kShape.tokens <= 16 && item == cluster_index() && p.schedule.split == 1 && !p.groups.exist())
        prefetch(share);
      copy(share, ring);
    }
  }

  NYBBLE_DEVICE void init_barriers() const {
    const int lane = lane_index();
    if (lane < stages) {
      header().full[lane].init(p.sources != nullptr ? 1 + kWaveSize : 1);
      header().empty[lane].init(kWarps * kWaveSize);
    }
    if (lane < kPlans) {
      header().planned[lane].init(kWaveSize);
      header().plan_read[lane].init(kWarps * kWaveSize);
    }
    if (lane == 0) header().sums_arrived.init(kWarps);
    Barrier::publish();
  }

  /// A group past the last panel multiplies that one again, and stores nothing.
  [[nodiscard]] NYBBLE_DEVICE std::array<TileAddress, kShape.groups> panels_of(const Work& work) const {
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

  NYBBLE_DEVICE void plan(const Share& share, Ring& ring) const {
    constexpr int kEach = kShape.rows() / kWaveSize;
    const Work& work = share.work;
    // A lane's rows all lie in one panel.
    const int row = lane_index() * kEach;
    const Spot panel = spot_of(work, row / kPanelRows);
    RowTerms terms[kEach] = {};
    wait_for_predecessor();
    const Rescaling rescaling = joint.visit(p, panel.piece, [&](const Piece& piece) {
      const Rescaling own = *piece.rescaling;
      NYBBLE_UNROLL
      for (int i = 0; i < kEach; ++i) {
        if (work.tokens > 0)
          terms[i] = RowTerms::of(p, piece, work, panel.row + row % kPanelRows + i, own.restore);
      }
      return own;
    });
    Brief& next = header().plans[ring.index];
    header().plan_read[ring.index].wait(ring.parity ^ 1);
    if (row == 0) next.share = share;
    if (row % kPanelRows == 0) {
      next.panels[row / kPanelRows] = panel;
      next.rescalings[row / kPanelRows] = rescaling;
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i) next.terms[row + i] = terms[i];
    header().planned[ring.index].arrive();
    ring.advance(kPlans);
  }

  /// By one lane, which also announces `x_bytes` for each tile.
  NYBBLE_DEVICE void copy_weights(const std::array<TileAddress, kShape.groups>& panels, int k_tile, int count,
                                  int x_bytes, int stage) const {
    const uint64_t policy = cache_policy(p.weights_read_once);
    const int scale_run = scale_bytes(k_tile, count);
    Barrier& landed = header().full[stage];
    landed.arrive_expecting(count * (x_bytes + kShape.groups * kCodeTileBytes) + kShape.groups * scale_run);
    NYBBLE_UNROLL
    for (int group = 0; group < kShape.groups; ++group) {
      const TileAddress from = at_tile<Decode>(p, panels[group], k_tile);
      bulk_copy(stage_at(stage) + group * kPanelCodeBytes, from.codes, count * kCodeTileBytes, landed,
                policy);
      if (!Decode::kScalesSums)
        bulk_copy(stage_at(stage) + scales_at(group), from.scales, scale_run, landed, policy);
    }
  }

  /// The narrowest blocks start well before the previous kernel has ended, so their first weights can go to
  /// L2 meanwhile. For others, that would only hold up the copies.
  NYBBLE_DEVICE void prefetch(const Share& share) const {
    constexpr int kEarlyBytes = 32 << 10;  // of each panel
    const int count = lesser(kEarlyBytes / kCodeTileBytes, share.tiles.end);
    NYBBLE_UNROLL
    for (const TileAddress& panel : panels_of(share.work)) {
      wave_prefetch(panel.codes, count * kCodeTileBytes);
      if (!Decode::kScalesSums) wave_prefetch(panel.scales, scale_bytes(0, count));
    }
  }

  NYBBLE_DEVICE void copy(const Share& share, Ring& ring) const {
    if (!elect_one()) return;  // the same lane every time, and the only one whose ring is used
    const auto panels = panels_of(share.work);
    wait_for_predecessor();
    NYBBLE_NO_UNROLL
    for (int k_tile = share.tiles.begin; k_tile < share.tiles.end; k_tile += kShape.stage_tiles) {
      const int count = lesser(kShape.stage_tiles, share.tiles.end - k_tile);
      header().empty[ring.index].wait(ring.parity ^ 1);
      copy_weights(panels, k_tile, count, box_tokens * kTokenBytes, ring.index);
      NYBBLE_UNROLL
      for (int tile = 0; tile < kShape.stage_tiles; ++tile) {
        if (tile > 0 && tile >= count) break;
        copy_box(stage_at(ring.index) + x_at + tile * kXTileBytes, x_map, share.work.first_token,
                 (k_tile + tile) * kTileCols, header().full[ring.index]);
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
    for (int k_tile = tiles.begin; k_tile < tiles.end; k_tile += kShape.stage_tiles) {
      const int count = lesser(kShape.stage_tiles, tiles.end - k_tile);
      header().empty[ring.index].wait(ring.parity ^ 1);
      if (elect_one()) copy_weights(panels, k_tile, count, 0, ring.index);
      rows.template copy<kShape.stage_tiles>(stage_at(ring.index) + x_at, k_tile, count);
      if (previous_stage >= 0) arrive_after_copies<1>(header().full[previous_stage]);
      previous_stage = ring.index;
      ring.advance(stages);
    }
    arrive_after_copies<0>(header().full[previous_stage]);
  }

  [[nodiscard]] NYBBLE_DEVICE uint8_t* stage_at(int index) const {
    return shared_memory() + kStagesAt + index * stage_bytes;
  }

  [[nodiscard]] NYBBLE_DEVICE int scales_at(int group) const {
    return kScalesAt + group * kShape.stage_tiles * Decode::scale_tile_bytes(p);
  }

  NYBBLE_DEVICE void compute(Decode& decoder, int warp) const {
    const int row = row_of(warp, lane_index() / 4);
    Ring ring;
    for (Ring plans;; plans.advance(kPlans)) {
      const Brief& current = header().plans[plans.index];
      header().planned[plans.index].wait(plans.parity);
      const Work& work = current.share.work;
      if (shuffle(work.tokens, 0) == 0) return;  // shuffled values are known to be uniform
      const TileRange<int> tiles{shuffle(current.share.tiles.begin, 0), shuffle(current.share.tiles.end, 0)};
      const Spot panel = current.panels[row / kPanelRows];
      decoder.rescaling = current.rescalings[row / kPanelRows];
      float sums[kUnits * 4] = {};
      multiply(decoder,
               decoder.rows(joint.pieces[panel.piece], work, panel.row + row % kPanelRows, tiles.begin),
               tiles, warp, ring, sums);
      finish(current, warp, row, sums);
      if (p.schedule.split > 1) return;
      header().plan_read[plans.index].arrive();
    }
  }

  NYBBLE_DEVICE void finish(const Brief& brief, int warp, int row, const float* sums) const {
    const Work& work = brief.share.work;
    const Spot panel = brief.panels[row / kPanelRows];
    const int token = lane_index() % 4 * 2;
    // Among the tile's outputs: the first of this thread's two.
    const int index = !joint.is_gated()                   ? row
                      : joint.pairing == Pairing::kHalves ? row % kPanelRows
                                                          : row / 4 * 2;
    const GateEnding<T> gated(joint, work, work.first_row / 2 + index, brief.terms[row],
                              brief.terms[row + 1]);
    const PairEnding<T> plain(p, joint.pieces[panel.piece], work, panel.row + row % kPanelRows,
                              brief.terms[row], brief.terms[row + 1]);
    SpoiledUnits spoiled = 0;
    if (p.schedule.split > 1) {
      const Rounds rounds = exchange(warp, sums);
      if (joint.is_gated()) [[unlikely]]
        spoiled = finish_rounds(gated, rounds, warp);
      else
        spoiled = finish_rounds(plain, rounds, warp);
    } else if (joint.is_gated()) [[unlikely]] {
      spoiled = gated.template store_pairs<kUnits>(token, sums);
    } else if (p.stores_pairs) {
      spoiled = plain.template store_pairs<kUnits>(token, sums);
    } else {
      FourSums spilled[kUnits];
      NYBBLE_UNROLL
      for (int unit = 0; unit < kUnits; ++unit) spilled[unit] = FourSums::of(sums + unit * 4);
      NYBBLE_NO_UNROLL
      for (int unit = 0; unit * 8 < work.tokens; ++unit)
        spoiled |= plain.store_any(unit * 8 + token, spilled[unit]);
    }
    if (spoiled == 0) [[likely]]
      return;
    for_each_spoiled(spoiled, work, [&](int its_token, int side) {
      const JointOutput<kPanelRows> output(p, joint, work.first_row, index + side);
      if (output.exists() && (!joint.is_gated() || its_token % 2 == GateEnding<T>::own_token()))
        output.template mend<typename Decode::Tiled>(work, its_token);
    });
  }

  /// Each thread arrives for its own reads, which costs no more than one lane doing so. -1 is no stage.
  NYBBLE_DEVICE void release(int stage) const {
    if (stage >= 0) header().empty[stage].arrive();
  }

  /// The main loop. One batch of steps is decoded while the one before is multiplied.
  NYBBLE_DEVICE void multiply(const Decode& decoder, typename Decode::RowState rows, TileRange<int> tiles,
                              int warp, Ring& ring, float* sums) const {
    constexpr int kBatch = 2;
    const int row = row_of(warp, lane_index() / 4);
    const int named_row = row_of(warp, lane_index() % 8);
    const int named_chunk =
        named_row / kPanelRows * kPanelCodeBytes + chunk_offset(named_row % kPanelRows, lane_index() / 8);
    StagedStrip<Decode> strip{};
    int previous_stage = -1;
    pin<kUnits * 4>(sums);
    NYBBLE_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += kShape.stage_tiles) {
      const uint8_t* stage = stage_at(ring.index);
      header().full[ring.index].wait(ring.parity);
      NYBBLE_UNROLL
      for (int tile = 0; tile < kShape.stage_tiles; ++tile) {
        const int k_tile = first + tile;
        if (tile > 0 && k_tile >= tiles.end) break;
        strip.read_codes(stage + tile * kCodeTileBytes + named_chunk, kChunkPlaneBytes);
        // Long blocks keep their scales for several tiles.
        if (k_tile == tiles.begin || Decode::scale_tile(p, k_tile) != Decode::scale_tile(p, k_tile - 1)) {
          const int scale_tile = Decode::scale_tile(p, k_tile) - Decode::scale_tile(p, k_tile - tile);
          decoder.tile_scales(stage + scales_at(row / kPanelRows) + scale_tile * Decode::scale_tile_bytes(p),
                              row % kPanelRows, rows, k_tile, strip.scales);
        }
        if constexpr (Decode::kScalesSums) {
          if (float ratio[2]; decoder.enter(rows, k_tile, ratio)) {
            finish_wgmmas<kUnits * 4>(sums);
            scale_sums<kUnits * 4>(sums, ratio);
            pin<kUnits * 4>(sums);
          }
        }
        const uint32_t x = wgmma_start(stage + x_at) + tile * kXTileBytes / kWgmmaStartUnit;
        NYBBLE_UNROLL
        for (int step = 0; step < kTileSteps; step += kBatch) {
          Chunk a[kBatch];
          NYBBLE_UNROLL
          for (int j = 0; j < kBatch; ++j) a[j] = strip.operand(decoder, step + j);
          wgmma_fence();
          NYBBLE_UNROLL
          for (int j = 0; j < kBatch; ++j) wgmma<T, kShape.tokens>(sums, a[j], x + (step + j) * kWgmmaStep);
          wgmma_commit();
          wgmma_wait<1>();
          if (tile == 0 && step == 0) release(previous_stage);
        }
      }
      previous_stage = ring.index;
      ring.advance(stages);
    }
    finish_wgmmas<kUnits * 4>(sums);
    release(previous_stage);
    if constexpr (Decode::kScalesSums) scale_sums<kUnits * 4>(sums, rows.scale);
  }

  // A warp's sums for eight tokens are a unit, and units are dealt to the cluster's blocks in rounds. Each is
  // sent to its owner, into what were the stages, where the same warp adds them up.

  [[nodiscard]] NYBBLE_DEVICE FourSums& received(int round, int sender) const {
    return at<FourSums>(shared_memory(),
                        kStagesAt + ((round * p.schedule.split + sender) * kWaveSize + lane_index()) * 16);
  }

  /// Those in which this block owns one of a warp's units.
  struct Rounds {
    int first, end;
  };

  NYBBLE_DEVICE Rounds exchange(int warp, const float* sums) const {
    const int split = p.schedule.split;
    const auto rounds_before = [&](int unit) {
      return p.schedule.divide_by_split(unit + split - 1 - cluster_rank());
    };
    const int first = rounds_before(warp * kUnits);
    const int end = rounds_before((warp + 1) * kUnits);
    if (lane_index() == 0)
      header().sums_arrived.arrive_expecting((end - first) * (split - 1) * kWaveSize * 16);
    sync_cluster();  // no block reads its stages any more
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      const int round = p.schedule.divide_by_split(warp * kUnits + unit);
      const int owner = warp * kUnits + unit - round * split;
      FourSums& place = received(round, cluster_rank());
      if (owner == cluster_rank())
        place = FourSums::of(sums + unit * 4);
      else
        send(&place, sums + unit * 4, header().sums_arrived, owner);
    }
    header().sums_arrived.wait(0);
    return {first, end};
  }

  template <class Ending>
  NYBBLE_DEVICE SpoiledUnits finish_rounds(const Ending& ending, Rounds rounds, int warp) const {
    const int split = p.schedule.split;
    const auto [first, end] = rounds;
    SpoiledUnits spoiled = 0;
    // A few rounds at once hide the latency of shared memory.
    constexpr int kAtOnce = lesser(kUnits / 2, 4);
    NYBBLE_NO_UNROLL
    for (int round = first; round < end; round += kAtOnce) {
      FourSums totals[kAtOnce] = {};
      NYBBLE_NO_UNROLL
      for (int sender = 0; sender < split; ++sender) {
        NYBBLE_UNROLL
        for (int i = 0; i < kAtOnce; ++i) totals[i] += received(lesser(round + i, end - 1), sender);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (round + i < end)
          spoiled |= ending.store(
              ((round + i) * split + cluster_rank() - warp * kUnits) * 8 + lane_index() % 4 * 2, totals[i]);
      }
    }
    return spoiled;
  }
};

template <Decoding kDecoding, WgmmaShape kShape>
void launch_wgmma(const Problem& problem, const Plan& plan, const Stream& stream) {
  const auto box_tokens = static_cast<int>(lesser<int64_t>(kShape.tokens, problem.tokens));
  const Grid grid{.blocks = plan.blocks,
                  .shared_bytes = plan.shared_bytes,
                  .cluster = problem.schedule.split,
                  .overlaps = true};
  with_activation_type(problem, [&]<class T>(T) {
    launch(
        WgmmaLinear<kDecoding, T, kShape>{.x_map = swizzled_tensor_map(problem.x.values, problem.tokens,
                                                                       problem.w.quantized.cols, box_tokens),
                                          .p = problem,
                                          .stages = plan.stages,
                                          .stage_bytes = kShape.stage_bytes(problem.layout),
                                          .x_at = kShape.panels_bytes(problem.layout),
                                          .box_tokens = box_tokens},
        grid, stream);
  });
}

bool has_wgmma(const Gpu& gpu) { return gpu.has_wgmma; }

template <Decoding kDecoding, int... kTokens>
Kernels wgmma_rows() {
  return {Kernel{.name = tile_name("wgmma", kTokens, WgmmaShape::of(kTokens).rows()),
                 .reads = Reads::kAlignedValues,
                 .splits_in_clusters = true,
                 .runs_on = has_wgmma,
                 .fuses = wgmma_fuses<WgmmaShape::of(kTokens)>,
                 .plan = plan_wgmma<kDecoding, WgmmaShape::of(kTokens)>,
                 .launch = launch_wgmma<kDecoding, WgmmaShape::of(kTokens)>}...};
}

}  // namespace

template <Decoding kDecoding>
Kernels wgmma_kernels() {
  return wgmma_rows<kDecoding, 16, 32, 64, 96, 128, 160, 192, 256>();
}

template Kernels wgmma_kernels<Decoding::NYBBLE_DECODING>();

}  // namespace nybble::gpu
