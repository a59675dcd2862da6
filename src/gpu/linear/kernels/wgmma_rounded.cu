// The main loops of wgmma/pipeline.hpp for 8-bit activations. A stage is one span.

#include "gpu/linear/decoders/bytes.hpp"
#include "gpu/linear/wgmma/carried_sums.hpp"
#include "gpu/linear/wgmma/launch.hpp"

namespace nybble::gpu {
namespace {

constexpr Decoding kDecoding = Decoding::NYBBLE_DECODING;

/// Walks over an item's spans, and finds a thread's chunks and scales in their stages.
template <class Pipeline>
class SpanReader {
 public:
  using Decode = typename Pipeline::Decode;

  /// Waits for the first span.
  NYBBLE_DEVICE SpanReader(const Pipeline& pipeline, const Decode& decoder, typename Decode::RowState rows,
                           int warp, TileRange<int> tiles, Ring& ring)
      : pipeline_(pipeline),
        decoder_(decoder),
        rows_(rows),
        ring_(ring),
        k_tile_(tiles.begin),
        end_(tiles.end) {
    const int row = pipeline.row_of(warp, lane_index() / 4);
    chunk_at_ =
        row / kPanelRows * Pipeline::kPanelCodeBytes + chunk_offset(row % kPanelRows, lane_index() % 4);
    scales_at_ = pipeline.scales_at(row / kPanelRows) + Decode::scales_of_rows(pipeline.p, row % kPanelRows);
    enter(ring, k_tile_, true);
  }

  /// Waits for the next span. After the last it stays there: decoding that one again is cheaper than a
  /// branch.
  NYBBLE_DEVICE void advance(bool reads_scales = true) {
    const Ring last = ring_;
    ring_.advance(pipeline_.stages);
    k_tile_ += kSpanTiles;
    enter({has_span() ? ring_.index : last.index, has_span() ? ring_.parity : last.parity},
          has_span() ? k_tile_ : k_tile_ - kSpanTiles, reads_scales);
  }

  [[nodiscard]] NYBBLE_DEVICE bool has_span() const { return k_tile_ < end_; }
  [[nodiscard]] NYBBLE_DEVICE int k_tile() const { return k_tile_; }
  [[nodiscard]] NYBBLE_DEVICE int stage() const { return stage_; }
  [[nodiscard]] NYBBLE_DEVICE RowFactors factors() const { return scales_.factors; }

  [[nodiscard]] NYBBLE_DEVICE uint32_t activations() const {
    return wgmma_start(pipeline_.stage_at(stage_) + pipeline_.x_at);
  }

  [[nodiscard]] NYBBLE_DEVICE FetchedTile<Decode> fetch(int tile) const {
    const uint8_t* chunk = pipeline_.stage_at(stage_) + tile * Pipeline::kCodeTileBytes + chunk_at_;
    return FetchedTile<Decode>::of(decoder_, chunk, scales_, tile);
  }

 private:
  NYBBLE_DEVICE void enter(Ring place, int k_tile, bool reads_scales) {
    pipeline_.await(place);
    stage_ = place.index;
    const uint8_t* scales = pipeline_.stage_at(stage_) + scales_at_;
    if (reads_scales)
      scales_ = decoder_.enter({scales, scales + Decode::scale_tile_bytes(pipeline_.p)}, rows_, k_tile);
  }

  const Pipeline& pipeline_;
  const Decode& decoder_;
  typename Decode::RowState rows_;
  Ring& ring_;
  int k_tile_;
  int end_;
  int stage_;
  int chunk_at_;  ///< Within a stage, as is the next.
  int scales_at_;
  typename Decode::SpanScales scales_{};
};

template <Activations kRounding, Scaling kScaling>
struct RoundedLoop {
  template <class T>
  using DecoderFor = ByteDecoder<kDecoding, kRounding>;
  using Sum = ByteSum<kRounding>;

  static NYBBLE_DEVICE float restore_of(const Rescaling& rescaling) { return byte_restore(rescaling); }

  /// One tile's two instructions. Unless `kAdds`, they overwrite the sums.
  template <int kTokens, bool kAdds>
  static NYBBLE_DEVICE void start(Sum* sums, const ByteOperands& operands, uint32_t x, int tile) {
    wgmma_fence();
    wgmma_bytes<kTokens, kAdds>(sums, operands.a[0], x + tile * 2 * kWgmmaStep);
    wgmma_bytes<kTokens, true>(sums, operands.a[1], x + (tile * 2 + 1) * kWgmmaStep);
    wgmma_commit();
  }

  template <int kWidth, class Pipeline, class Decode>
  static NYBBLE_DEVICE void multiply(const Pipeline& pipeline, const Decode& decoder,
                                     typename Decode::RowState rows, TileRange<int> tiles, int warp,
                                     Ring& ring, float* sums) {
    SpanReader<Pipeline> reader(pipeline, decoder, rows, warp, tiles, ring);
    if constexpr (kScaling == Scaling::kOnce)
      scale_once<kWidth>(pipeline, reader, tiles.end, warp, sums);
    else if constexpr (kWidth <= 128)
      scale_each_span<kWidth>(pipeline, reader, sums);
    else
      scale_half_spans<kWidth / 2>(pipeline, reader, sums);
  }

  /// Each span is summed by itself while the next is decoded, and then added to float32 sums under its scale.
  /// While one warpgroup adds, the other has the tensor cores.
  template <int kWidth, class Pipeline>
  static NYBBLE_DEVICE void scale_each_span(const Pipeline& pipeline, SpanReader<Pipeline>& reader,
                                            float* sums) {
    using Operands = std::array<ByteOperands, kSpanTiles>;
    const auto decode = [&](Operands& operands) {
      operands = {reader.fetch(0).operands(), reader.fetch(1).operands()};
      for (ByteOperands& tile : operands) settle(tile);
    };
    const auto take_span = [&](const Operands& own, Operands& next) {
      const int stage = reader.stage();
      const RowFactors factors = reader.factors();
      Sum span_sums[kWidth / 2];
      start<kWidth, false>(span_sums, own[0], reader.activations(), 0);
      start<kWidth, true>(span_sums, own[1], reader.activations(), 1);
      reader.advance();
      decode(next);
      finish_wgmmas<kWidth / 2>(span_sums);
      pipeline.release(stage);
      add_scaled<kWidth / 2>(sums, span_sums, factors);
      pin<kWidth / 2>(sums);
      return reader.has_span();
    };
    // The two take turns: a copy from one to the other would make the compiler serialize the wgmmas.
    Operands even, odd;
    decode(even);
    NYBBLE_NO_UNROLL
    while (take_span(even, odd) && take_span(odd, even)) {
    }
  }

  /// The same for wider items. Registers hold a span's sums for only half of their tokens, so they take two
  /// passes over the same operands.
  template <int kPass, class Pipeline>
  static NYBBLE_DEVICE void scale_half_spans(const Pipeline& pipeline, SpanReader<Pipeline>& reader,
                                             float* sums) {
    constexpr int kSums = kPass / 2;
    ByteOperands first = reader.fetch(0).operands();
    NYBBLE_NO_UNROLL
    do {
      const int stage = reader.stage();
      const RowFactors factors = reader.factors();
      const uint32_t x = reader.activations();
      Sum span_sums[2][kSums];  // The second pass's take the registers of the first's.
      start<kPass, false>(span_sums[0], first, x, 0);
      const ByteOperands second = reader.fetch(1).operands();
      start<kPass, true>(span_sums[0], second, x, 1);
      finish_wgmmas<kSums>(span_sums[0]);
      add_scaled<kSums>(sums, span_sums[0], factors);
      pin<kSums>(sums);
      start<kPass, false>(span_sums[1], first, x + kPass * kBoxRowBytes / kWgmmaStartUnit, 0);
      start<kPass, true>(span_sums[1], second, x + kPass * kBoxRowBytes / kWgmmaStartUnit, 1);
      reader.advance();
      wgmma_wait<1>();
      first = reader.fetch(0).operands();
      settle(first);
      finish_wgmmas<kSums>(span_sums[1]);
      pipeline.release(stage);
      add_scaled<kSums>(sums + kSums, span_sums[1], factors);
      pin<kSums>(sums + kSums);
    } while (reader.has_span());
  }

  /// Integer sums are exact, and stay in the tensor cores. Float sums are carried out by the two warpgroups
  /// in turn. Each tile is fetched a step before it is decoded, so that one warpgroup alone keeps the cores
  /// busy.
  template <int kWidth, class Pipeline>
  static NYBBLE_DEVICE void scale_once(const Pipeline& pipeline, SpanReader<Pipeline>& reader, int end,
                                       int warp, float* sums) {
    constexpr bool kCarries = std::is_same_v<Sum, float>;
    constexpr bool kScalesEnterWithCodes = Pipeline::Decode::kScaling == Scaling::kOnce;
    Sum totals[kWidth / 2] = {};
    CarriedSums<Pipeline::kOwnShape, kWidth, !Pipeline::kMovesRegisters> carried;
    constexpr int kSliceTiles = kRunTiles / carried.kSlices;
    ByteOperands first = reader.fetch(0).operands();
    int stop = reader.k_tile() + (warp < 4 ? kSliceTiles : kSliceTiles / 2);
    NYBBLE_NO_UNROLL
    for (uint32_t slice = 0;; ++slice, stop += kSliceTiles) {
      stop = kCarries ? lesser(stop, end) : end;
      int previous_stage = -1;
      pin<kWidth / 2>(totals);
      NYBBLE_NO_UNROLL
      do {
        const uint32_t x = reader.activations();
        const auto second = reader.fetch(1);
        start<kWidth, true>(totals, first, x, 0);
        wgmma_wait<1>();
        pipeline.release(std::exchange(previous_stage, reader.stage()));
        reader.advance(kScalesEnterWithCodes);
        const auto next = reader.fetch(0);
        start<kWidth, true>(totals, second.operands(), x, 1);
        wgmma_wait<1>();
        first = next.operands();  // Before any carry, which must wait for the tensor cores anyway.
        settle(first);
      } while (reader.k_tile() < stop);
      finish_wgmmas<kWidth / 2>(totals);
      pipeline.release(previous_stage);
      if (!reader.has_span()) break;
      if constexpr (kCarries) carried.take_from(totals, static_cast<int>(slice % carried.kSlices));
    }
    if constexpr (kCarries) carried.give_back(totals);
    NYBBLE_UNROLL
    for (int i = 0; i < kWidth / 2; ++i)
      sums[i] = static_cast<float>(totals[i]) * reader.factors()[i / 2 % 2];
  }

  /// Has the operands computed here, and not after a later wait.
  static NYBBLE_DEVICE void settle(ByteOperands& operands) {
    for (Chunk& a : operands.a) pin<4>(a.word);
  }
};

template <Activations kRounding, int kTokens>
Kernel row_for() {
  using Decode = ByteDecoder<kDecoding, kRounding>;
  constexpr WgmmaShape kShape{kTokens, kRounding};
  if constexpr (Decode::kScaling != Scaling::kEither) {
    return wgmma_row<RoundedLoop<kRounding, Decode::kScaling>, kShape>();
  } else {
    Kernel row = wgmma_row<RoundedLoop<kRounding, Scaling::kOnce>, kShape>();
    row.launch = [](const Problem& p, const Plan& plan, const Stream& stream) {
      constexpr WgmmaShape kSame{kTokens, kRounding};
      if (scales_once(p)) return launch_wgmma<RoundedLoop<kRounding, Scaling::kOnce>, kSame>(p, plan, stream);
      launch_wgmma<RoundedLoop<kRounding, Scaling::kBySpan>, kSame>(p, plan, stream);
    };
    return row;
  }
}

}  // namespace

template <Decoding>
Kernels rounded_wgmma_kernels() {
  Kernels rows;
  for_each_rounding<kDecoding>([&]<Activations kRounding>() {
    rows.push_back(row_for<kRounding, 128>());
    rows.push_back(row_for<kRounding, 256>());
  });
  return rows;
}

template Kernels rounded_wgmma_kernels<kDecoding>();

}  // namespace nybble::gpu
