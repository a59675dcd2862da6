#pragma once

// Decoders that round no weight, for activations with more bits than bfloat16.

#include "gpu/linear/decoders/decoders.hpp"

namespace nybble::gpu {

/// Only a scale's sign and exponent enter with the integers. The sums are kept in units of its mantissa, as
/// fp8's are in units of its scale.
template <class Base>
struct KeptIntegerDecoder : Base {
  static constexpr bool kScalesSums = true;

  struct RowState : Base::RowState {
    float scale[2] = {1, 1};
    float coming[2][2] = {};  ///< The mantissas in each half of the tile...
    bool are_new = false;     ///< ...until the first half's are taken.
  };

  [[nodiscard]] NYBBLE_DEVICE RowState rows(const Piece& piece, const Work& work, int row, int tile) const {
    return {Base::rows(piece, work, row, tile)};
  }

  NYBBLE_DEVICE void tile_scales(const uint8_t* tile, int row, RowState& rows, int /*k_tile*/,
                                 typename Base::Scale (&scales)[kTileSteps]) const {
    constexpr uint32_t kFraction = 0x007FFFFF;
    rows.are_new = true;
    this->fill_steps(scales, [&](int step) {
      const auto staged = this->read_staged(tile, row, rows, step);
      float powers[2];
      NYBBLE_UNROLL
      for (int side = 0; side < 2; ++side) {
        const uint32_t bits =
            bits_of(this->value_of(staged, static_cast<Half>(side)) * this->rescaling.normalize);
        powers[side] = float_of(bits & ~kFraction);
        rows.coming[step / 2][side] = float_of((bits & kFraction) | bits_of(1.0F));
      }
      return Base::scale_of(powers[0], powers[1], this->negated_zero_points(staged));
    });
  }

  /// As fp8's.
  NYBBLE_DEVICE bool advance(RowState& rows, int /*k_tile*/, float (&ratio)[2], int half) const {
    if (half == 0 ? !std::exchange(rows.are_new, false) : this->p.layout.blocks_per_tile == 1) return false;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float next = rows.coming[half][side];
      ratio[side] = std::exchange(rows.scale[side], next) * reciprocal_roughly(next);
    }
    return true;
  }
};

/// Gives an entry as the exact sum of `kTerms` operands, and leaves the scale to the sums. Each further term
/// has a table of its own, after those of the usual decoder.
struct KeptBookDecoder : Decoder<Decoding::kCodeBook, BFloat16> {
  static constexpr int kTerms = kMostTerms;
  static constexpr int kTableBytes = Decoder::kTableBytes + (kTerms - 1) * kPairTableBytes;

  NYBBLE_DEVICE void prepare(const Piece* pieces, int count, int threads) const {
    float rest = p.nibble_values[lane_index() % 16];
    NYBBLE_UNROLL
    for (int term = 1; term < kTerms; ++term) {
      rest -= widen<BFloat16>(round_pair<BFloat16>(rest, 0), Half::kLow);
      fill_pairs(table_of(term), round_pair<BFloat16>(rest, 0), threads);
    }
    Decoder::prepare(pieces, count, threads);
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk term(const Chunk* codes, int word, int term) const {
    return look_up(table_of(term), codes->word[word]);
  }

 private:
  static constexpr int table_of(int term) {
    return term == 0 ? 0 : Decoder::kTableBytes + (term - 1) * kPairTableBytes;
  }
};

}  // namespace nybble::gpu
