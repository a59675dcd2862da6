#pragma once

// Multiplies by matrices that are not in tiles: `gemm`'s operands, and weights that stay in the interchange
// form. Runs of adjacent values are widened to float32, and turned into panels or used as they are.
//
// A source gives those runs. `source(run, start, count, buffer)` returns `count` values from `start` on,
// which it has either written to `buffer` or found in place.

#include <algorithm>
#include <utility>

#include "cpu/kernels/panel.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

/// Beyond this, transposing into a panel pays.
inline constexpr int kMaxDotTokens = 4;

inline float dot_product(const float* a, const float* b, int count) {
  constexpr int kChains = 4;
  Floats parts[kChains] = {};
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    NYBBLE_UNROLLED(c, kChains) {
      parts[c] = multiply_add(load<Floats>(a + i + c * kLanes), load<Floats>(b + i + c * kLanes), parts[c]);
    }
  }
  const Floats lanes = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  float sum = 0;
  NYBBLE_UNROLLED(lane, kLanes) sum += lanes[lane];
  for (; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

/// In every square of 2 * kDistance vectors and lanes, exchanges the two quarters off the diagonal. Doing
/// that for each smaller distance too transposes the square.
template <int kDistance, int... kLane>
NYBBLE_INLINE inline void transpose(Floats* square, std::integer_sequence<int, kLane...> lanes) {
  NYBBLE_UNROLLED(pair, kLanes / 2) {
    const int i = pair / kDistance * 2 * kDistance + pair % kDistance;
    const Floats a = square[i];
    const Floats b = square[i + kDistance];
    square[i] =
        __builtin_shufflevector(a, b, ((kLane & kDistance) != 0 ? kLanes + kLane - kDistance : kLane)...);
    square[i + kDistance] =
        __builtin_shufflevector(a, b, ((kLane & kDistance) != 0 ? kLanes + kLane : kLane + kDistance)...);
  }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(square, lanes);
}

/// to[i][run] = value `start + i` of run `first + run`. It writes up to whole vectors both ways, and `count`
/// is at most kChunkCols.
template <class Source>
void widen_across(const Source& source, int64_t first, int runs, int64_t start, int count, void* to,
                  int stride) {
  alignas(64) float buffers[kLanes][kChunkCols + kLanes];
  for (int run = 0; run < runs; run += kLanes) {
    const float* values[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
      values[lane] = run + lane < runs ? source(first + run + lane, start, count, buffers[lane]) : values[0];
    }
    for (int i = 0; i < count; i += kLanes) {
      Floats square[kLanes];
      NYBBLE_UNROLLED(lane, kLanes) square[lane] = load<Floats>(values[lane] + i);
      transpose<kLanes / 2>(square, std::make_integer_sequence<int, kLanes>());
      NYBBLE_UNROLLED(lane, kLanes) store(static_cast<float*>(to) + (i + lane) * stride + run, square[lane]);
    }
  }
}

/// sums[strip][t][row] += x[t, cols] * w[first_row + row, cols], where each row of `w` is a run.
struct RowProduct {
  int64_t first_row;
  int rows;
  int64_t first_col;
  int64_t end_col;
  int tokens;
  const uint8_t* x;  ///< [chunk][token] from `first_col`.
  int64_t x_chunk_bytes;
  float* sums;
  uint32_t* panel;

  [[nodiscard]] float* sums_at(int row) const {
    return sums + row / kStripRows * kStripRows * tokens + row % kStripRows;
  }

  /// Calls `visit(col, cols, x)`.
  template <class Visit>
  NYBBLE_INLINE void for_each_chunk(Visit visit) const {
    const uint8_t* chunk = x;
    for (int64_t col = first_col; col < end_col; col += kChunkCols, chunk += x_chunk_bytes)
      visit(col, static_cast<int>(lesser<int64_t>(kChunkCols, end_col - col)), chunk);
  }
};

template <class Source>
void multiply_by_dots(const Source& w, const RowProduct& p) {
  alignas(64) float buffer[kChunkCols];
  for (int row = 0; row < p.rows; ++row) {
    p.for_each_chunk([&](int64_t col, int cols, const uint8_t* x) {
      const float* values = w(p.first_row + row, col, cols, buffer);
      for (int t = 0; t < p.tokens; ++t)
        p.sums_at(row)[t * kStripRows] +=
            dot_product(values, reinterpret_cast<const float*>(x) + t * kChunkCols, cols);
    });
  }
}

template <class Source>
void multiply_by_panels(const Source& w, const RowProduct& p) {
  for (int row = 0; row < p.rows; row += kPanelRows) {
    p.for_each_chunk([&](int64_t col, int cols, const uint8_t* x) {
      if (p.rows - row < kPanelRows)
        std::fill_n(p.panel, cols * kPanelRows, 0);  // stale subnormals would be slow
      widen_across(w, p.first_row + row, lesser(kPanelRows, p.rows - row), col, cols, p.panel, kPanelRows);
      multiply_panel({.weights = p.panel, .steps = cols, .x = x, .sums = p.sums_at(row)}, p.tokens);
    });
  }
}

/// Needs float32 operands.
inline void multiply_untiled(const StripProduct& p) {
  QuantizedView q = p.w.quantized;
  q.global = {};
  const auto w = [&](int64_t row, int64_t col, int cols, float* buffer) {
    p.codec.decode(q, {row, col, cols}, buffer);
    return buffer;
  };
  const RowProduct product{.first_row = p.matrix * q.rows + p.first_row,
                           .rows = static_cast<int>(lesser<int64_t>(kStripRows, q.rows - p.first_row)),
                           .first_col = p.first_col,
                           .end_col = p.end_col,
                           .tokens = p.tokens,
                           .x = p.x,
                           .x_chunk_bytes = p.x_chunk_bytes,
                           .sums = p.sums,
                           .panel = p.workspace.panel};
  p.tokens <= kMaxDotTokens ? multiply_by_dots(w, product) : multiply_by_panels(w, product);
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
