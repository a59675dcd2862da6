// The main loops of wgmma/pipeline.hpp for 16-bit activations, and for the terms of wider ones.

#include "gpu/linear/decoders/kept.hpp"
#include "gpu/linear/decoders/staged_strip.hpp"
#include "gpu/linear/wgmma/apart_loop.hpp"
#include "gpu/linear/wgmma/launch.hpp"

namespace nybble::gpu {
namespace {

constexpr Decoding kDecoding = Decoding::NYBBLE_DECODING;

/// Weights are decoded to the activations' type, with their scales, and the tensor cores add up all of K.
struct ExactLoop {
  template <class T>
  using DecoderFor = Decoder<kDecoding, T>;

  static constexpr int kBatch = 2;  // steps

  static NYBBLE_DEVICE float restore_of(const Rescaling& rescaling) { return rescaling.restore; }

  /// Takes ApartLoop if that suits a row's one or two scales in a tile, and otherwise `run`.
  template <int kWidth, int kBlocks = 1, class Pipeline, WeightDecoder Decode>
  static NYBBLE_DEVICE void multiply(const Pipeline& pipeline, const Decode& decoder,
                                     typename Decode::RowState rows, TileRange<int> tiles, int warp,
                                     Ring& ring, float* sums) {
    if constexpr (Pipeline::kOwnShape.sums_apart(kDecoding, kWidth, kBlocks)) {
      if (Decode::kTerms > 1 || pipeline.p.scales_in_tile() == kBlocks)
        return ApartLoop<kWidth, kBlocks, Pipeline, Decode>(pipeline, decoder, warp)
            .run(rows, tiles, ring, sums);
    }
    if constexpr (kBlocks == 1)
      multiply<kWidth, 2>(pipeline, decoder, rows, tiles, warp, ring, sums);
    else
      run<kWidth>(pipeline, decoder, rows, tiles, warp, ring, sums);
  }

  /// A batch, from that step of a stage's tile. It returns once the batch before has finished.
  template <int kWidth, class Pipeline>
  static NYBBLE_DEVICE void start(const Pipeline& pipeline, int stage, int tile, int step, const Chunk* a,
                                  float* sums) {
    const uint32_t x =
        wgmma_start(pipeline.stage_at(stage) + pipeline.x_at) + tile * Pipeline::kBoxBytes / kWgmmaStartUnit;
    wgmma_fence();
    NYBBLE_UNROLL
    for (int j = 0; j < kBatch; ++j)
      wgmma<typename Pipeline::Narrow, kWidth>(sums, a[j], x + (step + j) * kWgmmaStep);
    wgmma_commit();
    wgmma_wait<1>();
  }

  /// One batch of steps is decoded while the one before is multiplied. A tile's last batch is under way while
  /// the next tile's codes are read.
  template <int kWidth, class Pipeline, class Decode>
  static NYBBLE_DEVICE void run(const Pipeline& pipeline, const Decode& decoder,
                                typename Decode::RowState rows, TileRange<int> tiles, int warp, Ring& ring,
                                float* sums) {
    constexpr int kSums = kWidth / 2;
    constexpr bool kHasXBlocks = Pipeline::kOwnShape.has_x_blocks;
    const Problem& p = pipeline.p;
    const int row = pipeline.row_of(warp, lane_index() / 4);
    const int named_chunk = pipeline.named_chunk_of(warp);
    StagedStrip<Decode> strip{};
    const auto read_codes = [&](int tile) {
      if (tile == 0) pipeline.await(ring);
      strip.read_codes(pipeline.stage_at(ring.index) + tile * Pipeline::kCodeTileBytes + named_chunk,
                       kChunkPlaneBytes);
    };
    read_codes(0);
    int previous_stage = -1;
    pin<kSums>(sums);
    NYBBLE_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += Pipeline::kStageTiles) {
      const int own_stage = ring.index;
      const uint8_t* stage = pipeline.stage_at(own_stage);
      NYBBLE_UNROLL
      for (int tile = 0; tile < Pipeline::kStageTiles; ++tile) {
        const int k_tile = first + tile;
        if (tile > 0 && k_tile >= tiles.end) break;
        const uint8_t* scales = stage + pipeline.scales_at(row / kPanelRows);
        if (k_tile == tiles.begin || Decode::scale_tile(p, k_tile) != Decode::scale_tile(p, k_tile - 1)) {
          // Long blocks keep their scales for several tiles.
          const int scale_tile = Decode::scale_tile(p, k_tile) - Decode::scale_tile(p, k_tile - tile);
          decoder.tile_scales(scales + scale_tile * Decode::scale_tile_bytes(p), row % kPanelRows, rows,
                              k_tile, strip.scales);
        }
        NYBBLE_UNROLL
        for (int step = 0; step < kTileSteps; step += kBatch) {
          Chunk a[kBatch];
          NYBBLE_UNROLL
          for (int j = 0; j < kBatch; ++j) a[j] = strip.operand(decoder, step + j);
          if (step + kBatch == kTileSteps && k_tile + 1 < tiles.end) {
            if (tile + 1 == Pipeline::kStageTiles) ring.advance(pipeline.stages);
            read_codes((tile + 1) % Pipeline::kStageTiles);
          }
          if constexpr (Decode::kScalesSums) {
            if (float ratio[2]; decoder.advance(rows, k_tile, ratio, step / kBatch)) {
              finish_wgmmas<kSums>(sums);
              scale_sums<kSums>(sums, ratio);
              pin<kSums>(sums);
            }
          }
          if (kHasXBlocks && step == 0 && previous_stage >= 0 && pipeline.ends_x_block(k_tile - 1)) {
            finish_wgmmas<kSums>(sums);
            scale_tokens<kSums>(sums, pipeline.factors_at(previous_stage));
            pin<kSums>(sums);
          }
          start<kWidth>(pipeline, own_stage, tile, step, a, sums);
          if (tile == 0 && step == 0) pipeline.release(previous_stage);
        }
      }
      previous_stage = own_stage;
    }
    ring.advance(pipeline.stages);
    finish_wgmmas<kSums>(sums);
    if constexpr (kHasXBlocks) scale_tokens<kSums>(sums, pipeline.factors_at(previous_stage));
    pipeline.release(previous_stage);
    if constexpr (Decode::kScalesSums) scale_sums<kSums>(sums, rows.scale);
  }

  /// `factors` lie as InputBlocks::place_of says.
  template <int kSums>
  static NYBBLE_DEVICE void scale_tokens(float* sums, const uint8_t* factors) {
    NYBBLE_UNROLL
    for (int run = 0; run < kSums / 8; ++run) {
      const FourSums four =
          at<FourSums>(factors, (run * InputBlocks::kRun + lane_index() % 4 * 4) * sizeof(float));
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i) sums[run * 8 + i] *= four.sum[i / 4 * 2 + i % 2];
    }
  }
};

/// For blocks and terms, which are always bfloat16.
template <class Decode>
struct Bf16Loop : ExactLoop {
  template <std::same_as<BFloat16> T>
  using DecoderFor = Decode;
};

/// Has `row` leave the problems that `kApplies` to, to another kernel. It does so once for each row.
template <bool (*kApplies)(const Problem&), class Loop, WgmmaShape kShape>
void hand_on(Kernel& row) {
  static const Kernel usual = row;
  static const Kernel other = wgmma_row<Loop, kShape>();
  row.plan = [](const Request& request) { return (kApplies(request.problem) ? other : usual).plan(request); };
  row.launch = [](const Problem& p, const Plan& plan, const Stream& stream) {
    (kApplies(p) ? other : usual).launch(p, plan, stream);
  };
}

[[maybe_unused]] bool keeps_weights(const Problem& p) { return p.keeps_weights; }
bool has_x_blocks(const Problem& p) { return p.x_blocks.exist(); }

/// If the weight is one that ExactLoop rounds, the row keeps it in tiles of `kKeptTokens`.
template <int kTokens, int kKeptTokens = 0>
Kernel row_for() {
  using Usual = Decoder<kDecoding, BFloat16>;
  constexpr WgmmaShape kShape{.tokens = kTokens, .has_tables = Usual::kTableBytes > 0};
  Kernel row = wgmma_row<ExactLoop, kShape>();
  if constexpr (kDecoding == Decoding::kCodeBook) {
    if constexpr (kKeptTokens >= 48) {
      // This leaves registers for the second set of sums.
      hand_on<keeps_weights, Bf16Loop<KeptBookDecoder>,
              WgmmaShape{.tokens = lesser(kKeptTokens, 144), .has_tables = true}>(row);
      row.can_keep_weights = [](const Problem& p) { return p.layout.blocks_per_tile == 1; };
    }
  } else if constexpr (kKeptTokens > 0 && Usual::kHasEntries) {
    hand_on<keeps_weights, Bf16Loop<KeptIntegerDecoder<Usual>>, WgmmaShape{kKeptTokens}>(row);
    row.can_keep_weights = [](const Problem&) { return true; };
  }
  if constexpr (kTokens == 256) {  // With fewer tokens, a second term costs little.
    hand_on<has_x_blocks, Bf16Loop<Usual>, WgmmaShape{.tokens = kTokens, .has_x_blocks = true}>(row);
    row.takes_x_blocks = true;
  }
  return row;
}

}  // namespace

template <Decoding>
Kernels wgmma_kernels() {
  return {row_for<16>(),  row_for<32, 32>(),   row_for<64, 48>(),
          row_for<128>(), row_for<192, 192>(), row_for<256>()};
}

template Kernels wgmma_kernels<kDecoding>();

}  // namespace nybble::gpu
