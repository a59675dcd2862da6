#pragma once

// The quantizers of fp8, whose blocks are rectangles of any size.

#include "gpu/convert/quantize_rows.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {

/// As Fp8::encode, of each value. `absmax` is no less than the span's own.
NYBBLE_DEVICE SpanCodes<8> encode_fp8(Span& span, float scale, float absmax, DType dtype) {
  divide_all(span.values, scale, absmax);
  SpanReader::round_all(dtype, span.values);
  NYBBLE_UNROLL
  for (float& x : span.values) x += 0.0F;
  return is_finite(scale) ? saturate_all<E4M3>(span.values) : SpanCodes<8>{};
}

/// One pass: a team of threads holds a whole rectangle in registers, two spans each. A team is a part of a
/// wave, or else the block.
struct QuantizeHeldRectangles {
  static constexpr int kThreads = 1024;
  static constexpr int kBlocksPerMultiprocessor = 1;

  SpanReader reader;
  QuantizedView q;
  uint32_t team;
  uint32_t teams;  ///< In a block.
  uint32_t rectangles;
  int team_shift = floor_log2(std::bit_ceil(team));
  uint32_t row_spans = static_cast<uint32_t>(q.cols / kSpan);
  uint32_t across = static_cast<uint32_t>(q.blocks_per_row());
  uint32_t down = static_cast<uint32_t>(ceil_div(q.rows, q.block_rows));
  /// A team neither loads while it computes, nor the reverse, so it sends for the rows of a later one.
  int64_t rows_ahead = 0;

  NYBBLE_DEVICE void operator()() const {
    const uint32_t member = thread_index() & ((1U << team_shift) - 1);
    const uint32_t wanted = (block_index() * teams) + (thread_index() >> team_shift);
    const uint32_t index = lesser(wanted, rectangles - 1);
    // Whole rows need no division, which would be a third of their instructions.
    const bool is_row = q.block_rows == 1 && across == 1;
    const Rectangle rectangle = is_row ? Rectangle{index, 0, row_spans, row_spans} : rectangle_at(index);
    Span spans[2];
    uint8_t* codes[2];  // Null for a span that only repeats another.
    NYBBLE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const uint32_t own = lesser(member + i * team, rectangle.spans - 1);
      const uint32_t down_by = q.block_rows == 1 ? 0 : own / rectangle.width;
      spans[i].row = rectangle.row + down_by;
      spans[i].col = rectangle.col + (own - down_by * rectangle.width) * kSpan;
      const bool exists = wanted < rectangles && member + i * team < rectangle.spans;
      codes[i] = exists ? q.codes + spans[i].row * q.cols + spans[i].col : nullptr;
      if (const int64_t row = spans[i].row + rows_ahead; row < q.total_rows()) {
        const int bytes = reader.x.dtype == DType::kFloat32 ? 4 : 2;
        prefetch_line(&at<uint8_t>(reader.x.values, (row * reader.x.stride + spans[i].col) * bytes));
      }
    }
    reader.fill(spans);
    const float absmax = float_of(team_max(greater(spans[0].max_magnitude(), spans[1].max_magnitude())));
    const float scale = Fp8::scale_for(absmax, reader.x.dtype);
    if (member == 0 && codes[0] != nullptr) store_float(q.scales, q.scale_dtype, index, scale);
    NYBBLE_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (codes[i] != nullptr)
        encode_fp8(spans[i], scale, absmax, reader.x.dtype).store<true>(in_global(codes[i]), kSpan);
    }
  }

  struct Rectangle {
    int64_t row, col;
    uint32_t width, spans;  ///< Both count spans.
  };

  [[nodiscard]] NYBBLE_DEVICE Rectangle rectangle_at(uint32_t index) const {
    const uint32_t band = index / across;
    const int64_t row = band % down * q.block_rows;
    const int64_t col = index % across * q.block_cols;
    const auto width = static_cast<uint32_t>(lesser(q.block_cols, q.cols - col)) / kSpan;
    return {band / down * q.rows + row, col, width,
            static_cast<uint32_t>(lesser(q.block_rows, q.rows - row)) * width};
  }

  [[nodiscard]] NYBBLE_DEVICE uint32_t team_max(uint32_t value) const {
    if (team <= kWaveSize) return wave_max(value, static_cast<int>(team));
    auto* by_wave = &at<uint32_t>(shared_memory());
    value = wave_max(value);
    if (lane_index() == 0) by_wave[thread_index() / kWaveSize] = value;
    sync_block();
    return wave_max(by_wave[lesser<uint32_t>(lane_index(), team / kWaveSize - 1)]);
  }
};

/// The second of two passes, for any rectangles.
struct QuantizeRectangles {
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  SpanReader reader;
  QuantizedView q;
  const uint32_t* maxima;

  NYBBLE_DEVICE void operator()() const {
    Span span = reader.read(grid_thread_index());
    if (span.count == 0) return;
    const DType dtype = reader.x.dtype;
    const int64_t index = q.scale_index<Fp8>(span.row, span.col);
    const float scale = Fp8::scale_for(float_of(maxima[index]), dtype);
    if (span.col % q.block_cols == 0 && span.row % q.rows % q.block_rows == 0) {
      store_float(q.scales, q.scale_dtype, index, scale);
    }
    const float absmax = float_of(span.max_magnitude());
    if (!is_finite(absmax)) {
      NYBBLE_UNROLL
      for (float& x : span.values) x = is_finite(x) ? x : kNan;
    }
    encode_fp8(span, scale, absmax, dtype).store(q.codes + span.row * q.cols + span.col, span.count);
  }
};

inline void quantize_rectangles(const SpanPlan& plan, const Stream& stream) {
  using Held = QuantizeHeldRectangles;
  const QuantizedView& q = plan.q;
  const Gpu& gpu = stream.gpu();
  const int64_t pairs = ceil_div(q.block_rows * q.block_cols, 2 * kSpan);
  const int64_t rectangles = q.matrices * ceil_div(q.rows, q.block_rows) * q.blocks_per_row();
  const bool has_whole_spans =
      plan.reader.aligned && q.cols % kSpan == 0 && q.block_cols % kSpan == 0 && is_aligned(q.codes, kSpan);
  if (!has_whole_spans || pairs > lesser(Held::kThreads, gpu.max_threads) || rectangles > 1 << 30 ||
      q.block_is_matrix()) {
    const std::shared_ptr<void> maxima = rectangle_maxima(plan.reader.x, q, q.block_is_matrix(), stream);
    return launch(QuantizeRectangles{plan.reader, q, static_cast<uint32_t*>(maxima.get())},
                  {plan.blocks(Path::kAny)}, stream);
  }
  const bool is_block = pairs > gpu.wave_size;
  const auto team = static_cast<uint32_t>(is_block ? round_up(pairs, gpu.wave_size)
                                                   : std::bit_ceil(static_cast<uint64_t>(pairs)));
  const uint32_t threads = is_block ? team : kQuantizeThreads;
  const int64_t held_at_once = int64_t{gpu.multiprocessors} * Held::kThreads * 2 * kSpan;
  launch(Held{.reader = plan.reader,
              .q = q,
              .team = team,
              .teams = threads / team,
              .rectangles = static_cast<uint32_t>(rectangles),
              .rows_ahead = round_up(ceil_div(held_at_once, q.cols), q.block_rows)},
         {ceil_div(rectangles, threads / team), Held::kThreads / kMinWaveSize * sizeof(uint32_t),
          static_cast<int>(threads)},
         stream);
}

}  // namespace nybble::gpu
