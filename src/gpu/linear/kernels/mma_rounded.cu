// y[M, N] = x[M, K] * w[N, K]^T with 8-bit activations on mma.sync: int8 from Ampere on, E4M3 from Ada on. As
// in mma.cu, the weights are the left operand.
//
// Tile     128 weight rows x 128 tokens. A wave has two strips of rows, and half of the tokens.
// Stage    One span: activations [token][128], their chunks swizzled by token, then each panel's codes, then
//          each panel's scales.
// Keeps    Each span is summed by itself, and then added to float32 sums under the weight's scale.

#include "gpu/linear/decoders/bytes.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/linear/mend.hpp"

namespace nybble::gpu {
namespace {

constexpr Decoding kDecoding = Decoding::NYBBLE_DECODING;
constexpr int kPanels = 2;
constexpr int kTokens = 128;
constexpr int kStages = 3;

constexpr int stage_bytes_of(const TileLayout& layout) {
  const int scale_tiles = layout.scale_shift == 0 ? kSpanTiles : 1;
  return kTokens * kSpanCols +
         kPanels * (kSpanTiles * layout.code_tile_bytes + scale_tiles * layout.scale_tile_bytes());
}

template <Activations kRounding, class T>
struct RoundedMmaLinear {
  using Decode = ByteDecoder<kDecoding, kRounding>;

  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kStrips = 2;
  static constexpr int kWaveTokens = kTokens / 2;
  static constexpr int kUnits = kWaveTokens / 8;
  static constexpr int kCodeTileBytes = Decode::kChunks * kChunkPlaneBytes;
  static constexpr int kCodesAt = kTokens * kSpanCols;
  static constexpr int kScalesAt = kCodesAt + kPanels * kSpanTiles * kCodeTileBytes;

  using Sums = float[kStrips][kUnits * 4];

  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);
  int stage_bytes = stage_bytes_of(p.layout);

  static constexpr bool suits(device::Target code) { return !is_turing(code); }

  /// In the tile: the first of a thread's two rows of a strip, and its wave's first token.
  static NYBBLE_DEVICE int row_of(int strip) {
    return (static_cast<int>(thread_index()) / kWaveSize % 4 * kStrips + strip) * kStripRows +
           lane_index() / 4 * 2;
  }
  static NYBBLE_DEVICE int first_token() {
    return static_cast<int>(thread_index()) / (4 * kWaveSize) * kWaveTokens;
  }

  NYBBLE_DEVICE void operator()() const {
    const Decode decoder{p, constants, shared_memory(), *p.rescaling};
    const Work work = find_own_work(p).work;
    if (work.tokens == 0) return;
    const int spans = work.multiplies ? ceil_div(p.layout.k_tiles, kSpanTiles) : 0;
    const auto stage_of = [&](int span) {
      return shared_memory() + Decode::kTableBytes + span % kStages * stage_bytes;
    };
    const auto fetch = [&](int span) {
      if (span < spans) copy_span(stage_of(span), work, span * kSpanTiles);
      commit_copies();
    };
    NYBBLE_NO_UNROLL
    for (int span = 0; span < kStages - 1; ++span) fetch(span);
    decoder.prepare(&p, 1, kThreads);

    typename Decode::RowState rows[kStrips] = {decoder.rows(p, work, work.first_row + row_of(0), 0),
                                               decoder.rows(p, work, work.first_row + row_of(1), 0)};
    Sums sums = {};
    NYBBLE_NO_UNROLL
    for (int span = 0; span < spans; ++span) {
      wait_for_copies<kStages - 2>();
      sync_block();
      fetch(span + kStages - 1);
      if (first_token() < work.tokens) multiply_span(decoder, rows, stage_of(span), span * kSpanTiles, sums);
    }
    NYBBLE_NO_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      finish(work, work.first_row + row_of(strip), sums[0]);
      NYBBLE_UNROLL
      for (int i = 0; i < kUnits * 4; ++i) sums[0][i] = sums[1][i];
    }
  }

  /// Of one panel, in a stage.
  [[nodiscard]] NYBBLE_DEVICE int panel_scale_bytes() const { return (stage_bytes - kScalesAt) / kPanels; }

  /// 1, or 0 if K ends after the span's first tile. That then stands for the second, which meets only zeros.
  [[nodiscard]] NYBBLE_DEVICE int second_tile(int k_tile) const {
    return k_tile + 1 < p.layout.k_tiles ? 1 : 0;
  }

  NYBBLE_DEVICE void copy_span(uint8_t* stage, const Work& work, int k_tile) const {
    constexpr int kPanelThreads = kThreads / kPanels;
    const int thread = static_cast<int>(thread_index());
    const int panel = thread / kPanelThreads;
    const int offset = thread % kPanelThreads * 16;
    const TileAddress from =
        at_tile<Decode>(p, p.strip_at(work.matrix, work.first_row + panel * kPanelRows), k_tile);
    NYBBLE_UNROLL
    for (int plane = 0; plane < kSpanTiles * Decode::kChunks; ++plane) {
      if (plane < Decode::kChunks || second_tile(k_tile) == 1)
        copy_async(stage + kCodesAt + panel * kSpanTiles * kCodeTileBytes + plane * kChunkPlaneBytes + offset,
                   from.codes + plane * kChunkPlaneBytes + offset);
    }
    const int scale_tiles =
        Decode::scale_tile(p, k_tile + second_tile(k_tile)) - Decode::scale_tile(p, k_tile) + 1;
    if (offset < scale_tiles * Decode::scale_tile_bytes(p))
      copy_async(stage + kScalesAt + panel * panel_scale_bytes() + offset, from.scales + offset);

    // Tokens past the item's last are left as they are: they reach only their own sums, which go nowhere.
    NYBBLE_UNROLL
    for (int token = thread / 8, i = 0; i < kTokens * 8 / kThreads; ++i, token += kThreads / 8) {
      if (token < work.tokens)
        copy_async(stage + token * kSpanCols + (thread % 8 ^ token % 8) * 16,
                   &at<uint8_t>(p.rounded.codes.data, (work.first_token + token) * p.rounded.codes.stride +
                                                          k_tile * kTileCols + thread % 8 * 16));
    }
  }

  NYBBLE_DEVICE void multiply_span(const Decode& decoder, typename Decode::RowState (&rows)[kStrips],
                                   const uint8_t* stage, int k_tile, Sums& sums) const {
    ByteOperands a[kStrips][kSpanTiles];
    RowFactors factors[kStrips];
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      const int panel = row_of(strip) / kPanelRows;
      const int row = row_of(strip) % kPanelRows;
      const uint8_t* first = stage + kScalesAt + panel * panel_scale_bytes() + Decode::scales_of_rows(p, row);
      const auto scales = decoder.enter({first, first + second_tile(k_tile) * Decode::scale_tile_bytes(p)},
                                        rows[strip], k_tile);
      factors[strip] = scales.factors;
      NYBBLE_UNROLL
      for (int tile = 0; tile < kSpanTiles; ++tile) {
        const int staged_tile = panel * kSpanTiles + tile * second_tile(k_tile);
        const uint8_t* chunk =
            stage + kCodesAt + staged_tile * kCodeTileBytes + chunk_offset(row, lane_index() % 4);
        a[strip][tile] = FetchedTile<Decode>::of(decoder, chunk, scales, tile).operands();
      }
    }
    const int token = first_token() + lane_index() % 8;
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      // Integer sums start from the bits of a float whose last place is 1, and so end as floats.
      constexpr float kStart = kRounding == Activations::kInt8 ? 0x1.8p23F : 0;
      constexpr auto kStartBits = std::bit_cast<ByteSum<kRounding>>(kStart);
      ByteSum<kRounding> span_sums[kStrips][4] = {{kStartBits, kStartBits, kStartBits, kStartBits},
                                                  {kStartBits, kStartBits, kStartBits, kStartBits}};
      NYBBLE_UNROLL
      for (int tile = 0; tile < kSpanTiles; ++tile) {
        const Chunk b = load_matrices(stage + (token + unit * 8) * kSpanCols +
                                      ((tile * 4 + lane_index() / 8) ^ token % 8) * 16);
        NYBBLE_UNROLL
        for (int i = 0; i < 2 * kStrips; ++i)
          mma_16x8x32(span_sums[i % kStrips], a[i % kStrips][tile].a[i / kStrips], b.word[i / kStrips * 2],
                      b.word[i / kStrips * 2 + 1]);
      }
      NYBBLE_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        float values[4];
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) values[i] = std::bit_cast<float>(span_sums[strip][i]) - kStart;
        add_scaled<4>(sums[strip] + unit * 4, values, factors[strip]);
      }
    }
  }

  NYBBLE_DEVICE void finish(const Work& work, int row, float* sums) const {
    const int token = first_token() + lane_index() % 4 * 2;
    NYBBLE_UNROLL
    for (int i = 0; i < kUnits * 4; ++i) {
      const int own = token + i / 4 * 8 + i % 2;
      if (work.multiplies && own < work.tokens) sums[i] *= p.rounded.scales[work.first_token + own];
    }
    const float restore = byte_restore(*p.rescaling);
    const PairEnding<T> ending(p, p, work, row, RowTerms::of(p, p, work, row, restore),
                               RowTerms::of(p, p, work, row + 1, restore));
    for_each_spoiled(ending.template store_units<kUnits>(token, sums), work, [&](int its_token, int side) {
      if (row + side < p.w.quantized.rows)
        mend<typename Decode::Tiled, true, kRounding>(p, work, its_token, row + side);
    });
  }
};

template <Activations kRounding>
std::optional<Plan> plan_rounded_mma(const Request& request) {
  constexpr double kProductsPerCycle = 1500;
  constexpr int kDecodingTokens = 48;  // Decoding a tile takes as long as multiplying it by so many.
  if (!may_round(request, kRounding) || (request.gpu.has_wgmma && !request.is_forced())) return {};
  const int shared_bytes =
      ByteDecoder<kDecoding, kRounding>::kTableBytes + kStages * stage_bytes_of(request.problem.layout);
  if (shared_bytes > request.gpu.shared_per_block) return {};
  const Schedule s = request.schedule(kPanels * kPanelRows, kTokens, 1);
  const double tile = s.tile_rows * kTileCols * (kTokens + kDecodingTokens) / kProductsPerCycle;
  const double multiplying = real(request.blocks_each(s)) * (real(request.k_tiles) * tile + kBlockCycles);
  std::optional<Plan> plan;
  keep_cheaper(plan, {.schedule = s,
                      .blocks = s.items(),
                      .shared_bytes = shared_bytes,
                      .cycles = overlapped(multiplying, request.memory_cycles()) + kLaunchCycles +
                                rounding_cycles(request)});
  return plan;
}

template <Activations kRounding>
void launch_rounded_mma(const Problem& problem, const Plan& plan, const Stream& stream) {
  with_activation_type(problem, [&]<class T>(T) {
    launch(RoundedMmaLinear<kRounding, T>{problem},
           {.blocks = plan.blocks, .shared_bytes = plan.shared_bytes}, stream);
  });
}

/// A build for Ampere holds this file for Ada too, though Ada runs Ampere's code otherwise.
bool multiplies_fp8(const Gpu& gpu) {
  return gpu.code.at_least(device::sm(89)) || (gpu.architecture == "sm_89" && !is_turing(gpu.code));
}

}  // namespace

template <Decoding>
Kernels rounded_mma_kernels() {
  Kernels rows;
  for_each_rounding<kDecoding>([&]<Activations kRounding>() {
    rows.push_back(
        {.name = family_name("mma", kRounding) + "_" + std::to_string(kTokens),
         .reads = Reads::kRounded,
         .runs_on =
             [](const Gpu& gpu) {
               return kRounding == Activations::kInt8 ? !is_turing(gpu.code) : multiplies_fp8(gpu);
             },
         .fuses = [](const Problem& p) { return p.fusion->joint.is_plain() && can_prepare_rounded(p); },
         .plan = plan_rounded_mma<kRounding>,
         .launch = launch_rounded_mma<kRounding>});
  });
  return rows;
}

template Kernels rounded_mma_kernels<kDecoding>();

}  // namespace nybble::gpu
