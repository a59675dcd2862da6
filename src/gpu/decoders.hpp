#pragma once

// From a slot's codes to a tensor core's left operand, in registers. `T` is the activation type, and
// decode_constants.cpp explains the scaling.
//
// A kernel makes one Decoder, and for each pair of rows that a thread holds, a `Rows`. Then for each tile it
// `read`s the pair's scales from shared memory, turns them into `scales`, and calls `operand` for each step.

#include "gpu/multiply.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {

template <class T>
inline constexpr bool kIsBf16 = std::is_same_v<T, BFloat16>;

/// Four pairs worth their codes times 2^-126 in bfloat16, or 2^-14 in float16. See E2M1Word.
template <class T>
NYBBLE_DEVICE Chunk e2m1_pairs(uint32_t word) {
  const auto pair = [](uint32_t bits) {
    if constexpr (kIsBf16<T>) return bits & E2M1Word::kPairMask;
    else return select_bits(0x80008000, bits, bits << 3) & 0x8E008E00;
  };
  const uint32_t rest = select_bits(E2M1Word::kNearMask, funnel_left(word, word, E2M1Word::kNear),
                                    funnel_left(word, word, E2M1Word::kFar));
  return {{pair(word), pair(word << 3), pair(rest), pair(rest << 3)}};
}

/// Four pairs of 8-bit floats, moved into the fields of a 16-bit type. Sign extension puts the sign in place
/// whatever the shift.
NYBBLE_DEVICE Chunk fp8_pairs(const Chunk* codes, int step, const DecodeConstants& constants) {
  const uint32_t* words = codes[step / 2].word + step % 2 * 2;
  const auto place = [&](uint32_t pair) { return pair * constants.element_multiplier & constants.element_mask; };
  return {{place(widen_signed_bytes<0>(words[0])), place(widen_signed_bytes<1>(words[0])),
           place(widen_signed_bytes<0>(words[1])), place(widen_signed_bytes<1>(words[1]))}};
}

/// Even pairs belong to the first row, and odd ones to the second.
template <class T>
NYBBLE_DEVICE Chunk scale_pairs(const Chunk& pairs, uint32_t first_row, uint32_t second_row) {
  return {{multiply_pairs<T>(pairs.word[0], first_row), multiply_pairs<T>(pairs.word[1], second_row),
           multiply_pairs<T>(pairs.word[2], first_row), multiply_pairs<T>(pairs.word[3], second_row)}};
}

/// What a decoder does unless it says otherwise.
template <int kCodeBits, int kScalesPerRow>
struct DecoderBase {
  static constexpr int kChunks = kCodeBits / 4;
  static constexpr bool kScalesSums = false;

  struct Rows {};

  const Multiply& p;
  uint8_t* tables;

  /// As in TileLayout, but known when compiling.
  static NYBBLE_DEVICE int scale_tile(const Multiply& /*p*/, int k_tile) { return k_tile; }
  static NYBBLE_DEVICE int scale_tile_bytes(const Multiply& /*p*/) { return kScalesPerRow * kPanelRows; }

  /// Reads no global memory, so it may run before the previous kernel ends. All threads call it.
  NYBBLE_DEVICE void prepare() const {}
  /// The rest of the set-up, by the block's first `threads` threads: those that decode.
  NYBBLE_DEVICE void finish_preparing(int /*threads*/) const {}
  /// `row` and the next, of `matrix`. They may lie in the padding.
  [[nodiscard]] NYBBLE_DEVICE Rows rows(int /*matrix*/, int /*row*/, int /*first_tile*/) const { return {}; }
};

template <Decoding kDecoding, class T>
struct Decoder;

template <class T>
struct Decoder<Decoding::kNvfp4, T> : DecoderBase<4, 4> {
  using Staged = uint64_t;

  struct Scales {
    uint32_t pair[2][2];  ///< [row][step % 2], with steps 0 and 1 in the low halves.
  };

  [[nodiscard]] NYBBLE_DEVICE Staged read(const uint8_t* tile, int row, Rows /*rows*/, int /*k_tile*/) const {
    return at<Staged>(tile, row * 4);
  }

  [[nodiscard]] NYBBLE_DEVICE Scales scales(Staged bytes) const {
    const auto widen_two = [](uint32_t word, int step) -> uint32_t {
      if constexpr (kIsBf16<T>) return select_bits(0x0FF00FF0, step == 0 ? word << 4 : word >> 4, 0x70007000);
      else return (step == 0 ? word << 7 : word >> 1) & 0x7F807F80;
    };
    const auto first = static_cast<uint32_t>(bytes);
    const auto second = static_cast<uint32_t>(bytes >> 32);
    return {{{widen_two(first, 0), widen_two(first, 1)}, {widen_two(second, 0), widen_two(second, 1)}}};
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, const Scales& s, int step) const {
    const auto half = static_cast<Half>(step / 2);
    return scale_pairs<T>(e2m1_pairs<T>(codes->word[step]), broadcast(s.pair[0][step % 2], half),
                          broadcast(s.pair[1][step % 2], half));
  }
};

template <int kCodeBits, class T>
struct MxDecoder : DecoderBase<kCodeBits, 2> {
  using Rows = typename DecoderBase<kCodeBits, 2>::Rows;
  using Staged = uint32_t;

  struct Scales {
    uint32_t pair[2];  ///< By block, with the first row in the low half.
  };

  [[nodiscard]] NYBBLE_DEVICE Staged read(const uint8_t* tile, int row, Rows /*rows*/, int /*k_tile*/) const {
    return at<Staged>(tile, row * 2);
  }

  [[nodiscard]] NYBBLE_DEVICE Scales scales(Staged staged) const {
    const auto multipliers = [&](uint32_t bytes) {
      const DecodeConstants& constants = this->p.constants;
      // Only blocks of zeros lie below the floor, but their exponent must not wrap to infinity's.
      bytes &= 0x00FF00FF;
      if constexpr (!kIsBf16<T> || kCodeBits == 8) bytes = max_halves(bytes, constants.scale_floor);
      return bytes * (kIsBf16<T> ? 128 : 1024) + constants.scale_bias;
    };
    return {{multipliers(staged), multipliers(staged >> 8)}};
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, const Scales& s, int step) const {
    const Chunk pairs = kCodeBits == 4 ? e2m1_pairs<T>(codes->word[step]) : fp8_pairs(codes, step, this->p.constants);
    return scale_pairs<T>(pairs, broadcast(s.pair[step / 2], Half::kLow), broadcast(s.pair[step / 2], Half::kHigh));
  }
};

template <class T>
struct Decoder<Decoding::kMxfp4, T> : MxDecoder<4, T> {};

template <class T>
struct Decoder<Decoding::kMxfp8, T> : MxDecoder<8, T> {};

/// fp8's scales have too many bits to enter with the weights, so they apply to the sums: a row's sums are
/// kept in units of its current scale.
template <class T>
struct Decoder<Decoding::kFp8, T> : DecoderBase<8, 0> {
  static constexpr bool kScalesSums = true;

  struct Staged {};
  struct Rows {
    int64_t first_index[2];
    float scale[2];
    int block;
  };

  [[nodiscard]] NYBBLE_DEVICE Rows rows(int matrix, int row, int first_tile) const {
    const Encoded& q = p.w.encoded;
    const auto height = static_cast<uint32_t>(q.rows);
    const auto block_height = static_cast<uint32_t>(q.block_rows);
    Rows result{.block = lesser(first_tile, p.layout.k_tiles - 1) >> p.constants.sum_shift};
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const uint32_t block_row = matrix * ceil_div(height, block_height) + lesser<uint32_t>(row + side, height - 1) / block_height;
      result.first_index[side] = int64_t{block_row} * (((p.layout.k_tiles - 1) >> p.constants.sum_shift) + 1);
      result.scale[side] = q.scale<Fp8>(result.first_index[side] + result.block);
    }
    return result;
  }

  /// If `k_tile` has new scales, calls `rescale` with what each row's sums must be multiplied by.
  template <class Rescale>
  NYBBLE_DEVICE void enter(Rows& rows, int k_tile, Rescale&& rescale) const {
    if (k_tile >> p.constants.sum_shift == rows.block) return;
    rows.block = k_tile >> p.constants.sum_shift;
    float ratio[2];
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float next = p.w.encoded.scale<Fp8>(rows.first_index[side] + rows.block);
      ratio[side] = divide_roughly(rows.scale[side], next);
      rows.scale[side] = next;
    }
    rescale(ratio);
  }

  [[nodiscard]] NYBBLE_DEVICE Staged read(const uint8_t* /*tile*/, int /*row*/, const Rows& /*rows*/, int /*k_tile*/) const {
    return {};
  }
  [[nodiscard]] NYBBLE_DEVICE Staged scales(Staged none) const { return none; }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, Staged /*scales*/, int step) const {
    return scale_pairs<T>(fp8_pairs(codes, step, p.constants), p.constants.scale_bias, p.constants.scale_bias);
  }
};

/// A byte of codes indexes a table of pairs. Each bank has its own copy, so look-ups never conflict.
/// The scale enters as two terms, so that a weight is rounded twice: in the table, and once it is scaled.
template <class T>
struct Decoder<Decoding::kCodeBook, T> : DecoderBase<4, 0> {
  static constexpr int kEntryBytes = 128;
  static constexpr int kPairTableBytes = 256 * kEntryBytes;
  static_assert(kPairTableBytes + 256 * sizeof(float) == table_bytes(Decoding::kCodeBook));

  struct Terms {
    uint32_t high, low;  ///< Each with the first row in the low half.
  };
  struct Staged {
    Terms block[2];
  };
  struct Rows {
    int64_t first_block[2];
    int last_block;
    float offset;
  };

  static NYBBLE_DEVICE int scale_tile(const Multiply& p, int k_tile) { return k_tile >> p.layout.scale_shift; }
  static NYBBLE_DEVICE int scale_tile_bytes(const Multiply& p) { return p.layout.scale_tile_bytes(); }

  NYBBLE_DEVICE void prepare() const {
    for (uint32_t i = thread_index(); i < kPairTableBytes / sizeof(Chunk); i += block_threads()) {
      const uint32_t byte = i / (kEntryBytes / sizeof(Chunk));
      const uint32_t pair = p.constants.book[byte % 16] | p.constants.book[byte / 16] << 16;
      at<Chunk>(tables, i * sizeof(Chunk)) = {{pair, pair, pair, pair}};
    }
  }

  NYBBLE_DEVICE void finish_preparing(int threads) const {
    if (const float* book = p.w.encoded.code_book) {
      for (uint32_t i = thread_index(); i < 256; i += threads) at<float>(tables, kPairTableBytes + i * 4) = book[i];
    }
    sync_first(threads);
  }

  [[nodiscard]] NYBBLE_DEVICE Rows rows(int matrix, int row, int /*first_tile*/) const {
    const Encoded& q = p.w.encoded;
    if (q.nested_scales == nullptr) return {};
    const int blocks = static_cast<int>(q.cols) / static_cast<int>(q.block_cols);
    const auto first_block = [&](int r) { return (matrix * q.rows + lesser<int64_t>(r, q.rows - 1)) * blocks; };
    return {{first_block(row), first_block(row + 1)}, blocks - 1, *q.nested_offset};
  }

  [[nodiscard]] NYBBLE_DEVICE Staged scales(const Staged& staged) const { return staged; }

  [[nodiscard]] NYBBLE_DEVICE Staged read(const uint8_t* tile, int row, const Rows& rows, int k_tile) const {
    const Terms first = terms(tile, row, rows, k_tile, 0);
    return {{first, p.layout.blocks_per_tile == 1 ? first : terms(tile, row, rows, k_tile, 1)}};
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, const Staged& s, int step) const {
    const Terms& scale = s.block[step / 2];
    Chunk result;
    NYBBLE_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const uint32_t offset = dot_bytes(codes->word[step], uint32_t{kEntryBytes} << (pair * 8), thread_index() % 32 * 4);
      const uint32_t entry = at<uint32_t>(tables, offset);
      const auto half = static_cast<Half>(pair % 2);
      result.word[pair] = multiply_add_pairs<T>(entry, broadcast(scale.high, half),
                                                multiply_pairs<T>(entry, broadcast(scale.low, half)));
    }
    return result;
  }

 private:
  NYBBLE_DEVICE Terms terms(const uint8_t* tile, int row, const Rows& rows, int k_tile, int block) const {
    const int blocks_per_tile = p.layout.blocks_per_tile;
    float scale[2];
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int place = (row + side) * blocks_per_tile + block;
      if (const float* nested = p.w.encoded.nested_scales) {
        const int in_row = lesser((k_tile >> p.layout.scale_shift) * blocks_per_tile + block, rows.last_block);
        const auto index = static_cast<uint64_t>(rows.first_block[side] + in_row);
        scale[side] = NestedScales::decode(at<float>(tables, kPairTableBytes + tile[place] * 4),
                                           nested[index / NestedScales::kBlockSize], rows.offset);
      } else {
        scale[side] = at<float>(tile, place * 4);
      }
      if constexpr (!kIsBf16<T>) scale[side] *= p.constants.normalize;
    }
    // Truncating cannot overflow, and the low term makes up for it.
    const uint32_t high = kIsBf16<T> ? bits_of(scale[0]) >> 16 | (bits_of(scale[1]) & 0xFFFF0000)
                                     : round_pair<T>(scale[0], scale[1]);
    return {high, round_pair<T>(scale[0] - widen<T>(high, Half::kLow), scale[1] - widen<T>(high, Half::kHigh))};
  }
};

/// Multiplies sums in mma order, where elements 0 and 1 of every four are the first row's.
template <int kCount>
NYBBLE_DEVICE void scale_sums(float* sums, const float (&factor)[2]) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= factor[i / 2 % 2];
}

}  // namespace nybble::gpu
