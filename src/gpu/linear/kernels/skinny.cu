// y[M, N] = x[M, K] * w[N, K]^T for a few tokens, on mma.sync. Memory bounds it, and a whole call lasts
// microseconds, so the path from launch to first load, and from last load to store, is kept short.
//
// Tile     kShape.rows() weight rows x kShape.tokens tokens. Every wave takes all of them, and the waves take
//          turns along K.
// Loads    Straight to registers, a batch of tiles ahead. A lane's chunk is 16 neighbouring columns of two
//          rows: one scale for each row, and 32 neighbouring bytes of each token. mma does not mind the order
//          of K as long as both operands agree.
// Needs    Activations padded with zeros to whole tiles, and code-book blocks of whole tiles.
// Keeps    Sums are float32, and waves are added in order, so reruns match bit for bit. No global memory
//          is touched before the previous kernel ends.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/ending.hpp"

namespace nybble::gpu {
namespace {

template <Decoding kDecoding, class T, SkinnyShape kShape>
struct SkinnyLinear {
  using Decode = Decoder<kDecoding, T>;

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

  NYBBLE_DEVICE void operator()() const {
    const Decode decoder{{p, shared_memory()}};
    const int wave = static_cast<int>(thread_index() / kWaveSize);
    const int waves = static_cast<int>(block_threads() / kWaveSize);
    const int row = lane_index() / 4 * 2;
    const int step = lane_index() % 4;
    release_successor();
    const auto [work, part] = find_own_work(p);
    if (work.tokens == 0) return;
    const auto tiles = TileRange<int>::of(work, p.layout.k_tiles, part, p.schedule.split);
    int k_tile = tiles.begin + wave;
    Sources sources = sources_of(work, row, step, k_tile);
    wait_for_predecessor();

    // Loads share one scoreboard, so waiting for any means waiting for all: hence two batches, not a ring.
    Stage next[kDepth];
    const auto load_batch = [&](int first) {
      NYBBLE_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (first + i * waves < tiles.end) load(next[i], decoder, sources, first + i * waves, waves);
      }
    };
    load_batch(k_tile);
    decoder.prepare(waves * kWaveSize);
    const int out_row = work.first_row + static_cast<int>(thread_index() % kRows);
    const RowTerms terms = RowTerms::of(p, work, out_row, part == 0);
    typename Decode::Rows rows[kStrips];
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
    auto* partial = &at<float>(shared_memory(), table_bytes(kDecoding));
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
    if (out_row >= p.w.quantized.rows) return;
    NYBBLE_NO_UNROLL
    for (int token = static_cast<int>(thread_index() / kRows); token < work.tokens;
         token += waves * kWaveSize / kRows) {
      const float* column = partial + token * kShape.stride() + thread_index() % kRows;
      float sum = 0;
      NYBBLE_UNROLL
      for (int w = 0; w < SkinnyShape::kMaxWaves; ++w)
        sum += w < waves ? column[w * kShape.tokens * kShape.stride()] : 0;
      store_one(p, work, part, token, out_row, sum, terms);
    }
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
      sources.x[group] =
          static_cast<const uint8_t*>(p.x.data) + (token * p.x.stride + k_tile * kTileCols + step * 16) * 2;
    }
    return sources;
  }

  /// Loads `k_tile`, and moves `from` on by `waves` tiles.
  NYBBLE_DEVICE void load(Stage& stage, const Decode& decoder, Sources& from, int k_tile, int waves) const {
    NYBBLE_UNROLL
    for (int s = 0; s < kStrips; ++s) {
      NYBBLE_UNROLL
      for (int c = 0; c < Decode::kChunks; ++c)
        stage.codes[s][c] = load_once(from.codes + s * kStripBytes + c * kChunkPlaneBytes);
      stage.scales[s] = decoder.read_step(from.scales + Decode::scale_offset(p, s * kStripRows, 0));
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
                              typename Decode::Rows (&rows)[kStrips], int k_tile, int step,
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

}  // namespace

template <Decoding kDecoding, SkinnyShape kShape>
void launch_skinny(const Problem& problem, const Launch& plan, const Stream& stream) {
  const Grid grid{.blocks = plan.blocks,
                  .shared_bytes = plan.shared_bytes,
                  .threads = plan.teams * kWaveSize,
                  .overlaps = true};
  with_activation_type(
      problem, [&]<class T>(T) { launch(SkinnyLinear<kDecoding, T, kShape>{problem}, grid, stream); });
}

template void launch_skinny<Decoding::NYBBLE_DECODING, kSkinny8>(const Problem&, const Launch&,
                                                                 const Stream&);
template void launch_skinny<Decoding::NYBBLE_DECODING, kSkinny16>(const Problem&, const Launch&,
                                                                  const Stream&);
template void launch_skinny<Decoding::NYBBLE_DECODING, kSkinny8Tall>(const Problem&, const Launch&,
                                                                     const Stream&);

}  // namespace nybble::gpu
