// y[M, N] = x[M, K] * w[N, K]^T on mma.sync, for every tensor-core GPU. It is computed transposed, so that
// the weights, decoded in registers, are the left operand and M grows in steps of 8.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens. A wave decodes 32 rows, as two strips of 16.
// Teams    kShape.row_waves waves share a ring of stages. A block's teams take turns along K, which lets a
//          few rows keep a whole multiprocessor busy.
// Stage    One tile of K: activations [token][64], their chunks swizzled by token, then each wave's codes,
//          then scales. Turing, which has no asynchronous copies, has one stage, and the next in registers.
// Needs    Activations padded with zeros to whole tiles.
// Keeps    Sums are float32, and teams are added in order, so reruns match bit for bit.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/decoders/staged_strip.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/linear/mend.hpp"

namespace nybble::gpu {
namespace {

struct MmaShape {
  int tokens;
  int row_waves;
  int max_teams;
  int stages;

  static constexpr int kWaveRows = 32;

  [[nodiscard]] constexpr int rows() const { return row_waves * kWaveRows; }

  [[nodiscard]] constexpr int stage_bytes(const TileLayout& layout) const {
    return tokens * kTileCols * 2 +
           rows() * (layout.code_tile_bytes + layout.scale_tile_bytes()) / kPanelRows;
  }

  /// The strips that pass through shared memory together at the end, and a team's sums of those.
  [[nodiscard]] constexpr int strips_at_once() const { return max_teams == 1 ? 1 : kWaveRows / kStripRows; }
  [[nodiscard]] constexpr int sum_bytes() const {
    return strips_at_once() * row_waves * kStripRows * tokens * 4;
  }
};

template <Decoding kDecoding, class T, MmaShape kShape>
struct MmaLinear {
  using Decode = Decoder<kDecoding, T>;
  static_assert(WeightDecoder<Decode>);

  static constexpr int kTeamThreads = kShape.row_waves * kWaveSize;
  static constexpr int kThreads = kShape.max_teams * kTeamThreads;
  static constexpr int kBlocksPerMultiprocessor = kThreads <= 128 ? 2 : 1;
  static constexpr int kStrips = MmaShape::kWaveRows / kStripRows;
  static constexpr int kGroups = kShape.tokens / 8;
  static constexpr int kTokenBytes = kTileCols * 2;
  static constexpr int kWaveCodeBytes = kStrips * Decode::kChunks * kStripBytes;
  static constexpr int kCodesAt = kShape.tokens * kTokenBytes;
  static constexpr int kScalesAt = kCodesAt + kShape.row_waves * kWaveCodeBytes;
  static constexpr int kTokensPerPass = kTeamThreads / 8;
  static constexpr int kCodeCopies = kStrips * Decode::kChunks;
  static constexpr int kCopies =
      kCodeCopies + 1 + kShape.tokens / kTokensPerPass;  ///< Of a thread, for a tile.

  using Sums = float[kStrips][kGroups * 4];
  using Spoiled = std::array<SpoiledUnits, kStrips>;

  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);

  /// Where a thread stands in its block, and its wave in the weight.
  struct Place {
    int lane, member, row_wave, team, teams;
    int row;               ///< The wave's first.
    const uint8_t* codes;  ///< The thread's part of tile 0, as are the next two.
    const uint8_t* scales;
    const uint8_t* x;
  };

  static constexpr bool suits(device::Target code) { return tensor_cores_take<T>(code); }

  NYBBLE_DEVICE void operator()() const {
    Decode decoder{{p, constants, shared_memory()}};
    const OwnWork own = find_own_work(p);
    const Work& work = own.work;
    const int part = own.part;
    if (work.tokens == 0) return;
    const Place place = place_in(work);
    const auto tiles = TileRange<int>::of(work, p.layout.k_tiles, part, p.schedule.split);

    const int stage_bytes = kShape.stage_bytes(p.layout);
    const int stages = copies_are_async() ? kShape.stages : 1;
    const int lead = greater(stages - 1, 1);  // Tiles on their way.
    uint8_t* ring = shared_memory() + Decode::kTableBytes + place.team * stages * stage_bytes;
    Chunk held[kCopies];
    const auto fetch = [&](int stage, int k_tile) {
      if (k_tile < tiles.end) {
        for_each_copy(ring + stage * stage_bytes, place, work, k_tile,
                      [&](int i, void* to, const void* from) {
                        if (copies_are_async())
                          copy_async(to, from);
                        else
                          held[i] = at<Chunk>(in_global(from));
                      });
      }
      commit_copies();
    };
    const auto await = [&](int k_tile) {
      if (copies_are_async()) return wait_for_copies<kShape.stages - 2>();
      sync_block();
      if (k_tile < tiles.end)
        for_each_copy(ring, place, work, k_tile,
                      [&](int i, void* to, const void*) { at<Chunk>(to) = held[i]; });
    };
    int k_tile = tiles.begin + place.team;
    NYBBLE_NO_UNROLL
    for (int stage = 0; stage < lead; ++stage) fetch(stage, k_tile + stage * place.teams);
    decoder.rescaling = *p.rescaling;
    decoder.prepare(&p, 1, static_cast<int>(block_threads()));

    const auto row_of = [&](int strip) { return place.row + strip * kStripRows + place.lane / 4 * 2; };
    const auto terms_of = [&](int strip, int side) {
      return RowTerms::of(p, p, work, row_of(strip) + side, decoder.rescaling.restore);
    };
    const RowTerms terms[kStrips][2] = {{terms_of(0, 0), terms_of(0, 1)}, {terms_of(1, 0), terms_of(1, 1)}};
    typename Decode::RowState rows[kStrips] = {decoder.rows(p, work, row_of(0), k_tile),
                                               decoder.rows(p, work, row_of(1), k_tile)};
    Sums sums = {};
    for (int stage = 0; k_tile - place.team < tiles.end; k_tile += place.teams) {
      await(k_tile);
      sync_block();
      fetch((stage + lead) % stages, k_tile + lead * place.teams);
      if (k_tile < tiles.end) multiply_tile(decoder, rows, ring + stage * stage_bytes, place, k_tile, sums);
      stage = (stage + 1) % stages;
    }
    if constexpr (Decode::kScalesSums) {
      NYBBLE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) scale_sums<kGroups * 4>(sums[strip], rows[strip].scale);
    }
    const auto ending_of = [&](int strip) {
      return PairEnding<T>(p, p, work, row_of(strip), terms[strip][0], terms[strip][1], part);
    };
    const Spoiled spoiled = write({ending_of(0), ending_of(1)}, place, sums);
    NYBBLE_NO_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      for_each_spoiled(strip == 0 ? spoiled[0] : spoiled[1], work, [&](int token, int side) {
        if (const int row = row_of(strip) + side; row < p.w.quantized.rows)
          mend<typename Decode::Tiled>(p, work, token, row);
      });
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Place place_in(const Work& work) const {
    const int thread = static_cast<int>(thread_index());
    const int row_wave = thread / kWaveSize % kShape.row_waves;
    const int row = work.first_row + row_wave * MmaShape::kWaveRows;
    // A wave past the last panel multiplies that one again, and stores nothing.
    const int panel = work.matrix * p.layout.panels + lesser(row / kPanelRows, p.layout.panels - 1);
    const int member = thread % kTeamThreads;
    return {
        lane_index(),
        member,
        row_wave,
        thread / kTeamThreads,
        static_cast<int>(block_threads()) / kTeamThreads,
        row,
        p.w.tiles + p.layout.code_offset(panel, 0) + chunk_offset(row % kPanelRows, 0) + lane_index() * 16,
        p.w.tiles + p.layout.scale_offset(panel, 0) + Decode::scale_offset(p, row % kPanelRows, 0) +
            lane_index() * 16,
        static_cast<const uint8_t*>(p.x.values.data) +
            (work.first_token + member / 8) * p.x.values.stride * 2 + member % 8 * 16};
  }

  /// Calls `copy(number, to, from)` for each of this thread's chunks of a tile. A wave copies its own codes
  /// and scales; the team shares the copying of activations.
  template <class Copy>
  NYBBLE_DEVICE void for_each_copy(uint8_t* stage, const Place& place, const Work& work, int k_tile,
                                   Copy&& copy) const {
    const uint8_t* codes = place.codes + int64_t{k_tile} * (Decode::kChunks * kChunkPlaneBytes);
    uint8_t* staged_codes = stage + kCodesAt + place.row_wave * kWaveCodeBytes + place.lane * 16;
    NYBBLE_UNROLL
    for (int i = 0; i < kCodeCopies; ++i) {
      copy(i, staged_codes + i * kStripBytes,
           codes + i / Decode::kChunks * kStripBytes + i % Decode::kChunks * kChunkPlaneBytes);
    }
    const int scale_bytes = Decode::scale_offset(p, MmaShape::kWaveRows, 0);
    if (place.lane * 16 < scale_bytes) {
      copy(kCodeCopies, stage + kScalesAt + place.row_wave * scale_bytes + place.lane * 16,
           place.scales + int64_t{Decode::scale_tile(p, k_tile)} * Decode::scale_tile_bytes(p));
    }

    // Tokens past the item's last are left as they are: they reach only their own sums, which go nowhere.
    const int token = place.member / 8;
    const uint8_t* x = place.x + int64_t{k_tile} * kTokenBytes;
    uint8_t* staged_x = stage + token * kTokenBytes + (place.member % 8 ^ token % 8) * 16;
    NYBBLE_UNROLL
    for (int ahead = 0; ahead < kShape.tokens; ahead += kTokensPerPass) {
      if (token + ahead < work.tokens)
        copy(kCodeCopies + 1 + ahead / kTokensPerPass, staged_x + ahead * kTokenBytes,
             x + int64_t{static_cast<int>(p.x.values.stride)} * (ahead * 2));
    }
  }

  NYBBLE_DEVICE void multiply_tile(const Decode& decoder, typename Decode::RowState (&rows)[kStrips],
                                   const uint8_t* stage, const Place& place, int k_tile, Sums& sums) const {
    Chunk a[kStrips][kTileSteps];
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      StagedStrip<Decode> staged;
      staged.read_codes(stage + kCodesAt + place.row_wave * kWaveCodeBytes +
                            strip * Decode::kChunks * kStripBytes +
                            chunk_offset(place.lane % 8 * 2, place.lane / 8),
                        kStripBytes);
      decoder.tile_scales(stage + kScalesAt,
                          place.row_wave * MmaShape::kWaveRows + strip * kStripRows + place.lane / 4 * 2,
                          rows[strip], k_tile, staged.scales);
      NYBBLE_UNROLL
      for (int step = 0; step < kTileSteps; ++step) a[strip][step] = staged.operand(decoder, step);
    }
    const int token = place.lane / 16 * 8 + place.lane % 8;
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      if constexpr (Decode::kScalesSums) {
        NYBBLE_UNROLL
        for (int strip = 0; strip < kStrips && step % 2 == 0; ++strip) {
          if (float ratio[2]; decoder.enter(rows[strip], k_tile, ratio, step / 2))
            scale_sums<kGroups * 4>(sums[strip], ratio);
        }
      }
      const uint8_t* x = stage + token * kTokenBytes + ((step * 2 + place.lane / 8 % 2) ^ token % 8) * 16;
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; group += 2) {
        const Chunk b = load_matrices(x + group * 8 * kTokenBytes);
        NYBBLE_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          mma_16x8x16<T>(sums[strip] + group * 4, a[strip][step], b.word[0], b.word[1]);
          mma_16x8x16<T>(sums[strip] + group * 4 + 4, a[strip][step], b.word[2], b.word[3]);
        }
      }
    }
  }

  /// Teams exchange their sums through shared memory, which is free by now, and each finishes a share of
  /// them.
  NYBBLE_DEVICE Spoiled write(const PairEnding<T> (&endings)[kStrips], const Place& place, Sums& sums) const {
    const int token = place.lane % 4 * 2;
    Spoiled spoiled{};
    if (kShape.max_teams == 1 && p.stores_pairs) {
      NYBBLE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip)
        spoiled[strip] = endings[strip].template store_pairs<kGroups>(token, sums[strip]);
      return spoiled;
    }
    const auto slot = [&](int team, int group) -> FourSums& {
      return at<FourSums>(shared_memory(), ((team * kGroups + group) * kTeamThreads + place.member) * 16);
    };
    constexpr int kStripsAtOnce = kShape.strips_at_once();
    NYBBLE_UNROLL
    for (int first = 0; first < kStrips; first += kStripsAtOnce) {
      sync_block();
      NYBBLE_UNROLL
      for (int i = 0; i < kStripsAtOnce * kGroups; ++i) {
        slot(i / kGroups * place.teams + place.team, i % kGroups) =
            FourSums::of(sums[first + i / kGroups] + i % kGroups * 4);
      }
      sync_block();
      NYBBLE_NO_UNROLL
      for (int i = place.team; i < kStripsAtOnce * kGroups; i += place.teams) {
        FourSums total = slot(i / kGroups * place.teams, i % kGroups);
        for (int team = 1; team < place.teams; ++team)
          total += slot(i / kGroups * place.teams + team, i % kGroups);
        if (first + i / kGroups == 0)
          spoiled[0] |= endings[0].store(token + i % kGroups * 8, total);
        else
          spoiled[1] |= endings[1].store(token + i % kGroups * 8, total);
      }
    }
    return spoiled;
  }
};

template <Decoding kDecoding, MmaShape kShape>
std::optional<Plan> plan_mma(const Request& request) {
  constexpr double kProductsPerCycle = 800;  // with kBusyWaves at work
  constexpr double kBusyWaves = 8;
  constexpr int kDecodingTokens = 24;  // Decoding a tile takes as long as multiplying it by so many.
  constexpr int kTables = kTableBytes<kDecoding>;
  if (!request.suits_tensor_cores(true) || (request.gpu.has_wgmma && !request.is_forced())) return {};

  const int stages = has_async_copies(request.gpu.code) ? kShape.stages : 1;
  const int ring_bytes = stages * kShape.stage_bytes(request.problem.layout);
  const int most_teams = lesser(kShape.max_teams, (request.gpu.shared_per_block - kTables) / ring_bytes);
  if (most_teams == 0) return {};
  std::optional<Plan> best;
  request.for_each_split(kMaxMemorySplit, 8, [&](int split) {
    const Schedule s = request.schedule(kShape.rows(), kShape.tokens, split);
    const int64_t blocks_each = request.blocks_each(s);
    const int64_t tiles = ceil_div(request.k_tiles, split);
    const auto teams =
        static_cast<int>(lesser(lesser<int64_t>(most_teams, tiles), ceil_div(kShape.max_teams, blocks_each)));
    const int shared_bytes = greater(kTables + teams * ring_bytes, teams * kShape.sum_bytes());
    const int64_t resident = lesser<int64_t>(blocks_each, request.blocks_that_fit(shared_bytes));
    const double busy = std::sqrt(lesser(real(resident * teams * kShape.row_waves) / kBusyWaves, 1.0));
    const double tile =
        kShape.rows() * kTileCols * (kShape.tokens + kDecodingTokens) / (kProductsPerCycle * busy);
    keep_cheaper(best, {.schedule = s,
                        .blocks = s.items() * split,
                        .threads = teams * kShape.row_waves * kWaveSize,
                        .shared_bytes = shared_bytes,
                        .cycles = overlapped(real(blocks_each) * (real(tiles) * tile + kBlockCycles),
                                             request.memory_cycles()) +
                                  kLaunchCycles + request.summing_cycles(split)});
  });
  return best;
}

template <Decoding kDecoding, MmaShape kShape>
void launch_mma(const Problem& problem, const Plan& plan, const Stream& stream) {
  const Grid grid{.blocks = plan.blocks, .shared_bytes = plan.shared_bytes, .threads = plan.threads};
  with_activation_type(problem,
                       [&]<class T>(T) { launch(MmaLinear<kDecoding, T, kShape>{problem}, grid, stream); });
}

template <Decoding kDecoding, MmaShape... kShapes>
Kernels mma_rows() {
  return {Kernel{.name = "mma_" + std::to_string(kShapes.tokens),
                 .reads = Reads::kPaddedValues,
                 .takes_terms = TakesTerms::kAsTokens,
                 .plan = plan_mma<kDecoding, kShapes>,
                 .launch = launch_mma<kDecoding, kShapes>}...};
}

constexpr MmaShape kNarrow{.tokens = 64, .row_waves = 2, .max_teams = 4, .stages = 4};
constexpr MmaShape kWide{.tokens = 128, .row_waves = 4, .max_teams = 1, .stages = 3};
static_assert(kNarrow.max_teams * kNarrow.sum_bytes() <= 64 * 1024, "the sums must fit Turing");

}  // namespace

template <Decoding kDecoding>
Kernels mma_kernels() {
  return mma_rows<kDecoding, kNarrow, kWide>();
}

NYBBLE_FAMILY(Kernels, mma_kernels);

}  // namespace nybble::gpu
