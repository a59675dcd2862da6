#pragma once

// fp8's scales have too many bits to enter with the weights, so they apply to the sums: a row's sums are kept
// in units of its current scale.

#include "gpu/linear/decoders/minifloat_pairs.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {

struct Fp8Constants {
  BytePlacement placement;
  uint32_t multiplier;  ///< A pair: the power of two that lifts placed elements out of the subnormals.
  int scale_shift;      ///< Half h of tile t uses scale (2t + h) >> scale_shift of its row.
  int last_block;
};

template <class T>
struct Decoder<Decoding::kFp8, T> : DecoderBase<Fp8, 0, Fp8Constants> {
  static constexpr bool kScalesSums = true;

  struct Scale {};
  struct RowState {
    const void* scales[2];  ///< Each row's first.
    float scale[2];
    int block;
    uint32_t following[2];  ///< The bits of the next block's scales, for `advance`.
  };

  static Fp8Constants constants_for(const Problem& problem) {
    constexpr NarrowType kType{kIsBf16<T>};
    const QuantizedView& q = problem.w.quantized;
    return {BytePlacement::of<E4M3, T>(),
            both_halves(kType.top_multiplier<E4M3>() + kType.bias) << kType.mantissa_bits,
            q.block_cols < q.cols ? floor_log2(2 * q.block_cols / kTileCols) : 30,
            static_cast<int>(q.blocks_per_row() - 1)};
  }

  [[nodiscard]] NYBBLE_DEVICE RowState rows(const Piece& piece, const Work& work, int row,
                                            int first_tile) const {
    const int matrix = work.matrix;
    const QuantizedView& q = piece.w.quantized;
    const auto height = static_cast<uint32_t>(q.rows);
    const auto block_height = static_cast<uint32_t>(q.block_rows);
    RowState result{.block = block_of(first_tile, 0)};
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const uint32_t in_matrix = lesser<uint32_t>(row + side, height - 1);
      const uint32_t block_row = block_height == 1
                                     ? matrix * height + in_matrix
                                     : matrix * ceil_div(height, block_height) + in_matrix / block_height;
      result.scales[side] =
          &at<uint8_t>(in_global(q.scales), int64_t{block_row} * (constants.last_block + 1) * scale_bytes());
      result.following[side] = load_scale(result, side, 1);
      result.scale[side] = work.multiplies ? packed_scale<Fp8>(q, load_scale(result, side)) : 0;
    }
    return result;
  }

  /// Whether that half of `k_tile` has new scales. If so, each row's sums must be multiplied by its `ratio`.
  NYBBLE_DEVICE bool enter(RowState& rows, int k_tile, float (&ratio)[2], int half = 0) const {
    if (block_of(k_tile, half) == rows.block) return false;
    rows.block = block_of(k_tile, half);
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      ratio[side] = change(rows.scale[side], load_scale(rows, side));
      prefetch_line(place_of(rows, side, kBlocksAhead));
    }
    return true;
  }

  /// The same for a kernel that skips no block, which then never waits for a scale.
  NYBBLE_DEVICE bool advance(RowState& rows, int k_tile, float (&ratio)[2], int half) const {
    if (block_of(k_tile, half) == rows.block) return false;
    ++rows.block;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      ratio[side] = change(rows.scale[side], rows.following[side]);
      rows.following[side] = load_scale(rows, side, 1);
      prefetch_line(place_of(rows, side, kBlocksAhead));
    }
    return true;
  }

  [[nodiscard]] NYBBLE_DEVICE Scale scale(Staged /*staged*/, const RowState& /*rows*/, int /*k_tile*/,
                                          int /*step*/) const {
    return {};
  }
  NYBBLE_DEVICE void tile_scales(const uint8_t* /*tile*/, int /*row*/, const RowState& /*rows*/,
                                 int /*k_tile*/, Scale* /*scales*/) const {}

  [[nodiscard]] NYBBLE_DEVICE Chunk operand(const Chunk* codes, int word, Scale /*scale*/) const {
    return RowMultipliers{constants.multiplier, constants.multiplier}.apply<T>(
        fp8_pairs(codes[0].word[word], codes[1].word[word], constants.placement));
  }

 private:
  static constexpr int kBlocksAhead = 32;  ///< Scales are not in the tiles, so no copy brings them early.

  [[nodiscard]] NYBBLE_DEVICE int block_of(int k_tile, int half) const {
    return (2 * k_tile + half) >> constants.scale_shift;
  }
  [[nodiscard]] NYBBLE_DEVICE int scale_bytes() const {
    return p.w.quantized.scale_dtype == DType::kFloat32 ? 4 : 2;
  }

  [[nodiscard]] NYBBLE_DEVICE const void* place_of(const RowState& rows, int side, int ahead) const {
    const int block = lesser(rows.block + ahead, constants.last_block);
    return &at<uint8_t>(in_global(rows.scales[side]), block * scale_bytes());
  }

  [[nodiscard]] NYBBLE_DEVICE uint32_t load_scale(const RowState& rows, int side, int ahead = 0) const {
    return load_scale_bits<Fp8>(p.w.quantized, place_of(rows, side, ahead));
  }

  /// Returns the ratio. Under a scale of zero lie only zeros, so the one before may as well stay.
  NYBBLE_DEVICE float change(float& scale, uint32_t bits) const {
    const float next = packed_scale<Fp8>(p.w.quantized, bits);
    const float ratio = next != 0 ? divide_roughly(scale, next) : 1;
    scale = next != 0 ? next : scale;
    return ratio;
  }
};

}  // namespace nybble::gpu
