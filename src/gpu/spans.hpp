#pragma once

// How the quantizers read: each thread takes a span of up to 16 neighbouring values from one block.

#include "formats/encoded.hpp"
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
    uint32_t most = 0;
    NYBBLE_UNROLL
    for (const float value : values) {
      if (!skip_non_finite || is_finite(value)) most = greater(most, magnitude_bits(value));
    }
    return most;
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

  SpanReader(const Source& source, const Encoded& q)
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
      load(x.values, span.row * x.stride + span.col, span.values);
      if (x.up != nullptr) apply_silu(span);
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kSpan; ++i) {
        if (i < span.count) span.values[i] = read_one(span.row, span.col + i);
      }
    }
    return span;
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE_COLD float read_one(int64_t row, int64_t col) const { return x.at(row, col); }

  template <class T>
  static NYBBLE_DEVICE void widen_all(const Chunk (&chunks)[2], float (&values)[kSpan]) {
    NYBBLE_UNROLL
    for (int i = 0; i < kSpan; ++i) values[i] = widen<T>(chunks[i / 8].word[i / 2 % 4], static_cast<Half>(i % 2));
  }

  NYBBLE_DEVICE void load(const void* data, int64_t index, float (&values)[kSpan]) const {
    if (x.dtype == DType::kFloat32) {
      NYBBLE_UNROLL
      for (int i = 0; i < kSpan; i += 4) {
        const Chunk chunk = at<Chunk>(data, (index + i) * 4);
        NYBBLE_UNROLL
        for (int j = 0; j < 4; ++j) values[i + j] = float_of(chunk.word[j]);
      }
      return;
    }
    const Chunk chunks[2] = {at<Chunk>(data, index * 2), at<Chunk>(data, index * 2 + 16)};
    if (x.dtype == DType::kBFloat16) widen_all<BFloat16>(chunks, values);
    else widen_all<Float16>(chunks, values);
  }

  NYBBLE_DEVICE void apply_silu(Span& span) const {
    float up[kSpan];
    load(x.up, span.row * x.up_stride + span.col, up);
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
inline bool is_one_run(const Source& x, const Encoded& q) {
  return q.total_rows() == 1 || (x.stride == q.cols && (x.up == nullptr || x.up_stride == q.cols));
}

}  // namespace nybble::gpu
