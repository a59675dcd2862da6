#pragma once

// Decoders for 8-bit activations. They turn a thread's chunk, one step of two rows, into the left operands of
// two instructions that each take 32 bytes of K. rounding.hpp has the order of the columns.
//
// A kernel `enter`s each span, which gives the factors for its sums. It then takes each tile in two steps, so
// that it can put other work between them: `FetchedTile::of` reads shared memory, and `operands` only
// computes.

#include "gpu/linear/decoders/byte_scaled.hpp"
#include "gpu/linear/decoders/fp8.hpp"
#include "gpu/linear/decoders/integer.hpp"
#include "gpu/linear/rounding.hpp"

namespace nybble::gpu {

template <Decoding kDecoding, Activations kRounding>
struct ByteDecoder;

template <Activations kRounding>
using ByteSum = std::conditional_t<kRounding == Activations::kInt8, int, float>;

/// Word w of a chunk gives both rows' words of operand w / 2.
struct ByteOperands {
  Chunk a[2];

  NYBBLE_DEVICE uint32_t& of(int word, int row) { return a[word / 2].word[word % 2 * 2 + row]; }
};

/// What each row's sums of a span are multiplied by.
using RowFactors = std::array<float, 2>;

/// How often a row's factor changes along K.
enum class Scaling : uint8_t {
  kOnce,
  kBySpan,
  kEither,  ///< See `scales_once`.
};

/// For each tile of a span: its scale tile, plus the decoder's `scales_of_rows`.
using ScalePlaces = std::array<const uint8_t*, kSpanTiles>;

/// nvfp4 and mxfp4, whose blocks are shorter than a span. Each block's scale enters with its codes, through a
/// table of its eight magnitudes as E4M3, once the weight's largest scale is moved to the top of that range.
///
/// mxfp4 is then exact for 14 binades. nvfp4's products have six bits, and round to four. They are divided by
/// 6, so that the codes 6, 3 and 1.5, which weigh most, are the ones that stay exact.
template <class F>
struct TabledDecoder : ByteScaledDecoder<F, BFloat16> {
  using Base = ByteScaledDecoder<F, BFloat16>;
  using typename Base::RowState;

  /// Magnitudes 0 to 3, and 4 to 7.
  struct alignas(8) Table {
    uint32_t low, high;
  };
  using TileKey = std::array<Table, 2>;
  static constexpr int kTableBytes = 256 * sizeof(Table);
  static constexpr Scaling kScaling = Scaling::kOnce;

  struct SpanScales {
    RowFactors factors;
    uint32_t first_table;        ///< Of the scale byte 0.
    uint32_t bytes[kSpanTiles];  ///< Both rows' scales.
  };

  static NYBBLE_DEVICE int scales_of_rows(const Problem& p, int row) {
    return Base::scale_offset(p, row, lane_index() % 4);
  }

  NYBBLE_DEVICE void prepare(const Piece* /*pieces*/, int /*count*/, int threads) const {
    NYBBLE_NO_UNROLL
    for (int index = static_cast<int>(thread_index()); index < 256; index += threads) {
      // See NormalScale for nvfp4's bytes.
      const float step = HasExponentScales<F> ? power_of_two(greater(index - kIndexOfOne, -126))
                                              : float_of((index << 20) + bits_of(0x1p-22F)) * (1.0F / 6);
      const auto two = [&](float a, float b) { return saturate_two<E4M3>(a * step, b * step); };
      at<Table>(this->tables, index * sizeof(Table)) = {two(0, 0.5F) | two(1, 1.5F) << 16,
                                                        two(2, 3) | two(4, 6) << 16};
    }
    sync_first(threads);
  }

  [[nodiscard]] NYBBLE_DEVICE SpanScales enter(ScalePlaces tiles, RowState& /*rows*/, int /*k_tile*/) const {
    const int raise = static_cast<int>(magnitude_bits(this->rescaling.normalize) >> 23) - 127;
    const float factor = power_of_two(-raise) * (HasExponentScales<F> ? 1 : 6);
    const int first = HasExponentScales<F> ? raise - 127 + kIndexOfOne : raise * 8;
    return {{factor, factor},
            static_cast<uint32_t>(first * sizeof(Table)),
            {at<uint16_t>(tiles[0]), at<uint16_t>(tiles[1])}};
  }

  [[nodiscard]] NYBBLE_DEVICE TileKey key_of(const SpanScales& span, int tile) const {
    const auto table_of = [&](int row) {
      return at<Table>(this->tables, dot_bytes(span.bytes[tile], sizeof(Table) << row * 8, span.first_table));
    };
    return {table_of(0), table_of(1)};
  }

  /// See E2M1Word. Two words at a time, as the lower and the upper bytes of their halves.
  static NYBBLE_DEVICE ByteOperands operands(const Chunk* codes, const TileKey& tables) {
    ByteOperands result;
    NYBBLE_UNROLL
    for (int word = 0; word < 4; word += 2) {
      const uint32_t lower = permute_bytes(codes->word[word], codes->word[word + 1], 0x6420);
      const uint32_t upper = permute_bytes(codes->word[word], codes->word[word + 1], 0x7531);
      const uint32_t magnitudes[2] = {select_bits(0x40404040, upper << 6, lower >> 2) & 0x77777777,
                                      select_bits(0x01010101, lower, upper) & 0x77777777};
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const uint32_t signs[2] = {permute_bytes(upper << 4, upper, 0x5140 + 0x2222 * i),
                                   permute_bytes(lower << 6, lower << 2, 0x4051 + 0x2222 * i)};
        NYBBLE_UNROLL
        for (int row = 0; row < 2; ++row) {
          result.of(word + i, row) =
              select_bits(0x80808080, signs[row],
                          look_up_bytes(tables[row].low, tables[row].high, magnitudes[row] >> i * 16));
        }
      }
    }
    return result;
  }

 private:
  static constexpr int kIndexOfOne = 255 - kTopByteExponent<F>;  ///< Among mxfp4's tables.
};

template <>
struct ByteDecoder<Decoding::kNvfp4, Activations::kFp8> : TabledDecoder<Nvfp4> {};

template <>
struct ByteDecoder<Decoding::kMxfp4, Activations::kFp8> : TabledDecoder<Mxfp4> {};

/// Of 8-bit codes, which need only be sorted by row. `flip` is XORed with each.
NYBBLE_DEVICE ByteOperands sorted_bytes(const Chunk* codes, uint32_t flip) {
  ByteOperands result;
  NYBBLE_UNROLL
  for (int i = 0; i < 8; ++i)
    result.of(i / 2, i % 2) =
        permute_bytes(codes[0].word[i / 2], codes[1].word[i / 2], 0x5140 + 0x2222 * (i % 2)) ^
        flip * 0x01010101;
  return result;
}

template <>
struct ByteDecoder<Decoding::kFp8, Activations::kFp8> : Decoder<Decoding::kFp8, BFloat16> {
  static constexpr Scaling kScaling = Scaling::kEither;

  struct TileKey {};
  struct SpanScales {
    RowFactors factors;
  };

  static NYBBLE_DEVICE int scales_of_rows(const Problem& /*p*/, int /*row*/) { return 0; }

  [[nodiscard]] NYBBLE_DEVICE SpanScales enter(ScalePlaces /*tiles*/, RowState& rows, int k_tile) const {
    float unused[2];
    skip(rows, k_tile, k_tile + kSpanTiles, unused, 0);
    return {{rows.scale[0], rows.scale[1]}};
  }

  static NYBBLE_DEVICE TileKey key_of(const SpanScales& /*span*/, int /*tile*/) { return {}; }
  static NYBBLE_DEVICE ByteOperands operands(const Chunk* codes, TileKey /*key*/) {
    return sorted_bytes(codes, 0);
  }
};

/// A code less its zero point is exact in both types. In E4M3 the magnitudes up to 15 are evenly spaced, so
/// that the integer itself is the code of its value times 2^-9.
template <class F, Activations kRounding>
struct IntegerByteDecoder : IntegerDecoder<F, BFloat16, false> {
  using Base = IntegerDecoder<F, BFloat16, false>;
  using typename Base::RowState;

  static constexpr Scaling kScaling = F::kBits == 8 ? Scaling::kEither : Scaling::kBySpan;

  using TileKey = std::array<uint32_t, 2>;  ///< Each row's zero point, in every byte.
  struct SpanScales {
    RowFactors factors;
    TileKey zero_points;
  };

  static NYBBLE_DEVICE int scales_of_rows(const Problem& p, int row) {
    return row / kStripRows * p.layout.scale_strip_bytes;
  }

  [[nodiscard]] NYBBLE_DEVICE SpanScales enter(ScalePlaces tiles, RowState& rows, int /*k_tile*/) const {
    constexpr float kUnit = kRounding == Activations::kFp8 ? 0x1p9F : 1;
    const uint8_t* strip = tiles[0];
    const auto staged = this->read_step(strip + rows.scales_at, 0, 0);
    const uint32_t zero_points = F::kBits == 4 && this->constants.has_zero_points != 0
                                     ? at<uint16_t>(strip, rows.zero_points_at)
                                     : staged.zero_points;
    return {{this->value_of(staged, Half::kLow) * kUnit, this->value_of(staged, Half::kHigh) * kUnit},
            {permute_bytes(zero_points, 0, 0x0000), permute_bytes(zero_points, 0, 0x1111)}};
  }

  static NYBBLE_DEVICE TileKey key_of(const SpanScales& span, int /*tile*/) { return span.zero_points; }

  static NYBBLE_DEVICE ByteOperands operands(const Chunk* codes, const TileKey& zero_points) {
    if constexpr (F::kBits == 8) return sorted_bytes(codes, kInt8Offset);
    constexpr uint32_t kSigns = 0x80808080;
    ByteOperands result;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32_t four = codes->word[i / 2] >> i % 2 * 4 & 0x0F0F0F0F;  // See Int4Word.
      const uint32_t zero = zero_points[i % 2];
      result.of(i / 2, i % 2) = kRounding == Activations::kInt8 ? (four + (kSigns - zero)) ^ kSigns
                                                                : select_bits(kSigns, zero + ~kSigns - four,
                                                                              distance_of_bytes(four, zero));
    }
    return result;
  }
};

template <Activations kRounding>
struct ByteDecoder<Decoding::kInt4, kRounding> : IntegerByteDecoder<Int4, kRounding> {};

template <>
struct ByteDecoder<Decoding::kInt8, Activations::kInt8> : IntegerByteDecoder<Int8, Activations::kInt8> {};

/// Calls `body.operator()<kRounding>()` for each type of activations that has a ByteDecoder.
template <Decoding kDecoding, class Body>
void for_each_rounding(Body body) {
  if constexpr (kDecoding != Decoding::kInt8) body.template operator()<Activations::kFp8>();
  if constexpr (kDecoding == Decoding::kInt4 || kDecoding == Decoding::kInt8)
    body.template operator()<Activations::kInt8>();
}

/// A thread's chunk of a tile, and what else its decoder needs.
template <class Decode>
struct FetchedTile {
  Chunk codes[Decode::kChunks];
  typename Decode::TileKey key;

  static NYBBLE_DEVICE FetchedTile of(const Decode& decoder, const uint8_t* chunk,
                                      const typename Decode::SpanScales& scales, int tile) {
    FetchedTile fetched;
    NYBBLE_UNROLL
    for (int plane = 0; plane < Decode::kChunks; ++plane)
      fetched.codes[plane] = at<Chunk>(chunk, plane * kChunkPlaneBytes);
    fetched.key = decoder.key_of(scales, tile);
    return fetched;
  }

  [[nodiscard]] NYBBLE_DEVICE ByteOperands operands() const { return Decode::operands(codes, key); }
};

/// In place of a Rescaling's `restore`. These decoders do not rescale, but they too misread a weight that the
/// launch is not ready for.
NYBBLE_DEVICE float byte_restore(const Rescaling& rescaling) { return rescaling.serves_bytes() ? 1 : kNan; }

}  // namespace nybble::gpu
