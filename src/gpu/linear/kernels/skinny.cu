// y[M, N] = x[M, K] * w[N, K]^T for a few tokens, on mma.sync. Memory bounds it, and a whole call lasts
// microseconds, so the path from launch to first load, and from last load to store, is kept short.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens. Every wave takes all of them, and the waves take
//          turns along K.
// Loads    Straight to registers, a batch of tiles ahead. A lane's chunk is 16 neighbouring columns of two
//          rows: one scale for each row, and 32 neighbouring bytes of each token. mma does not mind the order
//          of K as long as both operands agree.
// Needs    Activations padded with zeros to whole tiles, and code-book blocks of whole tiles.
// Keeps    Sums are float32, and waves are added in order, so reruns match bit for bit. Nothing is read from
//          global memory, or written to it, before the previous kernel ends.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/linear/mend.hpp"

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
    Chunk codes[kStrips][Decode::kChunks];
    typename Decode::Staged scales[kStrips];
    Chunk x[kGroups][2];
  };

  /// Where a lane's parts of its next tile lie.
  struct Sources {
    const uint8_t* codes;
    const uint8_t* scales;
    const uint8_t* x[kGroups];
  };

  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);

  /// A lane's place in each strip: the first of its two rows, and its step.
  static NYBBLE_DEVICE int own_row() { return lane_index() / 4 * 2; }
  static NYBBLE_DEVICE int own_step() { return lane_index() % 4; }

  NYBBLE_DEVICE void operator()() const {
    Decode decoder{{p, constants, shared_memory()}};
    const int wave = static_cast<int>(thread_index() / kWaveSize);
    const int waves = static_cast<int>(block_threads() / kWaveSize);
    const int row = own_row();
    const int step = own_step();
    release_successor();
    const auto [work, part] = find_own_work(p);
    if (work.tokens == 0) return;
    const auto tiles = TileRange<int>::of(work, p.layout.k_tiles, part, p.schedule.split);
    int k_tile = tiles.begin + wave;
    Sources sources = sources_of(work, row, step, k_tile);
    if (wave == 0) wave_prefetch(p.rescaling, sizeof(Rescaling));
    if (k_tile < tiles.end) prefetch_codes(work, k_tile);
    wait_for_predecessor();
    const Rescaling rescaling = *p.rescaling;  // First, so that it is in flight with the weights.

    // Loads share one scoreboard, so waiting for any means waiting for all: hence two batches, not a ring.
    Stage next[kDepth];
    const auto load_batch = [&](int first) {
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * waves < tiles.end) load(next[i], decoder, sources, first + i * waves, waves);
      }
    };
    load_batch(k_tile);
    decoder.prepare(rescaling, waves * kWaveSize);
    auto& for_ending = at<ForEnding<kRows>>(shared_memory(), Decode::kTableBytes);
    if (const int thread = static_cast<int>(thread_index()); thread < kRows) {
      for_ending.terms[thread] = RowTerms::of(p, work, work.first_row + thread, rescaling.restore);
      if (thread == 0) for_ending.own = {work, part};
    }
    typename Decode::RowState rows[kStrips];
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s)
      rows[s] = decoder.rows(work, work.first_row + s * kStripRows + row, k_tile);

    Sums sums = {};
    NYBBLE_NO_UNROLL
    for (; k_tile < tiles.end; k_tile += kDepth * waves) {
      Stage current[kDepth];
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) current[i] = next[i];
      load_batch(k_tile + kDepth * waves);
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (i == 0 || k_tile + i * waves < tiles.end)
          multiply(current[i], decoder, rows, k_tile + i * waves, step, sums);
      }
    }

    // Through shared memory as [wave][token][row], so that a thread finishes tokens of one row.
    auto* partial = &at<float>(&for_ending + 1);
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      if constexpr (Decode::kScalesSums) scale_sums<kGroups * 4>(sums[s][0], rows[s].scale);
      NYBBLE_UNROLL
      for (int i = 0; i < kGroups * 4; ++i) {
        const int token = i / 4 * 8 + step * 2 + i % 2;
        partial[(wave * kShape.tokens + token) * kShape.stride() + s * kStripRows + row + i / 2 % 2] =
            sums[s][i / 4][i % 4];
      }
    }
    sync_block();
    finish(for_ending, partial, waves);
  }

  NYBBLE_DEVICE void finish(const ForEnding<kRows>& for_ending, const float* partial, int waves) const {
    const auto [work, part] = for_ending.own;
    const int row = static_cast<int>(thread_index() % kRows);
    if (work.first_row + row >= p.w.quantized.rows) return;
    finish_tokens<typename Decode::Tiled>(
        p, work, part, work.first_row + row, for_ending.terms[row], static_cast<int>(thread_index() / kRows),
        waves * kWaveSize / kRows, [&](int token) {
          const float* column = partial + token * kShape.stride() + row;
          float sum = 0;
          NYBBLE_UNROLL
          for (int w = 0; w < SkinnyShape::kMaxWaves; ++w)
            sum += w < waves ? column[w * kShape.tokens * kShape.stride()] : 0;
          return sum;
        });
  }

  [[nodiscard]] NYBBLE_DEVICE Sources sources_of(const Work& work, int row, int step, int k_tile) const {
    const int panel = work.matrix * p.layout.panels + work.first_row / kPanelRows;
    row += work.first_row % kPanelRows;
    Sources sources{p.w.tiles + p.layout.code_offset(panel, k_tile) + chunk_offset(row, step),
                    p.w.tiles + p.layout.scale_offset(panel, k_tile) + Decode::scale_offset(p, row, step)};
    NYBBLE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      // Lanes past the last token repeat it, and their sums go nowhere.
      const int token = work.first_token + lesser(group * 8 + lane_index() / 4, work.tokens - 1);
      sources.x[group] = static_cast<const uint8_t*>(p.x.values.data) +
                         (token * p.x.values.stride + k_tile * kTileCols + step * 16) * 2;
    }
    return sources;
  }

  /// Starts a wave's tile on its way to L2. That is only a hint, so the previous kernel need not have ended.
  NYBBLE_DEVICE void prefetch_codes(const Work& work, int k_tile) const {
    const int panel = work.matrix * p.layout.panels + work.first_row / kPanelRows;
    const uint8_t* codes =
        p.w.tiles + p.layout.code_offset(panel, k_tile) + chunk_offset(work.first_row % kPanelRows, 0);
    NYBBLE_UNROLL
    for (int c = 0; c < Decode::kChunks; ++c)
      wave_prefetch(codes + c * kChunkPlaneBytes, kStrips * kStripBytes);
  }

  /// Loads `k_tile`, and moves `from` on by `waves` tiles.
  NYBBLE_DEVICE void load(Stage& stage, const Decode& decoder, Sources& from, int k_tile, int waves) const {
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      NYBBLE_UNROLL
      for (int c = 0; c < Decode::kChunks; ++c)
        stage.codes[s][c] = load_once(from.codes + s * kStripBytes + c * kChunkPlaneBytes);
      stage.scales[s] =
          decoder.read_step(from.scales + Decode::scale_offset(p, s * kStripRows, 0), own_row(), own_step());
    }
    NYBBLE_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      stage.x[g][0] = at<Chunk>(from.x[g]);
      stage.x[g][1] = at<Chunk>(from.x[g], sizeof(Chunk));
      from.x[g] += waves * kTileCols * 2;
    }
    from.codes += waves * kCodeTileBytes;
    from.scales +=
        (Decode::scale_tile(p, k_tile + waves) - Decode::scale_tile(p, k_tile)) * Decode::scale_tile_bytes(p);
  }

  NYBBLE_DEVICE void multiply(const Stage& stage, const Decode& decoder,
                              typename Decode::RowState (&rows)[kStrips], int k_tile, int step,
                              Sums& sums) const {
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      if constexpr (Decode::kLooksUp) {
        // A tile has one scale for each row, and with so few tokens it is cheaper to scale the sums.
        float tile_sums[kGroups][4] = {};
        multiply_strip(stage, tile_sums,
                       [&](int word) { return decoder.entries(stage.codes[s][0].word[word]); });
        float scale[2];
        decoder.values(stage.scales[s], rows[s], k_tile, 0, scale);
        NYBBLE_UNROLL
        for (int i = 0; i < kGroups * 4; ++i) {
          sums[s][i / 4][i % 4] =
              fused_multiply_add(tile_sums[i / 4][i % 4], scale[i / 2 % 2], sums[s][i / 4][i % 4]);
        }
      } else {
        if constexpr (Decode::kScalesSums) {
          if (float ratio[2]; decoder.enter(rows[s], k_tile, ratio))
            scale_sums<kGroups * 4>(sums[s][0], ratio);
        }
        const auto scale = decoder.scale(stage.scales[s], rows[s], k_tile, step);
        multiply_strip(stage, sums[s],
                       [&](int word) { return decoder.operand(stage.codes[s], word, scale); });
      }
    }
  }

  template <class Operand>
  static NYBBLE_DEVICE void multiply_strip(const Stage& stage, float (&sums)[kGroups][4], Operand&& operand) {
    NYBBLE_UNROLL
    for (int word = 0; word < 4; word += 2) {
      // Two words hold four neighbouring columns in each half of the step.
      const Chunk a = operand(word);
      const Chunk b = operand(word + 1);
      NYBBLE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Chunk weights{{a.word[half * 2], a.word[half * 2 + 1], b.word[half * 2], b.word[half * 2 + 1]}};
        NYBBLE_UNROLL
        for (int g = 0; g < kGroups; ++g) {
          mma_16x8x16<T>(sums[g], weights, stage.x[g][half].word[word], stage.x[g][half].word[word + 1]);
        }
      }
    }
  }
};

template <Decoding kDecoding, SkinnyShape kShape>
std::optional<Plan> plan_skinny(const Request& request) {
  constexpr int kMostTokens = 48;              // Beyond this, reading the weights again and again never pays.
  constexpr double kChunkCycles = 0.8;         // to decode a chunk's worth of one row
  constexpr double kProductCycles = 1 / 32.0;  // to multiply one row of a tile by one token
  constexpr double kTableBytesPerCycle = 40;
  constexpr double kCrowding = 1.08;     // of L2, by more than 8 tokens that every block reads again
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
  const double memory = request.memory_cycles() * (kShape.tokens > 8 ? kCrowding : 1);
  const double edges = kBlockCycles + kTables / kTableBytesPerCycle +
                       (request.experts > 0 ? kFindExpertCycles * kPanelRows / kShape.rows() : 0);
  std::optional<Plan> best;
  request.for_each_split(kMaxMemorySplit, 32, [&](int split) {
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
