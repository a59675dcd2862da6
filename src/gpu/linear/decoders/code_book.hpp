#pragma once

// nf4 and fp4. A byte of codes indexes a table of pairs. Each bank has its own copy, so look-ups never
// conflict. An entry is rounded in the table. Where its scale is not left to the sums, that enters as two
// terms, so that the weight is rounded only once more.

#include "gpu/linear/decoders/interface.hpp"
#include "gpu/linear/fusion.hpp"

namespace nybble::gpu {

/// The code book, rounded to the activation type.
using NarrowBook = std::array<uint16_t, 16>;

template <class T>
struct Decoder<Decoding::kCodeBook, T> : VariableBlocksBase<Nf4, NarrowBook> {
  static constexpr bool kHasEntries = true;
  static constexpr int kEntryBytes = 128;
  static constexpr int kPairTableBytes = 256 * kEntryBytes;
  static constexpr int kBookBytes = 256 * sizeof(float);  // Each weight's, for nested scales.
  static constexpr int kTableBytes = kPairTableBytes + kMaxPieces * kBookBytes;

  /// Both rows' scales: floats, or two nested codes in the first word.
  struct alignas(8) Staged {
    uint32_t word[2];
  };
  /// Each term has the first row in its low half.
  struct Scale {
    uint32_t high, low;
  };
  struct RowState {
    const float* nested[2];  ///< The nested scale of each row's first block...
    int into_group[2];       ///< ...and that block's place among those that share it.
    float offset;
    uint32_t book_at;  ///< In the tables.
  };

  static NarrowBook constants_for(const Problem& problem) {
    NarrowBook book{};
    for (size_t code = 0; code < book.size(); ++code)
      book.at(code) = static_cast<uint16_t>(T::encode(problem.nibble_values.at(code)));
    return book;
  }

  NYBBLE_DEVICE void prepare(const Piece* pieces, int count, int threads) const {
    fill_pairs(0, constants[lane_index() % 16], threads);
    NYBBLE_NO_UNROLL
    for (uint32_t i = thread_index(); is_nested() && i < count * 256U; i += threads) {
      at<float>(tables, kPairTableBytes + i * 4) = pieces[i / 256].w.quantized.code_book[i % 256];
    }
    sync_first(threads);
  }

  [[nodiscard]] NYBBLE_DEVICE RowState rows(const Piece& piece, const Work& work, int row,
                                            int /*first_tile*/) const {
    const int matrix = work.matrix;
    const QuantizedView& q = piece.w.quantized;
    RowState result{};
    if (!is_nested()) return result;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const auto block = static_cast<uint64_t>(matrix * q.rows + lesser<int64_t>(row + side, q.rows - 1)) *
                         p.layout.blocks_per_row;
      result.nested[side] = in_global(q.nested_scales) + (block >> group_shift());
      result.into_group[side] = static_cast<int>(block & ((1U << group_shift()) - 1));
    }
    result.offset = *q.nested_offset;
    result.book_at = kPairTableBytes + piece.index * kBookBytes;
    return result;
  }

  [[nodiscard]] NYBBLE_DEVICE Staged read_step(const uint8_t* scales, int /*row*/, int /*step*/) const {
    return is_nested() ? Staged{{at<uint16_t>(scales)}} : at<Staged>(scales);
  }

  /// Both rows' scales, times `normalize`.
  NYBBLE_DEVICE void values(Staged staged, const RowState& rows, int k_tile, int step,
                            float (&value)[2]) const {
    value[0] = float_of(staged.word[0]);
    value[1] = float_of(staged.word[1]);
    if (is_nested()) {
      const int block = lesser(scale_tile(p, k_tile) * p.layout.blocks_per_tile + block_of(p, step),
                               p.layout.blocks_per_row - 1);
      NYBBLE_UNROLL
      for (int side = 0; side < 2; ++side) {
        const uint32_t group = static_cast<uint32_t>(rows.into_group[side] + block) >> group_shift();
        const float entry = at<float>(tables, dot_bytes(staged.word[0], 4U << (side * 8), rows.book_at));
        value[side] = NestedScales::decode(entry, in_global(rows.nested[side])[group], rows.offset);
      }
    }
    if constexpr (!kIsBf16<T>) {
      for (float& v : value) v *= rescaling.normalize;
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Scale scale(Staged staged, const RowState& rows, int k_tile, int step) const {
    float value[2];
    values(staged, rows, k_tile, step, value);
    // Truncating cannot overflow, and the low term makes up for it.
    const uint32_t high = kIsBf16<T> ? bits_of(value[0]) >> 16 | (bits_of(value[1]) & 0xFFFF0000)
                                     : round_pair<T>(value[0], value[1]);
    return {high,
            round_pair<T>(value[0] - widen<T>(high, Half::kLow), value[1] - widen<T>(high, Half::kHigh))};
  }

  NYBBLE_DEVICE void tile_scales(const uint8_t* tile, int row, const RowState& rows, int k_tile,
                                 Scale (&scales)[kTileSteps]) const {
    fill_steps(scales, [&](int step) {
      return scale(read_step(tile + scale_offset(p, row, step), row, step), rows, k_tile, step);
    });
  }

  /// Four pairs, not yet scaled.
  [[nodiscard]] NYBBLE_DEVICE Chunk entries(const Chunk* codes, int word, Staged /*staged*/ = {}) const {
    return look_up(0, codes->word[word]);
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk term(const Chunk* codes, int word, int /*term*/) const {
    return entries(codes, word);
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, int word, Scale scale) const {
    Chunk pairs = entries(codes, word);
    NYBBLE_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const auto half = static_cast<Half>(pair % 2);
      uint32_t& entry = pairs.word[pair];
      entry = multiply_add_pairs<T>(entry, broadcast(scale.high, half),
                                    multiply_pairs<T>(entry, broadcast(scale.low, half)));
    }
    return pairs;
  }

 protected:
  /// Lane l gives the `value` of code l % 16.
  NYBBLE_DEVICE void fill_pairs(int table_at, uint32_t value, int threads) const {
    constexpr uint32_t kChunksPerEntry = kEntryBytes / sizeof(Chunk);
    NYBBLE_NO_UNROLL
    for (uint32_t i = thread_index(); i < 256 * kChunksPerEntry; i += threads) {
      const int byte = static_cast<int>(i / kChunksPerEntry);
      const uint32_t pair = shuffle(value, byte % 16) | shuffle(value, byte / 16) << 16;
      at<Chunk>(tables + table_at, i * sizeof(Chunk)) = {{pair, pair, pair, pair}};
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk look_up(int table_at, uint32_t word) const {
    Chunk result;
    NYBBLE_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      result.word[pair] = at<uint32_t>(
          tables + table_at, dot_bytes(word, uint32_t{kEntryBytes} << (pair * 8), thread_index() % 32 * 4));
    }
    return result;
  }

 private:
  /// 2 to this power of the tiles' scales share a nested one.
  [[nodiscard]] NYBBLE_DEVICE int group_shift() const {
    return floor_log2(NestedScales::kBlockSize) + p.layout.repeat_shift;
  }
  [[nodiscard]] NYBBLE_DEVICE bool is_nested() const { return p.layout.scale_bytes == 1; }
};

}  // namespace nybble::gpu
