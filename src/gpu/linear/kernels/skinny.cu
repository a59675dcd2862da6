// y[M, N] = x[M, K] * w[N, K]^T for a few tokens, on mma.sync. Memory bounds it, and a whole call lasts
// microseconds, so the path from launch to first load, and from last load to store, is kept short.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens. Every wave takes all of them, and the waves take
//          turns along K.
// Loads    Straight to registers, a batch of tiles ahead.
// Joins    A tile lies in one weight, so it takes a gate only if that alternates with its up.
// Needs    Activations padded with zeros to whole tiles, and code-book blocks of whole tiles.
// Keeps    Sums are float32, and waves are added in order, so reruns match bit for bit. Only weights are read
//          before the previous kernel ends.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/decoders/own_chunks.hpp"
#include "gpu/linear/joint_ending.hpp"
#include "gpu/linear/kernel.hpp"

namespace nybble::gpu {
namespace {

/// `depth` tiles of 4-bit codes are in flight for each wave.
struct SkinnyShape {
  int tokens;
  int strips;
  int depth;

  static constexpr int kMaxWaves = 16;

  [[nodiscard]] constexpr int rows() const { return strips * kStripRows; }
  /// Floats between two tokens' partial sums, which then fall in different banks.
  [[nodiscard]] constexpr int stride() const { return rows() + 4; }
  [[nodiscard]] constexpr int wave_bytes() const { return tokens * stride() * 4; }
};

/// What only the ending needs. It waits in shared memory, since the main loop has no register to spare.
template <int kRows>
struct alignas(16) ForEnding {
  OwnWork own;
  RowTerms terms[kRows];
};

template <Decoding kDecoding, class T, SkinnyShape kShape>
struct SkinnyLinear {
  using Decode = Decoder<kDecoding, T>;
  static_assert(WeightDecoder<Decode>);

  static constexpr int kThreads = SkinnyShape::kMaxWaves * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kStrips = kShape.strips;
  static constexpr int kRows = kShape.rows();
  static constexpr int kGroups = kShape.tokens / 8;
  static constexpr int kDepth = ceil_div(kShape.depth, Decode::kChunks);
  static constexpr int kCodeTileBytes = Decode::kChunks * kChunkPlaneBytes;

  using Sums = float[kStrips][kGroups][4];

  /// A lane's part of one tile of K.
  struct Stage {
    OwnChunks<Decode, T> strips[kStrips];
    Chunk x[kGroups][2];
  };

  /// Where a lane's parts of its next tile lie.
  struct Sources {
    TileAddress weights;
    const uint8_t* x[kGroups];
  };

  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);
  Joint joint = joint_of(p);

  NYBBLE_DEVICE void operator()() const {
    Decode decoder{{p, constants, shared_memory()}};
    const int wave = static_cast<int>(thread_index() / kWaveSize);
    const int waves = static_cast<int>(block_threads() / kWaveSize);
    const int row = chunk_row();
    release_successor();
    const auto [work, part] = find_own_work(p);
    if (work.tokens == 0) return;
    const auto tiles = TileRange<int>::of(work, p.layout.k_tiles, part, p.schedule.split);
    int k_tile = tiles.begin + wave;
    const Spot spot = joint.locate<kRows>(work.first_row);
    const Rescaling* rescaling = nullptr;
    const TileAddress first = at_tile<Decode>(p,
                                              joint.visit(p, spot.piece,
                                                          [&](const Piece& piece) {
                                                            rescaling = piece.rescaling;
                                                            return piece.strip_at(work.matrix, spot.row);
                                                          }),
                                              k_tile);
    Sources sources = sources_of(work, first, k_tile);
    if (wave == 0) wave_prefetch(rescaling, sizeof(Rescaling));
    NYBBLE_UNROLL
    for (int c = 0; c < Decode::kChunks; ++c) {
      if (k_tile < tiles.end) wave_prefetch(first.codes + c * kChunkPlaneBytes, kStrips * kStripBytes);
    }
    wait_for_predecessor();
    decoder.rescaling = *rescaling;  // First, so that it is in flight with the weights.

    // Loads share one scoreboard, so waiting for any means waiting for all: hence two batches, not a ring.
    Stage next[kDepth];
    const auto load_batch = [&](int first) {
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * waves < tiles.end) load(next[i], decoder, sources, first + i * waves, waves);
      }
    };
    load_batch(k_tile);
    decoder.prepare(joint.pieces.data(), joint.count, waves * kWaveSize);
    auto& for_ending = at<ForEnding<kRows>>(shared_memory(), Decode::kTableBytes);
    const Piece& piece = joint.pieces[spot.piece];
    if (const int thread = static_cast<int>(thread_index()); thread < kRows) {
      for_ending.terms[thread] = RowTerms::of(p, piece, work, spot.row + thread, decoder.rescaling.restore);
      if (thread == 0) for_ending.own = {work, part};
    }
    typename Decode::RowState rows[kStrips];
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s)
      rows[s] = decoder.rows(piece, work, spot.row + s * kStripRows + row, k_tile);

    Sums sums = {};
    NYBBLE_NO_UNROLL
    for (; k_tile < tiles.end; k_tile += kDepth * waves) {
      Stage current[kDepth];
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) current[i] = next[i];
      load_batch(k_tile + kDepth * waves);
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (i > 0 && k_tile + i * waves >= tiles.end) break;
        NYBBLE_UNROLL
        for (int s = 0; s < kStrips; ++s)
          current[i].strips[s].multiply(decoder, rows[s], k_tile + i * waves, current[i].x, sums[s]);
      }
    }

    // Through shared memory as [wave][token][row], so that a thread finishes tokens of one row.
    auto* partial = &at<float>(&for_ending + 1);
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      if constexpr (Decode::kScalesSums) scale_sums<kGroups * 4>(sums[s][0], rows[s].scale);
      NYBBLE_UNROLL
      for (int i = 0; i < kGroups * 4; ++i) {
        const int token = i / 4 * 8 + chunk_step() * 2 + i % 2;
        partial[(wave * kShape.tokens + token) * kShape.stride() + s * kStripRows + row + i / 2 % 2] =
            sums[s][i / 4][i % 4];
      }
    }
    sync_block();
    finish(for_ending, partial, waves);
  }

  NYBBLE_DEVICE void finish(const ForEnding<kRows>& for_ending, const float* partial, int waves) const {
    const Work work = for_ending.own.work;
    const int shift = floor_log2(kRows) - (joint.is_gated() ? 1 : 0);
    const JointOutput<kRows> output(p, joint, work.first_row,
                                    static_cast<int>(thread_index()) & ((1 << shift) - 1));
    if (!output.exists()) return;
    const int first = static_cast<int>(thread_index()) >> shift;
    const int step = waves * kWaveSize >> shift;
    bool are_finite = true;
    NYBBLE_NO_UNROLL
    for (int token = first; token < work.tokens; token += step) {
      are_finite &= output.store(output_row(p, work, token, for_ending.own.part), [&](int row) {
        const float* column = partial + token * kShape.stride() + row;
        float sum = 0;
        NYBBLE_UNROLL
        for (int w = 0; w < SkinnyShape::kMaxWaves; ++w)
          sum += w < waves ? column[w * kShape.tokens * kShape.stride()] : 0;
        return for_ending.terms[row].for_token(p, work, token).finish(sum);
      });
    }
    if (are_finite || p.writes_parts) return;
    NYBBLE_NO_UNROLL
    for (int token = first; token < work.tokens; token += step)
      output.template mend<typename Decode::Tiled>(work, token);
  }

  [[nodiscard]] NYBBLE_DEVICE Sources sources_of(const Work& work, const TileAddress& first,
                                                 int k_tile) const {
    Sources sources{{first.codes + chunk_offset(chunk_row(), chunk_step()),
                     first.scales + Decode::scale_offset(p, chunk_row(), chunk_step())}};
    NYBBLE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      // Lanes past the last token repeat it, and their sums go nowhere.
      const int token = work.first_token + lesser(group * 8 + lane_index() / 4, work.tokens - 1);
      sources.x[group] = p.row_of_token(token, 2) + (int64_t{k_tile} * kTileCols + chunk_step() * 16) * 2;
    }
    return sources;
  }

  /// Loads `k_tile`, and moves `from` on by `waves` tiles.
  NYBBLE_DEVICE void load(Stage& stage, const Decode& decoder, Sources& from, int k_tile, int waves) const {
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      NYBBLE_UNROLL
      for (int c = 0; c < Decode::kChunks; ++c)
        stage.strips[s].codes[c] = load_once(from.weights.codes + s * kStripBytes + c * kChunkPlaneBytes);
      stage.strips[s].scales = decoder.read_step(
          from.weights.scales + Decode::scale_offset(p, s * kStripRows, 0), chunk_row(), chunk_step());
    }
    NYBBLE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      stage.x[g][0] = at<Chunk>(from.x[g]);
      stage.x[g][1] = at<Chunk>(from.x[g], sizeof(Chunk));
      from.x[g] += waves * kTileCols * 2;
    }
    from.weights.codes += waves * kCodeTileBytes;
    from.weights.scales +=
        (Decode::scale_tile(p, k_tile + waves) - Decode::scale_tile(p, k_tile)) * Decode::scale_tile_bytes(p);
  }
};

bool skinny_fuses(const Problem& p) {
  return !p.fusion->stages_input() && p.fusion->joint.pairing != Pairing::kHalves;
}

template <Decoding kDecoding, SkinnyShape kShape>
std::optional<Plan> plan_skinny(const Request& request) {
  constexpr int kMostTokens = 48;              // Beyond this, reading the weights again and again never pays.
  constexpr double kChunkCycles = 0.8;         // to decode a chunk's worth of one row
  constexpr double kProductCycles = 1 / 32.0;  // to multiply one row of a tile by one token
  constexpr double kTableBytesPerCycle = 40;
  constexpr double kCrowding = 1.08;     // of L2, by more than 8 tokens that blocks read again
  constexpr double kAloneCycles = 1500;  // that the next launch loses if it finds no room beside this one...
  constexpr double kBesideCycles = 300;  // ...and if it does
  constexpr int kTables = kTableBytes<kDecoding>;

  const TileLayout& layout = request.problem.layout;
  if (!request.suits_tensor_cores() || (kTables > 0 && layout.blocks_per_tile > 1)) return {};
  const int64_t tokens = request.group_tokens;
  if (!request.is_forced() && (kShape.tokens == 8 ? tokens > 8 : tokens <= 8 || tokens > kMostTokens))
    return {};

  const double chunks = layout.code_tile_bytes / double{kChunkPlaneBytes};
  const double latency = kLoadCycles / std::ceil(kShape.depth / chunks);
  const double spills =
      kShape.strips * chunks > 4 ? 2 : 1;  // Four strips of 8-bit codes do not fit the registers.
  const double wave_tile =
      spills * (kShape.rows() * (kChunkCycles * chunks + kShape.tokens * kProductCycles) + kShape.tokens);
  const double memory = request.memory_cycles() * (kShape.tokens > 8 || request.experts > 0 ? kCrowding : 1);
  const double edges = kBlockCycles + kTables / kTableBytesPerCycle +
                       (request.experts > 0 ? kFindExpertCycles * kPanelRows / kShape.rows() : 0);
  std::optional<Plan> best;
  request.for_each_split(request.problem.fusion->joint.is_plain() ? kMaxMemorySplit : 1, 32, [&](int split) {
    const Schedule s = request.schedule(kShape.rows(), kShape.tokens, split);
    const int64_t blocks_each = request.blocks_each(s);
    // With room for two, the GPU would double blocks up even when each could have a multiprocessor.
    for (int waves = blocks_each == 1 ? SkinnyShape::kMaxWaves : 4; waves <= SkinnyShape::kMaxWaves;
         waves *= 2) {
      const int shared_bytes = kTables + int{sizeof(ForEnding<kShape.rows()>)} + waves * kShape.wave_bytes();
      const int fit = lesser(SkinnyShape::kMaxWaves / waves, request.blocks_that_fit(shared_bytes));
      if (fit == 0) continue;
      const int64_t resident = lesser<int64_t>(fit, blocks_each);
      const double loop = real(ceil_div(request.k_tiles, split * waves)) *
                          std::hypot(latency, real(resident * waves) * wave_tile);
      keep_cheaper(best,
                   {.schedule = s,
                    .blocks = s.items() * split,
                    .threads = waves * kWaveSize,
                    .shared_bytes = shared_bytes,
                    .cycles = overlapped(real(ceil_div(blocks_each, resident)) * (loop + edges), memory) +
                              (fit == 1 ? kAloneCycles : kBesideCycles) + request.summing_cycles(split)});
    }
  });
  return best;
}

template <Decoding kDecoding, SkinnyShape kShape>
void launch_skinny(const Problem& problem, const Plan& plan, const Stream& stream) {
  const Grid grid{
      .blocks = plan.blocks, .shared_bytes = plan.shared_bytes, .threads = plan.threads, .overlaps = true};
  with_activation_type(
      problem, [&]<class T>(T) { launch(SkinnyLinear<kDecoding, T, kShape>{problem}, grid, stream); });
}

template <Decoding kDecoding, SkinnyShape... kShapes>
Kernels skinny_rows() {
  return {Kernel{.name = tile_name("skinny", kShapes.tokens, kShapes.rows()),
                 .reads = Reads::kPaddedValues,
                 .fuses = skinny_fuses,
                 .plan = plan_skinny<kDecoding, kShapes>,
                 .launch = launch_skinny<kDecoding, kShapes>}...};
}

constexpr SkinnyShape kEight{.tokens = 8, .strips = 2, .depth = 2};
constexpr SkinnyShape kSixteen{.tokens = 16, .strips = 2, .depth = 1};
constexpr SkinnyShape kEightTall{.tokens = 8, .strips = 4, .depth = 1};

}  // namespace

template <Decoding kDecoding>
Kernels skinny_kernels() {
  return skinny_rows<kDecoding, kEight, kSixteen, kEightTall>();
}

template Kernels skinny_kernels<Decoding::NYBBLE_DECODING>();

}  // namespace nybble::gpu
