#pragma once

// The general multiply, for weights that stay in the interchange form. The codec decodes them row by row.

#include "cpu/kernels/panel.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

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

/// Calls `visit(col, cols, x)` for each chunk.
template <class Visit>
void for_each_chunk(const StripProduct& p, Visit visit) {
  const uint8_t* x = p.x;
  for (int64_t col = p.first_col; col < p.end_col; col += kChunkCols, x += p.x_chunk_bytes) {
    visit(col, static_cast<int>(lesser<int64_t>(kChunkCols, p.end_col - col)), x);
  }
}

/// Needs float32 operands.
inline void multiply_untiled(const StripProduct& p) {
  constexpr int kMaxDotTokens = 4;  // beyond which transposing into a panel pays
  constexpr int kRowsAtOnce = 4;
  QuantizedView q = p.w.quantized;
  q.global = {};
  const auto rows = static_cast<int>(lesser<int64_t>(kStripRows, q.rows - p.first_row));
  const int64_t first_row = p.matrix * q.rows + p.first_row;
  alignas(64) float values[kRowsAtOnce][kChunkCols];

  if (p.tokens <= kMaxDotTokens) {
    for (int row = 0; row < rows; ++row) {
      for_each_chunk(p, [&](int64_t col, int cols, const uint8_t* x) {
        p.codec.decode(q, {first_row + row, col, cols}, values[0]);
        for (int t = 0; t < p.tokens; ++t) {
          p.sums[t * kStripRows + row] +=
              dot_product(values[0], reinterpret_cast<const float*>(x) + t * kChunkCols, cols);
        }
      });
    }
    return;
  }
  uint32_t* panel = p.workspace.panel;
  for (int row = 0; row < rows; row += kPanelRows) {
    for_each_chunk(p, [&](int64_t col, int cols, const uint8_t* x) {
      for (int lane = 0; lane < kPanelRows; lane += kRowsAtOnce) {
        for (int i = 0; i < kRowsAtOnce; ++i) {
          p.codec.decode(q, {first_row + lesser(row + lane + i, rows - 1), col, cols}, values[i]);
        }
        for (int k = 0; k < cols; ++k) {
          for (int i = 0; i < kRowsAtOnce; ++i) panel[k * kPanelRows + lane + i] = bits_of(values[i][k]);
        }
      }
      multiply_panel({.weights = panel, .steps = cols, .x = x, .sums = p.sums + row}, p.tokens);
    });
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
