#pragma once

// From chunks of codes to a tensor core's left operand, in registers. `T` is the activation type, and
// decode_constants.cpp explains the scaling.
//
// A kernel makes one Decoder, and a `Rows` for each pair of rows that a thread holds. `operand` turns one
// word of codes and its `Scale` into four pairs. A thread that holds a word of every step gets its scales
// from `tile_scales`; one that holds all words of one step uses `read_step` and `scale`.

#include "gpu/linear/work.hpp"

namespace nybble::gpu {

template <class T>
inline constexpr bool kIsBf16 = std::is_same_v<T, BFloat16>;

template <class Body>
void with_activation_type(const Problem& p, Body&& body) {
  if (p.x.dtype == DType::kBFloat16)
    body(BFloat16{});
  else
    body(Float16{});
}

/// Four pairs worth their codes times 2^-126 in bfloat16, or 2^-14 in float16. See E2M1Word.
template <class T>
NYBBLE_DEVICE Chunk e2m1_pairs(uint32_t word) {
  const auto pair = [](uint32_t bits) {
    if constexpr (kIsBf16<T>)
      return bits & E2M1Word::kPairMask;
    else
      return select_bits(0x80008000, bits, bits << 3) & 0x8E008E00;
  };
  const uint32_t rest = select_bits(E2M1Word::kNearMask, funnel_left(word, word, E2M1Word::kNear),
                                    funnel_left(word, word, E2M1Word::kFar));
  return {{pair(word), pair(word << 3), pair(rest), pair(rest << 3)}};
}

/// Four pairs of 8-bit floats, moved into the fields of a 16-bit type. Sign extension puts the sign in place
/// whatever the shift.
NYBBLE_DEVICE Chunk fp8_pairs(uint32_t near, uint32_t far, const DecodeConstants& constants) {
  const auto place = [&](uint32_t pair) {
    return pair * constants.element_multiplier & constants.element_mask;
  };
  return {{place(widen_signed_bytes<0>(near)), place(widen_signed_bytes<1>(near)),
           place(widen_signed_bytes<0>(far)), place(widen_signed_bytes<1>(far))}};
}

/// A multiplier for each of the two rows, in both halves of a pair.
struct RowMultipliers {
  uint32_t first, second;

  /// Even pairs belong to the first row, and odd ones to the second.
  template <class T>
  [[nodiscard]] NYBBLE_DEVICE Chunk apply(const Chunk& pairs) const {
    return {{scale_pairs<T>(pairs.word[0], first), scale_pairs<T>(pairs.word[1], second),
             scale_pairs<T>(pairs.word[2], first), scale_pairs<T>(pairs.word[3], second)}};
  }
};

/// What a decoder does unless it says otherwise. A tile has `kBlocks` one-byte scales in each row.
template <int kCodeBits, int kBlocks>
struct DecoderBase {
  static constexpr int kChunks = kCodeBits / 4;
  static constexpr bool kScalesSums = false;
  static constexpr bool kLooksUp = false;

  using Staged = uint32_t;
  using Scale = RowMultipliers;
  struct Rows {};

  const Problem& p;
  uint8_t* tables;

  // As in TileLayout, but known when compiling.
  static NYBBLE_DEVICE int scale_tile(const Problem& /*p*/, int k_tile) { return k_tile; }
  static NYBBLE_DEVICE int scale_tile_bytes(const Problem& /*p*/) { return kBlocks * kPanelRows; }
  static NYBBLE_DEVICE int scale_offset(const Problem& /*p*/, int row, int step) {
    return scale_place(row, step * kBlocks / kTileSteps, kBlocks);
  }

  /// Fills the tables. The block's first `threads` threads call it, after wait_for_predecessor().
  NYBBLE_DEVICE void prepare(int /*threads*/) const {}
  /// `row` and the next. They may lie in the padding.
  [[nodiscard]] NYBBLE_DEVICE Rows rows(const Work& /*work*/, int /*row*/, int /*first_tile*/) const {
    return {};
  }

  [[nodiscard]] NYBBLE_DEVICE Staged read_step(const uint8_t* scales) const {
    return kBlocks == 0 ? 0 : at<uint16_t>(scales);
  }
};

/// For nvfp4 and MX: the formats whose scale is a byte that a few integer operations make a multiplier.
template <class F, class T>
struct ByteScaledDecoder : DecoderBase<F::kBits, kTileCols / F::kBlockSize> {
  static constexpr int kBlocks = kTileCols / F::kBlockSize;
  using Rows = typename DecoderBase<F::kBits, kBlocks>::Rows;

  [[nodiscard]] NYBBLE_DEVICE RowMultipliers scale(uint32_t staged, Rows /*rows*/, int /*k_tile*/,
                                                   int /*step*/) const {
    return multipliers(staged, Half::kLow);
  }

  NYBBLE_DEVICE void tile_scales(const uint8_t* tile, int row, Rows /*rows*/, int /*k_tile*/,
                                 RowMultipliers (&scales)[kTileSteps]) const {
    const auto bytes = at<std::conditional_t<kBlocks == 4, uint64_t, uint32_t>>(tile, row * kBlocks);
    NYBBLE_UNROLL
    for (int step = 0; step < kTileSteps; ++step) {
      const int block = step * kBlocks / kTileSteps;
      scales[step] =
          multipliers(static_cast<uint32_t>(bytes >> (block / 2 * 32)), static_cast<Half>(block % 2));
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, int word, RowMultipliers scale) const {
    if constexpr (F::kBits == 4)
      return scale.apply<T>(e2m1_pairs<T>(codes->word[word]));
    else
      return scale.apply<T>(fp8_pairs(codes[0].word[word], codes[1].word[word], this->p.constants));
  }

 private:
  /// Each half of `bytes` holds one block's scales for both rows. Two blocks cost no more than one.
  [[nodiscard]] NYBBLE_DEVICE RowMultipliers multipliers(uint32_t bytes, Half block) const {
    const auto of_row = [&](int side) -> uint32_t {
      if constexpr (HasExponentScales<F>) {
        uint32_t exponents = bytes >> (side * 8) & 0x00FF00FF;
        // Only blocks of zeros lie below the floor, but their exponent must not wrap to infinity's.
        if constexpr (!kIsBf16<T> || F::kBits == 8)
          exponents = max_halves(exponents, this->p.constants.scale_floor);
        return exponents * (kIsBf16<T> ? 128 : 1024) + this->p.constants.scale_bias;
      } else if constexpr (kIsBf16<T>) {
        return select_bits(0x0FF00FF0, side == 0 ? bytes << 4 : bytes >> 4, 0x70007000);
      } else {
        return (side == 0 ? bytes << 7 : bytes >> 1) & 0x7F807F80;
      }
    };
    return {broadcast(of_row(0), block), broadcast(of_row(1), block)};
  }
};

template <Decoding kDecoding, class T>
struct Decoder;

template <class T>
struct Decoder<Decoding::kNvfp4, T> : ByteScaledDecoder<Nvfp4, T> {};

template <class T>
struct Decoder<Decoding::kMxfp4, T> : ByteScaledDecoder<Mxfp4, T> {};

template <class T>
struct Decoder<Decoding::kMxfp8, T> : ByteScaledDecoder<Mxfp8, T> {};

/// fp8's scales have too many bits to enter with the weights, so they apply to the sums: a row's sums are
/// kept in units of its current scale.
template <class T>
struct Decoder<Decoding::kFp8, T> : DecoderBase<8, 0> {
  static constexpr bool kScalesSums = true;

  struct Scale {};
  struct Rows {
    int64_t first_index[2];
    float scale[2];
    int block;
  };

  [[nodiscard]] NYBBLE_DEVICE Rows rows(const Work& work, int row, int first_tile) const {
    const int matrix = work.matrix;
    const QuantizedView& q = p.w.quantized;
    const auto height = static_cast<uint32_t>(q.rows);
    const auto block_height = static_cast<uint32_t>(q.block_rows);
    const int last_block = (p.layout.k_tiles - 1) >> p.constants.sum_shift;
    Rows result{.block = lesser(first_tile >> p.constants.sum_shift, last_block)};
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const uint32_t in_matrix = lesser<uint32_t>(row + side, height - 1);
      const uint32_t block_row = block_height == 1
                                     ? matrix * height + in_matrix
                                     : matrix * ceil_div(height, block_height) + in_matrix / block_height;
      result.first_index[side] = int64_t{block_row} * (last_block + 1);
      result.scale[side] = work.multiplies ? q.scale<Fp8>(result.first_index[side] + result.block) : 0;
    }
    return result;
  }

  /// Whether `k_tile` has new scales. If so, each row's sums must be multiplied by its `ratio`.
  NYBBLE_DEVICE bool enter(Rows& rows, int k_tile, float (&ratio)[2]) const {
    if (k_tile >> p.constants.sum_shift == rows.block) return false;
    rows.block = k_tile >> p.constants.sum_shift;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float next = p.w.quantized.scale<Fp8>(rows.first_index[side] + rows.block);
      ratio[side] = divide_roughly(rows.scale[side], next);
      rows.scale[side] = next;
    }
    return true;
  }

  [[nodiscard]] NYBBLE_DEVICE Scale scale(Staged /*staged*/, const Rows& /*rows*/, int /*k_tile*/,
                                          int /*step*/) const {
    return {};
  }
  NYBBLE_DEVICE void tile_scales(const uint8_t* /*tile*/, int /*row*/, const Rows& /*rows*/, int /*k_tile*/,
                                 Scale* /*scales*/) const {}

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, int word, Scale /*scale*/) const {
    return RowMultipliers{p.constants.scale_bias, p.constants.scale_bias}.apply<T>(
        fp8_pairs(codes[0].word[word], codes[1].word[word], p.constants));
  }
};

/// A byte of codes indexes a table of pairs. Each bank has its own copy, so look-ups never conflict.
/// The scale enters as two terms, so that a weight is rounded twice: in the table, and once it is scaled.
template <class T>
struct Decoder<Decoding::kCodeBook, T> : DecoderBase<4, 0> {
  static constexpr bool kLooksUp = true;
  static constexpr int kEntryBytes = 128;
  static constexpr int kPairTableBytes = 256 * kEntryBytes;
  static_assert(kPairTableBytes + 256 * sizeof(float) == table_bytes(Decoding::kCodeBook));

  /// Both rows' scales: floats, or two nested codes in the first word.
  struct alignas(8) Staged {
    uint32_t word[2];
  };
  /// Each term has the first row in its low half.
  struct Scale {
    uint32_t high, low;
  };
  struct Rows {
    const float* nested[2];  ///< The nested scale of each row's first block...
    int into_group[2];       ///< ...and that block's place among those that share it.
    float offset;
  };

  static NYBBLE_DEVICE int scale_tile(const Problem& p, int k_tile) { return k_tile >> p.layout.scale_shift; }
  static NYBBLE_DEVICE int scale_tile_bytes(const Problem& p) { return p.layout.scale_tile_bytes(); }
  static NYBBLE_DEVICE int scale_offset(const Problem& p, int row, int step) {
    return scale_place(row, block_of(p, step), p.layout.blocks_per_tile) * p.layout.scale_bytes;
  }

  NYBBLE_DEVICE void prepare(int threads) const {
    constexpr uint32_t kChunksPerEntry = kEntryBytes / sizeof(Chunk);
    const uint32_t value = p.constants.book[lane_index() % 16];
    NYBBLE_NO_UNROLL
    for (uint32_t i = thread_index(); i < 256 * kChunksPerEntry; i += threads) {
      const int byte = static_cast<int>(i / kChunksPerEntry);
      const uint32_t pair = shuffle(value, byte % 16) | shuffle(value, byte / 16) << 16;
      at<Chunk>(tables, i * sizeof(Chunk)) = {{pair, pair, pair, pair}};
    }
    NYBBLE_NO_UNROLL
    for (uint32_t i = thread_index(); is_nested() && i < 256; i += threads) {
      at<float>(tables, kPairTableBytes + i * 4) = p.w.quantized.code_book[i];
    }
    sync_first(threads);
  }

  [[nodiscard]] NYBBLE_DEVICE Rows rows(const Work& work, int row, int /*first_tile*/) const {
    const int matrix = work.matrix;
    const QuantizedView& q = p.w.quantized;
    Rows result{};
    if (!is_nested()) return result;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const auto block = static_cast<uint64_t>(matrix * q.rows + lesser<int64_t>(row + side, q.rows - 1)) *
                         p.layout.blocks_per_row;
      result.nested[side] = q.nested_scales + block / NestedScales::kBlockSize;
      result.into_group[side] = static_cast<int>(block % NestedScales::kBlockSize);
    }
    result.offset = *q.nested_offset;
    return result;
  }

  [[nodiscard]] NYBBLE_DEVICE Staged read_step(const uint8_t* scales) const {
    return is_nested() ? Staged{{at<uint16_t>(scales)}} : at<Staged>(scales);
  }

  /// Both rows' scales, times `normalize`.
  NYBBLE_DEVICE void values(Staged staged, const Rows& rows, int k_tile, int step, float (&value)[2]) const {
    value[0] = float_of(staged.word[0]);
    value[1] = float_of(staged.word[1]);
    if (is_nested()) {
      const int block = lesser(scale_tile(p, k_tile) * p.layout.blocks_per_tile + block_of(p, step),
                               p.layout.blocks_per_row - 1);
      NYBBLE_UNROLL
      for (int side = 0; side < 2; ++side) {
        const uint32_t group =
            static_cast<uint32_t>(rows.into_group[side] + block) / NestedScales::kBlockSize;
        const float entry = at<float>(tables, dot_bytes(staged.word[0], 4U << (side * 8), kPairTableBytes));
        value[side] = NestedScales::decode(entry, rows.nested[side][group], rows.offset);
      }
    }
    if constexpr (!kIsBf16<T>) {
      for (float& v : value) v *= p.constants.normalize;
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Scale scale(Staged staged, const Rows& rows, int k_tile, int step) const {
    float value[2];
    values(staged, rows, k_tile, step, value);
    // Truncating cannot overflow, and the low term makes up for it.
    const uint32_t high = kIsBf16<T> ? bits_of(value[0]) >> 16 | (bits_of(value[1]) & 0xFFFF0000)
                                     : round_pair<T>(value[0], value[1]);
    return {high,
            round_pair<T>(value[0] - widen<T>(high, Half::kLow), value[1] - widen<T>(high, Half::kHigh))};
  }

  NYBBLE_DEVICE void tile_scales(const uint8_t* tile, int row, const Rows& rows, int k_tile,
                                 Scale (&scales)[kTileSteps]) const {
    const auto of_step = [&](int step) {
      return scale(read_step(tile + scale_offset(p, row, step)), rows, k_tile, step);
    };
    scales[0] = scales[1] = of_step(0);
    scales[2] = scales[3] = p.layout.blocks_per_tile == 1 ? scales[0] : of_step(2);
  }

  /// Four pairs, not yet scaled.
  [[nodiscard]] NYBBLE_DEVICE Chunk entries(uint32_t word) const {
    Chunk result;
    NYBBLE_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      result.word[pair] =
          at<uint32_t>(tables, dot_bytes(word, uint32_t{kEntryBytes} << (pair * 8), thread_index() % 32 * 4));
    }
    return result;
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, int word, Scale scale) const {
    Chunk pairs = entries(codes->word[word]);
    NYBBLE_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const auto half = static_cast<Half>(pair % 2);
      uint32_t& entry = pairs.word[pair];
      entry = multiply_add_pairs<T>(entry, broadcast(scale.high, half),
                                    multiply_pairs<T>(entry, broadcast(scale.low, half)));
    }
    return pairs;
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE bool is_nested() const { return p.layout.scale_bytes == 1; }
  static NYBBLE_DEVICE int block_of(const Problem& p, int step) {
    return step / 2 & (p.layout.blocks_per_tile - 1);
  }
};

#ifndef NYBBLE_PLATFORM_HIP  // AMD has no ldmatrix.
/// A thread's part of one strip of a tile in shared memory, with K in its natural order.
template <class Decode>
struct StagedStrip {
  Chunk words[Decode::kChunks];
  typename Decode::Scale scales[kTileSteps];

  /// `codes` is the strip's first plane, and `row` the first of the thread's two in `scale_tile`.
  NYBBLE_DEVICE StagedStrip(const Decode& decoder, const uint8_t* codes, int plane_bytes,
                            const uint8_t* scale_tile, int row, const typename Decode::Rows& rows,
                            int k_tile) {
    NYBBLE_UNROLL
    for (int c = 0; c < Decode::kChunks; ++c) {
      words[c] =
          load_matrices(codes + c * plane_bytes + chunk_offset(lane_index() % 8 * 2, lane_index() / 8));
    }
    decoder.tile_scales(scale_tile, row, rows, k_tile, scales);
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Decode& decoder, int step) const {
    return decoder.operand(words, step, scales[step]);
  }
};
#endif

/// Multiplies sums in mma order, where elements 0 and 1 of every four are the first row's.
template <int kCount>
NYBBLE_DEVICE void scale_sums(float* sums, const float (&factor)[2]) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= factor[i / 2 % 2];
}

}  // namespace nybble::gpu
