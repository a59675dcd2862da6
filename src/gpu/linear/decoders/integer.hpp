#pragma once

// int4 and int8. A byte in the low bits of a 16-bit float reads as itself times a tiny power of two, for
// subnormals and the first normal numbers are evenly spaced. A mask therefore converts a pair of codes. It
// leaves int4's second row in the byte's top nibble, 16 times too large, which a later factor corrects.
//
// The difference from the zero point is exact. It is taken in float16, which is quicker, whatever the type:
// until it is lifted, its bits are the same in both. A weight is rounded twice: its scale, and then the
// product.

#include "gpu/linear/decoders/interface.hpp"

namespace nybble::gpu {

/// How to read a row pair's scales, whatever their type, without a branch in the main loop.
struct IntegerConstants {
  uint32_t selectors[2];  ///< For permute_bytes: each row's bfloat16 or float32, as a float32.
  uint32_t are_float16;
  uint32_t has_zero_points;
  uint32_t zero_point_selector;  ///< See negated_zero_points.
};

template <class F, class T, bool kMayHaveZeroPoints>
struct IntegerDecoder : VariableBlocksBase<F, IntegerConstants> {
  using Base = VariableBlocksBase<F, IntegerConstants>;
  using Base::p;

  static constexpr bool kHasEntries = kMayHaveZeroPoints;

  /// Where the rows' first scales and zero points lie in their strip of a scale tile.
  struct RowState {
    int scales_at, zero_points_at;
  };
  /// Both rows' scales, in one word unless they are float32, and both zero points, a byte each.
  struct Staged {
    uint32_t scales[2];
    uint32_t zero_points;
  };
  /// Each has the first row in its low half.
  struct Scale {
    uint32_t multipliers, offsets;
  };

  static IntegerConstants constants_for(const Problem& problem) {
    const QuantizedView& q = problem.w.quantized;
    const bool are_wide = q.scale_dtype == DType::kFloat32;
    return {{are_wide ? 0x3210U : 0x1044U, are_wide ? 0x7654U : 0x3244U},
            q.scale_dtype == DType::kFloat16,
            q.has_zero_points,
            q.has_zero_points ? 0x4140U : 0x4545U};
  }

  [[nodiscard]] NYBBLE_DEVICE RowState rows(const Piece& /*piece*/, const Work& /*work*/, int row,
                                            int /*first_tile*/) const {
    row %= kStripRows;
    const int scales_at = p.layout.offset_of_scale(row, 0);
    return {scales_at, scales_at + to_zero_points(row, 0)};
  }

  [[nodiscard]] NYBBLE_DEVICE Staged read_step(const uint8_t* scales, int row, int step) const {
    return read(scales, scales + to_zero_points(row, Base::block_of(p, step)));
  }

  /// The same, of a whole scale tile.
  [[nodiscard]] NYBBLE_DEVICE Staged read_staged(const uint8_t* tile, int row, RowState rows,
                                                 int step) const {
    const uint8_t* strip = tile + row / kStripRows * p.layout.scale_strip_bytes;
    // A second block's pair of scales follows the first's, and `step` is 0 or 2.
    return read(strip + rows.scales_at + step * p.layout.scale_bytes, strip + rows.zero_points_at + step);
  }

  [[nodiscard]] NYBBLE_DEVICE Scale scale(Staged staged, RowState /*rows*/, int /*k_tile*/,
                                          int /*step*/) const {
    const float normalize = this->rescaling.normalize;
    return scale_of(value_of(staged, Half::kLow) * normalize,
                    value_of(staged, Half::kHigh) * (kTakesOneStep ? normalize / 16 : normalize),
                    negated_zero_points(staged));
  }

  static NYBBLE_DEVICE Scale scale_of(float first, float second, uint32_t negated) {
    const uint32_t multipliers = round_pair<T>(first, second);
    if constexpr (kTakesOneStep)
      return {multipliers, scale_pairs<T>(multipliers, kSigns | kMiddle << 20 | kMiddle)};
    return {multipliers, kLift == 0 ? negated : scale_pairs<T>(negated, power_pair(kLift))};
  }

  /// As a pair of subnormals.
  [[nodiscard]] NYBBLE_DEVICE uint32_t negated_zero_points(const Staged& staged) const {
    if constexpr (!kMayHaveZeroPoints) return kSigns | both_halves(kMiddle);
    return permute_bytes(staged.zero_points, kMiddle << 8 | kSigns >> 24,
                         this->constants.zero_point_selector);
  }

  NYBBLE_DEVICE void tile_scales(const uint8_t* tile, int row, RowState rows, int k_tile,
                                 Scale (&scales)[kTileSteps]) const {
    this->fill_steps(scales,
                     [&](int step) { return scale(read_staged(tile, row, rows, step), rows, k_tile, step); });
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, int word, Scale scale) const {
    Chunk pairs = placed(codes, word);
    NYBBLE_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const auto row = static_cast<Half>(pair % 2);
      const uint32_t multiplier = broadcast(scale.multipliers, row);
      const uint32_t offset = broadcast(scale.offsets, row);
      const uint32_t lift = power_pair(F::kBits == 4 && row == Half::kHigh ? kLift - 4 : kLift);
      uint32_t& bits = pairs.word[pair];
      bits = kTakesOneStep ? multiply_add_pairs<T>(bits, multiplier, offset)
                           : multiply_pairs<T>(multiply_add_pairs<Float16>(bits, lift, offset), multiplier);
    }
    return pairs;
  }

  /// Four pairs, less their zero points and lifted out of the subnormals, but not yet scaled.
  [[nodiscard]] NYBBLE_DEVICE Chunk entries(const Chunk* codes, int word, Staged staged) const {
    const uint32_t offsets = scale_pairs<T>(negated_zero_points(staged), power_pair<T>(kFullLift));
    Chunk pairs = placed(codes, word);
    NYBBLE_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      pairs.word[pair] = multiply_add_pairs<T>(pairs.word[pair],
                                               power_pair<T>(kFullLift - (F::kBits == 4 ? pair % 2 * 4 : 0)),
                                               broadcast(offsets, static_cast<Half>(pair % 2)));
    }
    return pairs;
  }

  /// What the sums of both rows' `entries` are multiplied by.
  NYBBLE_DEVICE void values(Staged staged, RowState /*rows*/, int /*k_tile*/, int /*step*/,
                            float (&value)[2]) const {
    const float unlift = kIsBf16<T> ? 0x1p-127F : 1;
    value[0] = value_of(staged, Half::kLow) * this->rescaling.normalize * unlift;
    value[1] = value_of(staged, Half::kHigh) * this->rescaling.normalize * unlift;
  }

  /// A row's scale, as it is stored.
  [[nodiscard]] NYBBLE_DEVICE float value_of(const Staged& staged, Half row) const {
    const IntegerConstants& how = this->constants;
    const float narrow = widen<Float16>(staged.scales[0], row);
    const float wide =
        float_of(permute_bytes(staged.scales[0], staged.scales[1], how.selectors[static_cast<int>(row)]));
    return how.are_float16 != 0 ? narrow : wide;
  }

 private:
  static constexpr uint32_t kSigns = 0x80008000;
  static constexpr uint32_t kMiddle = 1U << (F::kBits - 1);  ///< The zero point of a symmetric weight.
  static constexpr int kLift = integer_lift({kIsBf16<T>});
  /// A power of two times the scale is exact, so that one fused step can subtract and scale.
  static constexpr bool kTakesOneStep = F::kBits == 4 && !kMayHaveZeroPoints && kLift == 0;

  static constexpr int kFullLift = NarrowType{kIsBf16<T>}.bias;

  template <class Type = Float16>
  static constexpr uint32_t power_pair(int exponent) {
    constexpr NarrowType kType{kIsBf16<Type>};
    return both_halves(exponent + kType.bias) << kType.mantissa_bits;
  }

  /// From a row pair's scales. If there are none, the scales are read in their place, and go unused: a load
  /// under a condition would hold up those that follow it.
  [[nodiscard]] NYBBLE_DEVICE int to_zero_points(int row, int block) const {
    return (p.layout.offset_of_zero_point(row, block) - p.layout.offset_of_scale(row, block)) *
           static_cast<int>(this->constants.has_zero_points);
  }

  [[nodiscard]] NYBBLE_DEVICE Staged read(const uint8_t* scales, const uint8_t* zero_points) const {
    return {{at<uint32_t>(scales), p.layout.scale_bytes == 4 ? at<uint32_t>(scales, 4) : 0},
            kMayHaveZeroPoints ? at<uint16_t>(zero_points) : kMiddle * 0x0101};
  }

  /// See Int4Word.
  static NYBBLE_DEVICE Chunk placed(const Chunk* codes, int word) {
    const uint32_t near = codes[0].word[word];
    const uint32_t far = F::kBits == 4 ? near >> 8 : codes[Base::kChunks - 1].word[word];
    if constexpr (F::kBits == 4)
      return {{near & 0x000F000F, near & 0x00F000F0, far & 0x000F000F, far & 0x00F000F0}};
    return {{widen_bytes<0>(near), widen_bytes<1>(near), widen_bytes<0>(far), widen_bytes<1>(far)}};
  }

  /// Bytes `2 * kPair` and the next, each in the low bits of a half.
  template <int kPair>
  static NYBBLE_DEVICE uint32_t widen_bytes(uint32_t word) {
    return permute_bytes(word, 0, 0x4140 + 0x0202 * kPair);
  }
};

template <class T>
struct Decoder<Decoding::kInt4, T> : IntegerDecoder<Int4, T, false> {};

template <class T>
struct Decoder<Decoding::kAsymmetricInt4, T> : IntegerDecoder<Int4, T, true> {};

template <class T>
struct Decoder<Decoding::kInt8, T> : IntegerDecoder<Int8, T, true> {};

}  // namespace nybble::gpu
