// The main loops of wgmma/pipeline.hpp for 16-bit activations, and for the terms of wider ones.

#include "gpu/linear/decoders/kept.hpp"
#include "gpu/linear/decoders/staged_strip.hpp"
#include "gpu/linear/wgmma/launch.hpp"

namespace nybble::gpu {
namespace {

constexpr Decoding kDecoding = Decoding::NYBBLE_DECODING;

/// Within a stage: the chunk that this lane names to StagedStrip::read_codes.
template <class Pipeline>
NYBBLE_DEVICE int named_chunk_of(const Pipeline& pipeline, int warp) {
  const int row = pipeline.row_of(warp, lane_index() % 8);
  return row / kPanelRows * Pipeline::kPanelCodeBytes + chunk_offset(row % kPanelRows, lane_index() / 8);
}

/// Weights are decoded to the activations' type, with their scales, and the tensor cores add up all of K.
struct ExactLoop {
  template <class T>
  using DecoderFor = Decoder<kDecoding, T>;

  static constexpr int kBatch = 2;  // steps

  static NYBBLE_DEVICE float restore_of(const Rescaling& rescaling) { return rescaling.restore; }

  template <int kWidth, class Pipeline, WeightDecoder Decode>
  static NYBBLE_DEVICE void multiply(const Pipeline& pipeline, const Decode& decoder,
                                     typename Decode::RowState rows, TileRange<int> tiles, int warp,
                                     Ring& ring, float* sums) {
    if constexpr (kDecoding == Decoding::kCodeBook && kWidth <= 192) {  // Wider, it has too few registers.
      if (pipeline.p.layout.block_cols == kTileCols) [[likely]]
        return look_ahead<kWidth>(pipeline, decoder, rows, tiles, warp, ring, sums);
    }
    run<kWidth>(pipeline, decoder, rows, tiles, warp, ring, sums);
  }

  /// `run` for a code book whose blocks are tiles. Its loads would outlast the wgmmas, so codes and scales
  /// are read two batches before their turn, and looked up one before.
  template <int kWidth, class Pipeline, class Decode>
  static NYBBLE_DEVICE void look_ahead(const Pipeline& pipeline, const Decode& decoder,
                                       const typename Decode::RowState& rows, TileRange<int> tiles, int warp,
                                       Ring& ring, float* sums) {
    const int row = pipeline.row_of(warp, lane_index() / 4);
    const int named_chunk = named_chunk_of(pipeline, warp);
    const int scales_at =
        pipeline.scales_at(row / kPanelRows) + row % kPanelRows * pipeline.p.layout.scale_bytes;
    Chunk codes;
    typename Decode::Staged staged;
    const auto read = [&](int tile) {
      if (tile == 0) pipeline.await(ring);
      const uint8_t* stage = pipeline.stage_at(ring.index);
      codes = load_matrices(stage + tile * Pipeline::kCodeTileBytes + named_chunk);
      staged = decoder.read_step(stage + scales_at + tile * Decode::scale_tile_bytes(pipeline.p), row, 0);
    };
    read(0);
    Chunk entries[kBatch] = {decoder.entries(&codes, 0), decoder.entries(&codes, 1)};
    auto scale = decoder.scale(staged, rows, tiles.begin, 0);
    int previous_stage = -1;
    pin<kWidth / 2>(sums);
    NYBBLE_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += Pipeline::kStageTiles) {
      const int own_stage = ring.index;
      NYBBLE_UNROLL
      for (int tile = 0; tile < Pipeline::kStageTiles; ++tile) {
        const int next_tile = first + tile + 1;
        if (tile > 0 && next_tile > tiles.end) break;
        NYBBLE_UNROLL
        for (int step = 0; step < kTileSteps; step += kBatch) {
          Chunk a[kBatch];
          NYBBLE_UNROLL
          for (int j = 0; j < kBatch; ++j) {
            a[j] = Decode::scaled(entries[j], scale);
            entries[j] = decoder.entries(&codes, (step + kBatch + j) % kTileSteps);
          }
          if (step > 0) {
            scale = decoder.scale(staged, rows, next_tile, 0);  // After the last tile, it goes unused.
          } else if (next_tile < tiles.end) {
            if (tile + 1 == Pipeline::kStageTiles) ring.advance(pipeline.stages);
            read((tile + 1) % Pipeline::kStageTiles);
          }
          start<kWidth>(pipeline, own_stage, tile, step, a, sums);
          if (tile == 0 && step == 0) pipeline.release(previous_stage);
        }
      }
      previous_stage = own_stage;
    }
    ring.advance(pipeline.stages);
    finish_wgmmas<kWidth / 2>(sums);
    pipeline.release(previous_stage);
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
    const Problem& p = pipeline.p;
    const int row = pipeline.row_of(warp, lane_index() / 4);
    const int named_chunk = named_chunk_of(pipeline, warp);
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
          start<kWidth>(pipeline, own_stage, tile, step, a, sums);
          if (tile == 0 && step == 0) pipeline.release(previous_stage);
        }
      }
      previous_stage = own_stage;
    }
    ring.advance(pipeline.stages);
    finish_wgmmas<kSums>(sums);
    pipeline.release(previous_stage);
    if constexpr (Decode::kScalesSums) scale_sums<kSums>(sums, rows.scale);
  }
};

/// For a problem that `keeps_weights`. Each tile is summed by itself, and then added under its scale. While
/// one warpgroup adds, the other has the tensor cores.
struct KeptLoop {
  template <std::same_as<BFloat16> T>
  using DecoderFor = KeptDecoder<kDecoding>;

  static NYBBLE_DEVICE float restore_of(const Rescaling& rescaling) { return rescaling.restore; }

  template <int kWidth, class Pipeline, class Decode>
  static NYBBLE_DEVICE void multiply(const Pipeline& pipeline, const Decode& decoder,
                                     typename Decode::RowState rows, TileRange<int> tiles, int warp,
                                     Ring& ring, float* sums) {
    constexpr int kSums = kWidth / 2;
    const Problem& p = pipeline.p;
    const int row = pipeline.row_of(warp, lane_index() / 4);
    const int named_chunk = named_chunk_of(pipeline, warp);
    const int scales_at = pipeline.scales_at(row / kPanelRows) + Decode::scale_offset(p, row % kPanelRows, 0);
    NYBBLE_NO_UNROLL
    for (int first = tiles.begin; first < tiles.end; first += Pipeline::kStageTiles) {
      const uint8_t* stage = pipeline.stage_at(ring.index);
      pipeline.await(ring);
      NYBBLE_NO_UNROLL
      for (int tile = 0; tile < lesser(Pipeline::kStageTiles, tiles.end - first); ++tile) {
        StagedStrip<Decode> strip;
        strip.read_codes(stage + tile * Pipeline::kCodeTileBytes + named_chunk, kChunkPlaneBytes);
        const int scale_tile = Decode::scale_tile(p, first + tile) - Decode::scale_tile(p, first);
        const auto staged = decoder.read_step(stage + scales_at + scale_tile * Decode::scale_tile_bytes(p),
                                              row % kPanelRows, 0);
        const uint32_t x = wgmma_start(stage + pipeline.x_at) + tile * Pipeline::kBoxBytes / kWgmmaStartUnit;
        float tile_sums[kSums];
        // The smallest terms go first, while the sums can still feel them.
        NYBBLE_UNROLL
        for (int term = Decode::kTerms - 1; term >= 0; --term) {
          Chunk a[kTileSteps];
          NYBBLE_UNROLL
          for (int step = 0; step < kTileSteps; ++step)
            a[step] = decoder.term(strip.words, step, staged, term);
          wgmma_fence();
          NYBBLE_UNROLL
          for (int step = 0; step < kTileSteps; ++step) {
            if (step == 0 && term == Decode::kTerms - 1)
              wgmma<BFloat16, kWidth, false, false>(tile_sums, a[step], x);
            else
              wgmma<BFloat16, kWidth>(tile_sums, a[step], x + step * kWgmmaStep);
          }
          wgmma_commit();
          wgmma_wait<1>();
        }
        float scale[2];
        decoder.values(staged, rows, first + tile, 0, scale);
        finish_wgmmas<kSums>(tile_sums);
        add_scaled<kSums>(sums, tile_sums, scale);
      }
      pipeline.release(ring.index);
      ring.advance(pipeline.stages);
    }
  }
};

/// If the weight is one that ExactLoop rounds, the row keeps it in tiles of `kKeptTokens`, which leave
/// registers for a second set of sums.
template <int kTokens, int kKeptTokens = 0>
Kernel row_for() {
  Kernel row = wgmma_row<ExactLoop, WgmmaShape{kTokens}>();
  if constexpr (kKeptTokens > 0 && Decoder<kDecoding, BFloat16>::kHasEntries) {
    static const Kernel usual = row;
    static const Kernel kept = wgmma_row<KeptLoop, WgmmaShape{kKeptTokens}>();
    row.can_keep_weights = [](const Problem& p) { return p.layout.blocks_per_tile == 1; };
    row.plan = [](const Request& request) {
      return (request.problem.keeps_weights ? kept : usual).plan(request);
    };
    row.launch = [](const Problem& p, const Plan& plan, const Stream& stream) {
      (p.keeps_weights ? kept : usual).launch(p, plan, stream);
    };
  }
  return row;
}

}  // namespace

template <Decoding>
Kernels wgmma_kernels() {
  return {row_for<16>(),  row_for<32>(),       row_for<64, 48>(),
          row_for<128>(), row_for<192, 144>(), row_for<256>()};
}

template Kernels wgmma_kernels<kDecoding>();

}  // namespace nybble::gpu
