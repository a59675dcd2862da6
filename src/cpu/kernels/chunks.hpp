#pragma once

#include "cpu/kernels/strip_scales.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

/// Far enough ahead to cover the latency of memory at one core's bandwidth.
inline constexpr int kPrefetchBytes = 4096;

/// The columns of a strip that are being multiplied.
struct Chunk {
  const uint8_t* codes;
  const float* scales;  ///< [span][row]
  const uint8_t* x;
  float* sums;
  int cols;
  int span;
};

/// Calls `visit(chunk)` along a strip of tiles, whose codes have kBits bits.
template <int kBits, class Visit>
NYBBLE_INLINE inline void for_each_tiled_chunk(const StripProduct& p, Visit visit) {
  const QuantizedView& q = p.w.quantized;
  const TileLayout layout(q);
  StripScales scales(p, layout);
  Chunk chunk{
      .codes = p.w.tiles + layout.codes_at(p.matrix, p.first_row) + p.first_col * kStripRows * kBits / 8,
      .scales = p.workspace.scales,
      .x = p.x,
      .sums = p.sums,
      .span = scales.span()};
  for (int64_t col = p.first_col; col < p.end_col; col += kChunkCols) {
    chunk.cols = static_cast<int>(lesser<int64_t>(kChunkCols, q.cols - col));
    scales.decode(col, chunk.cols, p.workspace.scales);
    visit(chunk);
    chunk.codes += chunk.cols * kStripRows * kBits / 8;
    chunk.x += p.x_chunk_bytes;
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
