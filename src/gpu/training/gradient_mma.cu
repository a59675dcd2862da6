// dx[M, K] = dy[M, N] * w[N, K] for each expert, on mma.sync, from the tiles that the forward pass reads. It
// is computed transposed, so that the weights, decoded in registers, are the left operand.
//
// Tile     256 of the weight's columns x 128 tokens. A wave has two steps of one tile of codes: 32 columns.
// Stage    One panel, which is 64 terms of each sum: gradients [token][64], their chunks swizzled by token,
//          then each row's factor, and each tile's codes and scales.
// Turning  A decoder gives pairs of neighbouring columns, but this sum needs pairs of neighbouring rows. A
// word
//          of codes holds both, so no lane needs another's:
//
//                        columns c, c+1   c+8, c+9           c    c+1   c+8   c+9
//              row r       [ pair 0 ]    [ pair 2 ]   ->   [   ] [   ] [   ] [   ]   rows r and r+1
//              row r+1     [ pair 1 ]    [ pair 3 ]        first mma   second mma
//
//          On the way each weight is multiplied by its row's factor, since the scales that the forward pass
//          applies to its sums differ among these terms. It then has its true size, as `dequantize` gives it.
// Needs    Gradients in aligned chunks, and results in aligned pairs.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/packed/tiles.hpp"
#include "gpu/training/input_gradient.hpp"

namespace nybble::gpu {
namespace {

template <Decoding kDecoding, class T>
struct MmaGradient {
  using Decode = Decoder<kDecoding, T>;
  static_assert(WeightDecoder<Decode>);

  static constexpr int kTiles = 4;
  static constexpr int kTokens = 128;
  static constexpr int kTileThreads = 2 * kWaveSize;
  static constexpr int kThreads = kTiles * kTileThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static_assert(kTileThreads == kPanelRows, "a thread finds one factor in each stage");

  static constexpr int kTokenBytes = kPanelRows * 2;
  static constexpr int kCodeTileBytes = Decode::kChunks * kChunkPlaneBytes;
  static constexpr int kFactorsAt = kTokens * kTokenBytes;
  static constexpr int kCodesAt = kFactorsAt + kThreads * sizeof(float);
  static constexpr int kScalesAt = kCodesAt + kTiles * kCodeTileBytes;

  /// For each of a wave's two matrix instructions, four sums of each eight tokens.
  using Sums = float[2][kTokens / 2];

  Problem p;
  typename Decode::Constants constants = Decode::constants_for(p);
  int stage_bytes = kScalesAt + kTiles * p.layout.scale_tile_bytes();
  int stages = 3;  ///< Or 2, where shared memory is short, or 1 without asynchronous copies.

  [[nodiscard]] int shared_bytes() const { return Decode::kTableBytes + stages * stage_bytes; }

  /// Which codes a thread decodes.
  struct Place {
    int tile;    ///< In the stage.
    int k_tile;  ///< In the weight. A wave past the last tile multiplies that one again, and stores nothing.
    int step;    ///< A wave's two are not neighbours, which would share banks.
    int word;
  };

  static constexpr bool suits(device::Target code) { return tensor_cores_take<T>(code); }

  NYBBLE_DEVICE void operator()() const {
    Decode decoder{{p, constants, shared_memory()}};
    const Rescaling rescaling = *p.rescaling;
    const Work work = find_own_work(p).work;
    if (work.tokens == 0 || !is_finite(rescaling.restore)) return;
    const int thread = static_cast<int>(thread_index());
    const int tile = thread / kTileThreads;
    const Place place{tile, lesser(work.first_row / kTileCols + tile, p.layout.k_tiles - 1),
                      thread / kWaveSize % 2 + lane_index() / 16 * 2, lane_index() / 4 % 4};
    const int panels = work.multiplies ? p.layout.panels : 0;

    const auto memory_of = [&](int stage) {
      return shared_memory() + Decode::kTableBytes + stage * stage_bytes;
    };
    const auto fetch = [&](int stage, int panel) {
      if (panel < panels) copy_panel(memory_of(stage), work, place, panel);
      commit_copies();
    };
    NYBBLE_NO_UNROLL
    for (int stage = 0; stage < stages - 1; ++stage) fetch(stage, stage);
    decoder.rescaling = rescaling;
    decoder.prepare(&p, 1, kThreads);

    Sums sums = {};
    float scale = row_scale(work, place, 0);
    for (int panel = 0, stage = 0, spare = stages - 1; panel < panels; ++panel) {
      uint8_t* memory = memory_of(stage);
      if (!copies_are_async()) {
        sync_block();
        fetch(stage, panel);
      }
      at<float>(memory, kFactorsAt + thread * 4) = factor_of(scale, rescaling.restore);
      stages == 2 ? wait_for_copies<0>() : wait_for_copies<1>();
      sync_block();
      if (copies_are_async()) fetch(spare, panel + stages - 1);
      scale = row_scale(work, place, panel + 1);  // A stage early, so that nothing waits for it.
      // An expert's last tile often has only a few tokens.
      if (work.tokens <= kTokens / 4)
        multiply_panel<kTokens / 4>(decoder, memory, work, place, panel, sums);
      else if (work.tokens <= kTokens / 2)
        multiply_panel<kTokens / 2>(decoder, memory, work, place, panel, sums);
      else
        multiply_panel<kTokens>(decoder, memory, work, place, panel, sums);
      spare = stage;
      stage = stage + 1 == stages ? 0 : stage + 1;
    }
    store(work, place, sums);
  }

  /// The scale that the decoder leaves out, of this thread's row in a panel.
  [[nodiscard]] NYBBLE_DEVICE float row_scale(const Work& work, const Place& place, int panel) const {
    const QuantizedView& q = p.w.quantized;
    const auto rows = static_cast<uint32_t>(q.rows);
    const uint32_t row = panel * kPanelRows + thread_index() % kPanelRows;
    if (row >= rows) return 1;
    if constexpr (Decode::kScalesSums)
      return q.scale<Fp8>(narrow_scale_index<Fp8>(q, work.matrix, row, place.k_tile * kTileCols));
    if (p.notes != nullptr) return RowNote::factor_of(p.notes[work.matrix * rows + row]);
    if (q.global.data == nullptr) return 1;
    const auto each = static_cast<uint32_t>(q.global.rows_each);
    return q.global.data[each == 0 ? 0 : (work.matrix * rows + row) / each];
  }

  [[nodiscard]] NYBBLE_DEVICE float factor_of(float scale, float restore) const {
    return p.w.quantized.global.divides ? divide_roughly(restore, scale) : restore * scale;
  }

  /// Two waves copy their own tile; the block shares the copying of gradients.
  NYBBLE_DEVICE void copy_panel(uint8_t* stage, const Work& work, const Place& place, int panel) const {
    const int thread = static_cast<int>(thread_index());
    const int own = thread % kTileThreads * 16;
    const int64_t in_all = int64_t{work.matrix} * p.layout.panels + panel;
    const uint8_t* codes = p.w.tiles + p.layout.code_offset(in_all, place.k_tile) + own;
    NYBBLE_UNROLL
    for (int ahead = 0; ahead < kCodeTileBytes; ahead += kTileThreads * 16)
      copy_async(stage + kCodesAt + place.tile * kCodeTileBytes + own + ahead, codes + ahead);
    if (const int bytes = Decode::scale_tile_bytes(p); own < bytes) {
      copy_async(stage + kScalesAt + place.tile * bytes + own,
                 p.w.tiles + p.layout.scale_offset(in_all, place.k_tile) + own);
    }

    const int token = thread / 8;
    const int row = panel * kPanelRows + thread % 8 * 8;
    const auto* dy = static_cast<const uint16_t*>(p.x.values.data);
    NYBBLE_UNROLL
    for (int ahead = 0; ahead < kTokens; ahead += kThreads / 8) {
      const bool exists = token + ahead < work.tokens && row < p.w.quantized.rows;
      copy_async_or_zero(stage + (token + ahead) * kTokenBytes + (thread % 8 ^ token % 8) * 16,
                         exists ? dy + (work.first_token + token + ahead) * p.x.values.stride + row : dy,
                         exists);
    }
  }

  /// Fills words `2 * side` and the next of both left operands, from the panel's `row` and the next.
  NYBBLE_DEVICE void decode_turned(const Decode& decoder, const uint8_t* stage, const Work& work,
                                   const Place& place, int panel, int row, int side, Chunk (&a)[2]) const {
    Chunk codes[Decode::kChunks] = {};
    NYBBLE_UNROLL
    for (int plane = 0; plane < Decode::kChunks; ++plane) {
      codes[plane].word[0] =
          at<uint32_t>(stage + kCodesAt + place.tile * kCodeTileBytes + plane * kChunkPlaneBytes,
                       chunk_offset(row, place.step) + place.word * 4);
    }
    typename Decode::Scale scale{};
    if constexpr (!Decode::kScalesSums) {
      const uint8_t* scales = stage + kScalesAt + place.tile * Decode::scale_tile_bytes(p);
      scale = decoder.scale(
          decoder.read_step(scales + Decode::scale_offset(p, row, place.step), row, place.step),
          decoder.rows(p, work, panel * kPanelRows + row, place.k_tile), place.k_tile, place.step);
    }
    const Chunk pairs = decoder.operand(codes, 0, scale);
    struct alignas(8) Factors {
      float first, second;
    };
    const auto factors = at<Factors>(stage, kFactorsAt + (place.tile * kPanelRows + row) * 4);
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto column = static_cast<Half>(i % 2);
      a[i / 2].word[2 * side + i % 2] =
          round_pair<T>(widen<T>(pairs.word[i / 2 * 2], column) * factors.first,
                        widen<T>(pairs.word[i / 2 * 2 + 1], column) * factors.second);
    }
  }

  template <int kSomeTokens>
  NYBBLE_DEVICE void multiply_panel(const Decode& decoder, const uint8_t* stage, const Work& work,
                                    const Place& place, int panel, Sums& sums) const {
    const int lane = lane_index();
    const int token = lane / 16 * 8 + lane % 8;
    NYBBLE_UNROLL
    for (int strip = 0; strip < kPanelRows / kStripRows; ++strip) {
      Chunk a[2];
      NYBBLE_UNROLL
      for (int side = 0; side < 2; ++side)
        decode_turned(decoder, stage, work, place, panel, strip * kStripRows + side * 8 + lane % 4 * 2, side,
                      a);
      const uint8_t* dy = stage + token * kTokenBytes + ((strip * 2 + lane / 8 % 2) ^ token % 8) * 16;
      NYBBLE_UNROLL
      for (int ahead = 0; ahead < kSomeTokens; ahead += 16) {
        const Chunk b = load_matrices(dy + ahead * kTokenBytes);
        NYBBLE_UNROLL
        for (int i = 0; i < 2; ++i) {
          mma_16x8x16<T>(sums[i] + ahead / 2, a[i], b.word[0], b.word[1]);
          mma_16x8x16<T>(sums[i] + ahead / 2 + 4, a[i], b.word[2], b.word[3]);
        }
      }
    }
  }

  NYBBLE_DEVICE void store(const Work& work, const Place& place, const Sums& sums) const {
    const int token = lane_index() % 4 * 2;
    const int col = work.first_row + place.tile * kTileCols + place.step * 16 + place.word * 2;
    const Rows& dx = p.ending.y;
    NYBBLE_UNROLL
    for (int t = 0; t < kTokens / 4; ++t) {
      const int own = token + t / 2 * 8 + t % 2;
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float* sum = sums[i] + t / 2 * 4 + t % 2;
        if (own < work.tokens && col + i * 8 < p.w.quantized.cols) {
          at<uint32_t>(dx.data, ((work.first_token + own) * dx.stride + col + i * 8) * 2) =
              round_pair<T>(sum[0] + work.fill, sum[2] + work.fill);
        }
      }
    }
  }
};

template <Decoding kDecoding>
void launch_gradient(const Problem& p, const Stream& stream) {
  with_activation_type(p, [&]<class T>(T) {
    using Kernel = MmaGradient<kDecoding, T>;
    Kernel kernel{p};
    kernel.p.schedule = gradient_schedule(p, Kernel::kTiles * kTileCols, Kernel::kTokens);
    if (kernel.shared_bytes() > stream.gpu().shared_per_block) kernel.stages = 2;
    if (!has_async_copies(stream.gpu().code)) kernel.stages = 1;
    launch(kernel, {kernel.p.schedule.items(), kernel.shared_bytes()}, stream);
  });
}

}  // namespace

void gradient_on_tensor_cores(const Problem& p, const Stream& stream) {
  static const auto launchers =
      for_each_decoding([&]<Decoding kDecoding>() { return &launch_gradient<kDecoding>; });
  launchers.at(static_cast<size_t>(decoding_of(p.w.quantized).value()))(p, stream);
}

}  // namespace nybble::gpu
