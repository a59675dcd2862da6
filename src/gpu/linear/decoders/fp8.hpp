#pragma once

// fp8's scales have too many bits to enter with the weights, so they apply to the sums: a row's sums are kept
// in units of its current scale.

#include "gpu/linear/decoders/minifloat_pairs.hpp"

namespace nybble::gpu {

struct Fp8Constants {
  BytePlacement placement;
  uint32_t multiplier;  ///< A pair: the power of two that lifts placed elements out of the subnormals.
  int scale_shift;      ///< Tile t uses scale t >> scale_shift of its row.
};

template <class T>
struct Decoder<Decoding::kFp8, T> : DecoderBase<Fp8, 0, Fp8Constants> {
  static constexpr bool kScalesSums = true;

  struct Scale {};
  struct RowState {
    int64_t first_index[2];
    float scale[2];
    int block;
  };

  static Fp8Constants constants_for(const Problem& problem) {
    constexpr NarrowType kType{kIsBf16<T>};
    const QuantizedView& q = problem.w.quantized;
    return {BytePlacement::of<E4M3, T>(),
            both_halves(kType.top_multiplier<E4M3>() + kType.bias) << kType.mantissa_bits,
            q.block_cols < q.cols ? floor_log2(q.block_cols / kTileCols) : 30};
  }

  [[nodiscard]] NYBBLE_DEVICE RowState rows(const Work& work, int row, int first_tile) const {
    const int matrix = work.matrix;
    const QuantizedView& q = p.w.quantized;
    const auto height = static_cast<uint32_t>(q.rows);
    const auto block_height = static_cast<uint32_t>(q.block_rows);
    const int last_block = (p.layout.k_tiles - 1) >> constants.scale_shift;
    RowState result{.block = lesser(first_tile >> constants.scale_shift, last_block)};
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
  NYBBLE_DEVICE bool enter(RowState& rows, int k_tile, float (&ratio)[2]) const {
    if (k_tile >> constants.scale_shift == rows.block) return false;
    rows.block = k_tile >> constants.scale_shift;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float next = p.w.quantized.scale<Fp8>(rows.first_index[side] + rows.block);
      ratio[side] = divide_roughly(rows.scale[side], next);
      rows.scale[side] = next;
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
};

}  // namespace nybble::gpu
