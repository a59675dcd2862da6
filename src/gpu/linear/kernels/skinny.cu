// y[M, N] = x[M, K] * w[N, K]^T for a few tokens, on mma.sync. Memory bounds it, and a whole call lasts
// microseconds, so the path from launch to first load, and from last load to store, is kept short.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens. Every wave takes all of them, and the waves take
//          turns along K.
// Loads    Straight to registers, a batch of tiles ahead.
// Gates    A wave's rows lie in one weight. If a gate and its up are apart, a tile therefore has two
//          sides, each with those rows and half of the waves.
// Blocks   mma adds up a whole tile, so a scale that multiplies sums must serve all of it. But if mma has
//          columns to spare, each of a tile's blocks gets its own, with zeros in place of the others' `x`.
// Needs    Activations in whole chunks.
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
template <SkinnyShape kShape>
struct ForEnding {
  OwnWork own;
  RowTerms terms[2 * kShape.rows()];
  Destination destinations[kShape.tokens * kShape.rows()];
};

constexpr int sides_of(const Joint& joint) { return joint.pairing == Pairing::kHalves ? 2 : 1; }

/// Among how many of a tile's blocks mma's eight columns are divided.
template <Decoding kDecoding, SkinnyShape kShape>
int blocks_apart(const Problem& p) {
  const int blocks = Decoder<kDecoding, BFloat16>::kHasEntries ? p.layout.blocks_per_tile
                     : p.halves_tiles()                        ? 2
                                                               : 1;
  return kShape.tokens == 8 && p.tokens * blocks <= 8 ? blocks : 1;
}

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

  static constexpr bool kMayPartBlocks = kGroups == 1 && (Decode::kHasEntries || Decode::kScalesSums);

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
  int apart = blocks_apart<kDecoding, kShape>(p);
  /// In these, every lane reads all of its step of `x`.
  int plain_tiles = apart > 1 ? 0 : static_cast<int>(p.w.quantized.cols / kTileCols);

  static constexpr bool suits(device::Target code) { return tensor_cores_take<T>(code); }

  [[nodiscard]] NYBBLE_DEVICE int blocks() const { return kMayPartBlocks ? apart : 1; }

  NYBBLE_DEVICE void operator()() const {
    Decode decoder{{p, constants, shared_memory()}};
    const int waves = static_cast<int>(block_threads() / kWaveSize) >> (sides_of(joint) - 1);  // of a side
    const int side = static_cast<int>(thread_index()) >= waves * kWaveSize ? 1 : 0;
    const int thread = static_cast<int>(thread_index()) - side * waves * kWaveSize;
    const int wave = thread >> floor_log2(kWaveSize);
    const int row = chunk_row();
    release_successor();
    const auto [work, part] = find_own_work(p);
    if (work.tokens == 0) return;
    const auto tiles = TileRange<int>::of(work, p.layout.k_tiles, part, p.schedule.split);
    int k_tile = tiles.begin + wave;
    const Spot spot = joint.locate<kRows>(work.first_row + side * kRows);
    const Rescaling* rescaling = nullptr;
    const TileAddress first = at_tile<Decode>(p,
                                              joint.visit(p, spot.piece,
                                                          [&](const Piece& piece) {
                                                            rescaling = piece.rescaling;
                                                            return piece.strip_at(work.matrix, spot.row);
                                                          }),
                                              k_tile);
    Sources sources = sources_of(work, first, k_tile);
    const uint64_t policy = cache_policy(p.weights_read_once);

    // Loads share one scoreboard, so waiting for any means waiting for all: hence two batches, not a ring.
    using Batch = std::array<Stage, kDepth>;
    const auto load_weights = [&](Batch& batch, int first_tile) {
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (const int tile = first_tile + i * waves; tile < tiles.end)
          load(batch[i], decoder, sources.weights, policy, tile, waves);
      }
    };
    const auto load_x = [&](Batch& batch, int first_tile) {
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (const int tile = first_tile + i * waves; tile < tiles.end) load(batch[i], sources.x, tile, waves);
      }
    };
    const int stride = kDepth * waves;
    const Piece& piece = joint.pieces[spot.piece];
    decoder.rescaling = *in_global(rescaling);  // First, or it would wait behind the weights.
    Batch current;
    load_weights(current, k_tile);
    if (thread < kRows) prefetch_terms(piece, work.matrix, spot.row + thread);
    decoder.prepare(joint.pieces.data(), joint.count, static_cast<int>(block_threads()));
    wait_for_predecessor();
    load_x(current, k_tile);

    auto& for_ending = at<ForEnding<kShape>>(shared_memory(), Decode::kTableBytes);
    if (thread < kRows) {
      for_ending.terms[side * kRows + thread] =
          RowTerms::of(p, piece, work, spot.row + thread, decoder.rescaling.restore);
      if (thread_index() == 0) for_ending.own = {work, part};
    }
    for_each_output(work, [&](int i, int token, const JointOutput<kRows>& output) {
      for_ending.destinations[i] = output.destination(output_row(p, work, token, part));
    });
    typename Decode::RowState rows[kStrips];
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s)
      rows[s] = decoder.rows(piece, work, spot.row + s * kStripRows + row, k_tile);

    Sums sums = {};
    NYBBLE_NO_UNROLL
    for (; k_tile < tiles.end; k_tile += stride) {
      if constexpr (Decode::kScalesSums) {
        static_assert(kDepth == 1);
        NYBBLE_UNROLL
        for (int s = 0; s < kStrips; ++s) {
          if (float ratio[2]; decoder.skip(rows[s], k_tile, k_tile + waves, ratio, chunk_step() / 2))
            scale_sums<kGroups * 4>(sums[s][0], ratio);
        }
      }
      Batch next;  // Fresh, so that a load that is skipped has no old value to keep.
      load_weights(next, k_tile + stride);
      load_x(next, k_tile + stride);
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (i > 0 && k_tile + i * waves >= tiles.end) break;
        NYBBLE_UNROLL
        for (int s = 0; s < kStrips; ++s)
          current[i].strips[s].multiply(decoder, rows[s], k_tile + i * waves, current[i].x, sums[s],
                                        blocks() > 1);
      }
      current = next;
    }

    // Through shared memory as [wave][token][row], so that a thread finishes tokens of one row.
    auto* partial = &at<float>(&for_ending + 1);
    float* own = partial + thread_index() / kWaveSize * kShape.tokens * kShape.stride();
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      if constexpr (Decode::kScalesSums) scale_sums<kGroups * 4>(sums[s][0], rows[s].scale);
      NYBBLE_UNROLL
      for (int i = 0; i < kGroups * 4; ++i) {
        const int token = i / 4 * 8 + chunk_step() * 2 + i % 2;
        float sum = sums[s][i / 4][i % 4];
        if (blocks() > 1) sum += shuffle_xor(sum, 2);
        if (blocks() > 2) sum += shuffle_xor(sum, 1);
        own[token * kShape.stride() + s * kStripRows + row + i / 2 % 2] = sum;
      }
    }
    sync_block();
    finish(for_ending, partial, waves);
  }

  /// Calls `body` with the number, the token and the column of each output that this thread ends.
  template <class Body>
  NYBBLE_DEVICE void for_each_output(const Work& work, Body&& body) const {
    const int shift = floor_log2(kRows) - (joint.pairing == Pairing::kNeighbours ? 1 : 0);
    NYBBLE_NO_UNROLL
    for (int i = static_cast<int>(thread_index()); i < work.tokens << shift;
         i += static_cast<int>(block_threads()))
      body(i, i >> shift, JointOutput<kRows>(p, joint, work.first_row, i & ((1 << shift) - 1)));
  }

  /// `waves` is a side's.
  NYBBLE_DEVICE void finish(const ForEnding<kShape>& for_ending, const float* partial, int waves) const {
    constexpr int kWaveSums = kShape.tokens * kShape.stride();
    const Work work = for_ending.own.work;
    bool are_finite = true;
    for_each_output(work, [&](int i, int token, const JointOutput<kRows>& /*output*/) {
      are_finite &= for_ending.destinations[i].template store<kRows>(p, joint, [&](uint32_t row) {
        const float* column =
            partial + row / kRows * waves * kWaveSums + token * kShape.stride() + row % kRows;
        float sum = 0;
        NYBBLE_UNROLL
        for (int w = 0; w < SkinnyShape::kMaxWaves; ++w) sum += w < waves ? column[w * kWaveSums] : 0;
        return for_ending.terms[row].for_token(p, work, token).finish(sum);
      });
    });
    if (are_finite || p.writes_parts) return;
    for_each_output(work, [&](int /*i*/, int token, const JointOutput<kRows>& output) {
      if (output.exists()) output.template mend<typename Decode::Tiled>(work, token);
    });
  }

  [[nodiscard]] NYBBLE_DEVICE Sources sources_of(const Work& work, const TileAddress& first,
                                                 int k_tile) const {
    Sources sources{{first.codes + chunk_offset(chunk_row(), chunk_step()),
                     first.scales + Decode::scale_offset(p, chunk_row(), chunk_step())}};
    NYBBLE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      // Lanes past the last token repeat it, and their sums go nowhere.
      const int column = (lane_index() / 4) & ((8 >> blocks() / 2) - 1);
      const int token = work.first_token + lesser(group * 8 + column, work.tokens - 1);
      sources.x[group] = p.row_of_token(token, 2) + (int64_t{k_tile} * kTileCols + chunk_step() * 16) * 2;
    }
    return sources;
  }

  /// Loads the weights of `k_tile`, and moves `from` on by `waves` tiles.
  NYBBLE_DEVICE void load(Stage& stage, const Decode& decoder, TileAddress& from, uint64_t policy, int k_tile,
                          int waves) const {
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      NYBBLE_UNROLL
      for (int c = 0; c < Decode::kChunks; ++c)
        stage.strips[s].codes[c] =
            load_weights_once(from.codes + s * kStripBytes + c * kChunkPlaneBytes, policy);
      const uint8_t* scales = from.scales + Decode::scale_offset(p, s * kStripRows, 0);
      stage.strips[s].scales = decoder.read_step(with_policy(scales, policy), chunk_row(), chunk_step());
    }
    from.codes += waves * kCodeTileBytes;
    from.scales +=
        (Decode::scale_tile(p, k_tile + waves) - Decode::scale_tile(p, k_tile)) * Decode::scale_tile_bytes(p);
  }

  /// The same for the activations.
  NYBBLE_DEVICE void load(Stage& stage, const uint8_t* (&from)[kGroups], int k_tile, int waves) const {
    const auto load_up_to = [&](int cols) {
      NYBBLE_UNROLL
      for (int i = 0; i < kGroups * 2; ++i)
        stage.x[i / 2][i % 2] = i % 2 * 8 < cols ? at<Chunk>(from[i / 2], i % 2 * sizeof(Chunk)) : Chunk{};
    };
    if (k_tile < plain_tiles) [[likely]] {
      load_up_to(16);
    } else {
      const bool is_own_block = lane_index() * blocks() >> 5 == chunk_step() * blocks() >> 2;
      load_up_to(is_own_block ? static_cast<int>(p.w.quantized.cols) - k_tile * kTileCols - chunk_step() * 16
                              : 0);
    }
    NYBBLE_UNROLL
    for (const uint8_t*& group : from) group += waves * kTileCols * 2;
  }
};

template <SkinnyShape kShape>
bool skinny_fuses(const Problem& p) {
  return !p.fusion->norm.exists() && p.fusion->joint.up_row % kShape.rows() == 0;
}

/// See OwnChunks::multiply.
template <Decoding kDecoding>
bool skinny_keeps_weights(const Problem& p) {
  constexpr int kMostTokens = 256;  // Beyond this, it gains too little for its scratch.
  return Decoder<kDecoding, BFloat16>::kHasEntries && p.layout.blocks_per_tile == 1 &&
         p.tokens <= kMostTokens;
}

template <Decoding kDecoding, SkinnyShape kShape>
std::optional<Plan> plan_skinny(const Request& request) {
  constexpr int kMostTokens = 48;              // Beyond this, reading the weights again and again never pays.
  constexpr double kChunkCycles = 0.8;         // to decode a chunk's worth of one row
  constexpr double kProductCycles = 1 / 32.0;  // to multiply one row of a tile by one token
  constexpr double kTableBytesPerCycle = 40;
  constexpr double kCrowding = 1.07;     // of L2, by more than 8 tokens that blocks read again
  constexpr double kAloneCycles = 1500;  // that the next launch loses if it finds no room beside this one...
  constexpr double kBesideCycles = 300;  // ...and if it does
  constexpr int kTables = kTableBytes<kDecoding>;
  constexpr int kLeastWaves = 4;

  const TileLayout& layout = request.problem.layout;
  if (!request.suits_tensor_cores(blocks_apart<kDecoding, kShape>(request.problem) > 1)) return {};
  const int64_t tokens = request.group_tokens;
  const bool has_too_many = tokens > kMostTokens && !request.problem.keeps_weights;
  if (!request.is_forced() && (kShape.tokens == 8 ? tokens > 8 : tokens <= 8 || has_too_many)) return {};

  const double chunks = layout.code_tile_bytes / double{kChunkPlaneBytes};
  const double latency = kLoadCycles / std::ceil(kShape.depth / chunks);
  // Four strips of 8-bit codes do not fit the registers, and those with zero points barely do.
  const double spills = kShape.strips < 4                        ? 1
                        : chunks > 1                             ? 2
                        : kDecoding == Decoding::kAsymmetricInt4 ? 1.25
                                                                 : 1;
  const double scaling =
      Decoder<kDecoding, BFloat16>::kHasEntries && chunks == 1 ? 1.35 : 1;  // of each tile's sums
  const double wave_tile =
      spills * scaling *
      (kShape.rows() * (kChunkCycles * chunks + kShape.tokens * kProductCycles) + kShape.tokens);
  const double memory = request.memory_cycles() * (kShape.tokens > 8 || request.experts > 0 ? kCrowding : 1);
  const int sides = sides_of(request.problem.fusion->joint);
  const double edges = kBlockCycles + kTables / kTableBytesPerCycle +
                       (request.experts > 0 ? kFindExpertCycles * kPanelRows / kShape.rows() : 0);
  const auto shared_bytes_for = [](int waves) {
    return kTables + int{sizeof(ForEnding<kShape>)} + waves * kShape.wave_bytes();
  };
  int most_waves = SkinnyShape::kMaxWaves;
  while (most_waves > kLeastWaves && shared_bytes_for(most_waves) > request.gpu.shared_per_block)
    most_waves /= 2;
  std::optional<Plan> best;
  request.for_each_split(request.problem.fusion->joint.is_plain() ? kMaxMemorySplit : 1, 32, [&](int split) {
    const Schedule s = request.schedule(sides * kShape.rows(), kShape.tokens, split);
    const int64_t blocks_each = request.blocks_each(s);
    // With room for two, the GPU would double blocks up even when each could have a multiprocessor.
    for (int waves = blocks_each == 1 ? most_waves : kLeastWaves; waves <= most_waves; waves *= 2) {
      const int shared_bytes = shared_bytes_for(waves);
      const int fit = lesser(SkinnyShape::kMaxWaves / waves, request.blocks_that_fit(shared_bytes));
      if (fit == 0) continue;
      const int64_t resident = lesser<int64_t>(fit, blocks_each);
      const double loop = real(ceil_div(request.k_tiles, split * waves / sides)) *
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
                 .reads = Reads::kChunks,
                 .takes_terms = TakesTerms::kAsTokens,
                 .fuses = skinny_fuses<kShapes>,
                 .can_keep_weights = skinny_keeps_weights<kDecoding>,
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

NYBBLE_FAMILY(Kernels, skinny_kernels);

}  // namespace nybble::gpu
