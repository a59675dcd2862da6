#pragma once

// The packed layout, which is the same for every instruction set.
//
// A matrix is cut into strips of 64 rows, and a short last strip repeats its last row. Within a strip the row
// is the fastest index, so a vector's lanes hold adjacent rows: a block scale is then one vector, an
// activation is one broadcast, and no sum ever crosses lanes.
//
//   scales        [block][row], in their stored type. None for fp8, whose scales stay where they are.
//   zero points   [block][row], a byte each, if the weight has them
//   8-bit codes   [column][row]
//   4-bit codes   [column / 8][row] of 32-bit words. From the low end a word holds columns 0 2 4 6 1 3 5 7,
//                 so that its two halves, shifted alike, give adjacent columns.

#include "backend/backend.hpp"

namespace nybble::cpu {

inline constexpr int kStripRows = 64;
/// The columns in one word of 4-bit codes, and so the unit in which kernels decode.
inline constexpr int kGroupCols = 8;

constexpr int nibble_of_column(int col) { return col / 2 + col % 2 * 4; }

struct TileLayout {
  explicit TileLayout(const QuantizedView& q);

  int64_t strips;       ///< In one matrix.
  int64_t scale_size;   ///< Of one scale.
  int64_t scale_bytes;  ///< In one strip, as are the next two.
  int64_t zero_bytes;
  int64_t code_bytes;

  [[nodiscard]] int64_t scales_at(int64_t matrix, int64_t first_row) const {
    return (matrix * strips + first_row / kStripRows) * (scale_bytes + zero_bytes + code_bytes);
  }
  [[nodiscard]] int64_t codes_at(int64_t matrix, int64_t first_row) const {
    return scales_at(matrix, first_row) + scale_bytes + zero_bytes;
  }
};

/// 0 unless rows are whole blocks or, for integers, a multiple of 32 long. Other weights are multiplied from
/// their interchange form.
int64_t tile_bytes(const QuantizedView& q);
void pack(const QuantizedView& q, uint8_t* tiles, const Call& call);
void unpack(const uint8_t* tiles, const QuantizedView& q, const Call& call);
/// Unpacks whole strips into the scratch that it returns, and points `q` there. Only those rows of `q` may
/// then be read. `first` counts through all matrices.
std::shared_ptr<void> unpack_rows(const uint8_t* tiles, QuantizedView& q, int64_t first, int64_t rows,
                                  const Call& call);

}  // namespace nybble::cpu
