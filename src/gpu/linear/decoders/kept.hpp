#pragma once

// Decoders that round no weight, for activations with more bits than bfloat16. They give a weight before its
// scale as the exact sum of `kTerms` operands, and leave the scale to the sums.

#include "gpu/linear/decoders/decoders.hpp"

namespace nybble::gpu {

/// An integer less its zero point needs one term.
template <Decoding kDecoding>
struct KeptDecoder : Decoder<kDecoding, BFloat16> {
  using Base = Decoder<kDecoding, BFloat16>;
  static constexpr int kTerms = 1;

  [[nodiscard]] NYBBLE_DEVICE Chunk term(const Chunk* codes, int word, typename Base::Staged staged,
                                         int /*term*/) const {
    return this->entries(codes, word, staged);
  }
};

/// Each further term of the code book has a table of its own, after those of the usual decoder.
template <>
struct KeptDecoder<Decoding::kCodeBook> : Decoder<Decoding::kCodeBook, BFloat16> {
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

  [[nodiscard]] NYBBLE_DEVICE Chunk term(const Chunk* codes, int word, Staged /*staged*/, int term) const {
    return look_up(table_of(term), codes->word[word]);
  }

 private:
  static constexpr int table_of(int term) {
    return term == 0 ? 0 : Decoder::kTableBytes + (term - 1) * kPairTableBytes;
  }
};

}  // namespace nybble::gpu
