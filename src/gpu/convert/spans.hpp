#pragma once

// How the quantizers read: each thread takes a span of up to 16 neighbouring values from one block.

#include "formats/quantized_view.hpp"
#include "formats/source.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {

inline constexpr int kSpan = 16;

struct Span {
  float values[kSpan] = {};  ///< Zero past `count`.
  int64_t row = 0;
  int64_t col = 0;
  int count = 0;
  bool exists = false;  ///< A span of padding exists, though it has no values.

  [[nodiscard]] NYBBLE_DEVICE uint32_t max_magnitude(bool skip_non_finite = false) const {
    float most = 0;
    NYBBLE_UNROLL
    for (const float value : values) {
      if (!skip_non_finite || is_finite(value)) most = maximum(most, absolute(value));
    }
    return bits_of(most);
  }
};

struct SpanReader {
  Source x;
  int64_t cols;
  int64_t block_cols;
  int64_t spans_per_block;  ///< 0 if no span has to stop short at the edge of a block.
  int64_t spans_per_row;
  int64_t spans;
  bool one_row;
  bool aligned;  ///< Whether every span starts on a chunk.

  SpanReader(const Source& source, const QuantizedView& q)
      : x(source),
        cols(q.cols),
        block_cols(q.block_cols),
        spans_per_block(q.block_cols % kSpan == 0 ? 0 : ceil_div(q.block_cols, kSpan)),
        spans_per_row(q.blocks_per_row() * ceil_div(q.block_cols, kSpan)),
        spans(q.total_rows() * spans_per_row),
        one_row(q.total_rows() == 1) {
    const int64_t per_chunk = static_cast<int64_t>(sizeof(Chunk)) / size_of(x.dtype);
    aligned = is_aligned(x.values, sizeof(Chunk)) && is_aligned(x.up, sizeof(Chunk)) &&
              (one_row || (x.stride % per_chunk == 0 && x.up_stride % per_chunk == 0)) &&
              (q.block_cols % per_chunk == 0 || q.blocks_per_row() == 1);
  }

  /// The usual input: one aligned row of whole spans, read as it is.
  [[nodiscard]] bool is_plain() const {
    return one_row && aligned && x.up == nullptr && cols == spans * kSpan;
  }

  /// Calls `visit` with this thread's spans: two if the input is known to be plain, else one.
  template <bool kPlain, class Visitor>
  NYBBLE_DEVICE void for_own_spans(Visitor&& visit) const {
    if constexpr (kPlain) {
      const int64_t first = int64_t{block_index()} * (2 * block_threads()) + thread_index();
      const int64_t index[2] = {first, first + block_threads()};
      Span own[2];
      load(x.values, {lesser(index[0], spans - 1) * kSpan, lesser(index[1], spans - 1) * kSpan},
           {own[0].values, own[1].values});
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        own[i].col = index[i] * kSpan;
        own[i].count = kSpan;
        own[i].exists = index[i] < spans;
        visit(own[i]);
      }
    } else {
      Span own = read(grid_thread_index());
      visit(own);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Span read(int64_t index) const {
    Span span;
    if (index >= spans) return span;
    span.exists = true;
    span.row = one_row ? 0 : index / spans_per_row;
    index -= span.row * spans_per_row;
    int64_t end = cols;
    if (spans_per_block == 0) {
      span.col = index * kSpan;
    } else {
      const int64_t block_start = index / spans_per_block * block_cols;
      span.col = block_start + index % spans_per_block * kSpan;
      end = lesser(block_start + block_cols, cols);
    }
    span.count = static_cast<int>(lesser<int64_t>(greater<int64_t>(end - span.col, 0), kSpan));
    if (aligned && span.count == kSpan) {
      load(x.values, {span.row * x.stride + span.col}, {span.values});
      if (x.up != nullptr) apply_silu(span);
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        if (i < span.count) span.values[i] = read_one(span.row, span.col + i);
      }
    }
    return span;
  }

  /// Reads two whole, aligned spans, whose `row` and `col` are set.
  NYBBLE_DEVICE void fill(Span (&both)[2]) const {
    load(x.values, {both[0].row * x.stride + both[0].col, both[1].row * x.stride + both[1].col},
         {both[0].values, both[1].values});
    if (x.up == nullptr) return;
    apply_silu(both[0]);
    apply_silu(both[1]);
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE_COLD float read_one(int64_t row, int64_t col) const { return x.at(row, col); }

  /// Issues all the loads before it uses any.
  template <int kCount>
  NYBBLE_DEVICE void load(const void* data, const int64_t (&index)[kCount],
                          float* const (&values)[kCount]) const {
    const auto load_as = [&]<class T>(T) {
      constexpr int kBytes = std::is_same_v<T, float> ? 4 : 2;
      Chunk chunks[kCount][kBytes];
      NYBBLE_UNROLL
      for (int i = 0; i < kCount * kBytes; ++i)
        chunks[i / kBytes][i % kBytes] = at<Chunk>(data, index[i / kBytes] * kBytes + i % kBytes * 16);
      NYBBLE_UNROLL
      for (int i = 0; i < kCount * kSpan; ++i) {
        const int byte = i % kSpan * kBytes;
        const uint32_t word = chunks[i / kSpan][byte / 16].word[byte / 4 % 4];
        if constexpr (kBytes == 4)
          values[i / kSpan][i % kSpan] = float_of(word);
        else
          values[i / kSpan][i % kSpan] = widen<T>(word, static_cast<Half>(i % 2));
      }
    };
    if (x.dtype == DType::kBFloat16)
      load_as(BFloat16{});
    else if (x.dtype == DType::kFloat16)
      load_as(Float16{});
    else
      load_as(float{});
  }

  NYBBLE_DEVICE void apply_silu(Span& span) const {
    float up[kSpan];
    load(x.up, {span.row * x.up_stride + span.col}, {up});
    NYBBLE_UNROLL
    for (int i = 0; i < kSpan; ++i) span.values[i] = silu_mul(span.values[i], up[i]);
    round_all(x.dtype, span.values);
  }

 public:
  /// round_to() of each.
  static NYBBLE_DEVICE void round_all(DType dtype, float (&values)[kSpan]) {
    const auto round = [&]<class T>(T) {
      NYBBLE_UNROLL
      for (int i = 0; i < kSpan; i += 2) {
        const uint32_t pair = round_pair<T>(values[i], values[i + 1]);
        values[i] = widen<T>(pair, Half::kLow);
        values[i + 1] = widen<T>(pair, Half::kHigh);
      }
    };
    if (dtype == DType::kBFloat16) round(BFloat16{});
    if (dtype == DType::kFloat16) round(Float16{});
  }
};

/// Whether the rows of `x` follow each other without a gap.
inline bool is_one_run(const Source& x, const QuantizedView& q) {
  return q.total_rows() == 1 || (x.stride == q.cols && (x.up == nullptr || x.up_stride == q.cols));
}

}  // namespace nybble::gpu
