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
    const void* scales[2];  ///< Each row's first.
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

  [[nodiscard]] NYBBLE_DEVICE RowState rows(const Piece& piece, const Work& work, int row,
                                            int first_tile) const {
    const int matrix = work.matrix;
    const QuantizedView& q = piece.w.quantized;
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
      const int scale_bytes = q.scale_dtype == DType::kFloat32 ? 4 : 2;
      result.scales[side] =
          &at<uint8_t>(in_global(q.scales), int64_t{block_row} * (last_block + 1) * scale_bytes);
      result.scale[side] = work.multiplies ? scale_of(result, side) : 0;
    }
    return result;
  }

  /// Whether `k_tile` has new scales. If so, each row's sums must be multiplied by its `ratio`.
  NYBBLE_DEVICE bool enter(RowState& rows, int k_tile, float (&ratio)[2]) const {
    if (k_tile >> constants.scale_shift == rows.block) return false;
    rows.block = k_tile >> constants.scale_shift;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float next = scale_of(rows, side);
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

 private:
  [[nodiscard]] NYBBLE_DEVICE float scale_of(const RowState& rows, int side) const {
    return load_float(rows.scales[side], p.w.quantized.scale_dtype, rows.block);
  }
};

}  // namespace nybble::gpu
