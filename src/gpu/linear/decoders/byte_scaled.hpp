#pragma once

// nvfp4 and MX: the formats whose scale is a byte that a few integer operations make a multiplier.

#include "gpu/linear/decoders/minifloat_pairs.hpp"

namespace nybble::gpu {

template <class F, class T>
struct ByteScaledDecoder : DecoderBase<F, kTileCols / F::kBlockSize, BytePlacement> {
  static constexpr int kBlocks = kTileCols / F::kBlockSize;
  using RowState = typename DecoderBase<F, kBlocks, BytePlacement>::RowState;

  static BytePlacement constants_for(const Problem& p) {
    if constexpr (F::kBits == 4) return {};
    return facts_of(p.w.quantized.format).element == ElementKind::kE5M2 ? BytePlacement::of<E5M2, T>()
                                                                        : BytePlacement::of<E4M3, T>();
  }

  [[nodiscard]] NYBBLE_DEVICE RowMultipliers scale(uint32_t staged, RowState /*rows*/, int /*k_tile*/,
                                                   int /*step*/) const {
    return multipliers(staged, Half::kLow);
  }

  NYBBLE_DEVICE void tile_scales(const uint8_t* tile, int row, RowState /*rows*/, int /*k_tile*/,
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
    static_assert(HasMinifloatCodes<F>);
    if constexpr (F::facts().element == ElementKind::kE2M1)
      return scale.apply<T>(e2m1_pairs<T>(codes->word[word]));
    else
      return scale.apply<T>(fp8_pairs(codes[0].word[word], codes[1].word[word], this->constants));
  }

 private:
  /// Each half of `bytes` holds one block's scales for both rows. Two blocks cost no more than one.
  [[nodiscard]] NYBBLE_DEVICE RowMultipliers multipliers(uint32_t bytes, Half block) const {
    const auto of_row = [&](int side) -> uint32_t {
      if constexpr (HasExponentScales<F>) {
        uint32_t exponents = bytes >> (side * 8) & 0x00FF00FF;
        // Only blocks of zeros lie below the floor, but their exponent must not wrap to infinity's.
        if constexpr (!kIsBf16<T> || F::kBits == 8)
          exponents = max_halves(exponents, this->rescaling.scale_floor);
        return exponents * (kIsBf16<T> ? 128 : 1024) + this->rescaling.scale_bias;
      } else if constexpr (kIsBf16<T>) {
        return select_bits(0x0FF00FF0, side == 0 ? bytes << 4 : bytes >> 4, 0x70007000);
      } else {
        return (side == 0 ? bytes << 7 : bytes >> 1) & 0x7F807F80;
      }
    };
    return {broadcast(of_row(0), block), broadcast(of_row(1), block)};
  }
};

template <class T>
struct Decoder<Decoding::kNvfp4, T> : ByteScaledDecoder<Nvfp4, T> {};

template <class T>
struct Decoder<Decoding::kMxfp4, T> : ByteScaledDecoder<Mxfp4, T> {};

template <class T>
struct Decoder<Decoding::kMxfp8, T> : ByteScaledDecoder<Mxfp8, T> {};

}  // namespace nybble::gpu
