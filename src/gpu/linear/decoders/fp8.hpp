#pragma once

// fp8's scales have too many bits to enter with the weights, so they apply to the sums: a row's sums are kept
// in units of its current scale.

#include <utility>

#include "gpu/linear/decoders/minifloat_pairs.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {

struct Fp8Constants {
  BytePlacement placement;
  uint32_t multiplier;  ///< A pair: the power of two that lifts placed elements out of the subnormals.
  int scale_shift;      ///< Half h of tile t uses scale (2t + h) >> scale_shift of its row.
  int last_block;
  uint32_t scale_bytes;
  uint32_t to_float32;  ///< The shift that widens a scale that is no float16.
  uint32_t are_float16;
};

template <class T>
struct Decoder<Decoding::kFp8, T> : DecoderBase<Fp8, 0, Fp8Constants> {
  static constexpr bool kScalesSums = true;

  struct Scale {};
  struct RowState {
    const void* scales[2];  ///< Each row's first.
    float scale[2];
    int block;
    uint32_t following[2];  ///< For `skip`: the bits of the scales that it will need next.
    /// For `advance`: this lane's among the present four blocks', and the next four's.
    uint32_t quads[2][2];
  };

  static Fp8Constants constants_for(const Problem& problem) {
    constexpr NarrowType kType{kIsBf16<T>};
    const QuantizedView& q = problem.w.quantized;
    return {BytePlacement::of<E4M3, T>(),
            both_halves(kType.top_multiplier<E4M3>() + kType.bias) << kType.mantissa_bits,
            q.block_cols < q.cols ? floor_log2(2 * q.block_cols / kTileCols) : 30,
            static_cast<int>(q.blocks_per_row() - 1),
            static_cast<uint32_t>(size_of(q.scale_dtype)),
            q.scale_dtype == DType::kFloat32 ? 0U : 16U,
            q.scale_dtype == DType::kFloat16};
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
      result.scales[side] = &at<uint8_t>(
          in_global(q.scales), int64_t{block_row} * (constants.last_block + 1) * constants.scale_bytes);
      prefetch(result, side);
      result.following[side] = load_scale(result, side, result.block + 1);
      NYBBLE_UNROLL
      for (int quad = 0; quad < 2; ++quad)
        result.quads[quad][side] =
            load_scale(result, side, (result.block & -4) + quad * 4 + lane_index() % 4);
      result.scale[side] = unless_zero(work.multiplies ? load_scale(result, side, result.block) : 0,
                                       constants.last_block == 0 ? 0 : 1);
    }
    return result;
  }

  /// Whether that half of `k_tile` has new scales. If so, each row's sums must be multiplied by its `ratio`.
  NYBBLE_DEVICE bool enter(RowState& rows, int k_tile, float (&ratio)[2], int half = 0) const {
    return take(rows, block_of(k_tile, half), ratio,
                [&](int side) { return load_scale(rows, side, rows.block); });
  }

  /// The same for a kernel that skips no block, which then never waits for a scale. The four lanes of a row
  /// pair share its loads, since L1 has no room for a line of every row.
  NYBBLE_DEVICE bool advance(RowState& rows, int k_tile, float (&ratio)[2], int half = 0) const {
    const int block = block_of(k_tile, half);
    if (block == rows.block) return false;
    if (block % 4 == 0) {
      NYBBLE_UNROLL
      for (int side = 0; side < 2; ++side)
        rows.quads[0][side] =
            std::exchange(rows.quads[1][side], load_scale(rows, side, block + 4 + lane_index() % 4));
    }
    return take(rows, block, ratio,
                [&](int side) { return shuffle(rows.quads[0][side], (lane_index() & -4) | (block & 3)); });
  }

  /// And for one that skips to `next_tile`.
  NYBBLE_DEVICE bool skip(RowState& rows, int k_tile, int next_tile, float (&ratio)[2], int half) const {
    if (constants.last_block == 0) return false;
    const bool are_new =
        take(rows, block_of(k_tile, half), ratio, [&](int side) { return rows.following[side]; });
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side)
      rows.following[side] = load_scale(rows, side, block_of(next_tile, half));
    return are_new;
  }

  /// For a kernel that skips no block, and sums each apart.
  NYBBLE_DEVICE void values(Staged /*staged*/, RowState& rows, int k_tile, int step,
                            float (&value)[2]) const {
    advance(rows, k_tile, value, step / 2);
    value[0] = rows.scale[0];
    value[1] = rows.scale[1];
  }
  [[nodiscard]] NYBBLE_DEVICE Chunk term(const Chunk* codes, int word, int /*term*/) const {
    return operand(codes, word, {});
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
  [[nodiscard]] NYBBLE_DEVICE int block_of(int k_tile, int half) const {
    return (2 * k_tile + half) >> constants.scale_shift;
  }

  [[nodiscard]] NYBBLE_DEVICE const void* place_of(const RowState& rows, int side, int block) const {
    return &at<uint8_t>(in_global(rows.scales[side]),
                        lesser(block, constants.last_block) * constants.scale_bytes);
  }

  [[nodiscard]] NYBBLE_DEVICE uint32_t load_scale(const RowState& rows, int side, int block) const {
    const void* place = place_of(rows, side, block);
    return constants.scale_bytes == 4 ? at<uint32_t>(place) : at<uint16_t>(place);
  }

  /// Scales are not in the tiles, so no copy brings them early. The four lanes of a row share its lines.
  NYBBLE_DEVICE void prefetch(const RowState& rows, int side) const {
    constexpr int kLineBlocks = 32;  // or more
    NYBBLE_NO_UNROLL
    for (int block = rows.block + lane_index() % 4 * kLineBlocks; block < constants.last_block;
         block += 4 * kLineBlocks)
      prefetch_line(place_of(rows, side, block + kLineBlocks));
  }

  /// `bits_for(side)` gives that row's new scale.
  template <class BitsFor>
  NYBBLE_DEVICE bool take(RowState& rows, int block, float (&ratio)[2], BitsFor&& bits_for) const {
    if (block == rows.block) return false;
    rows.block = block;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const float next = unless_zero(bits_for(side), rows.scale[side]);
      ratio[side] = std::exchange(rows.scale[side], next) * reciprocal_roughly(next);
    }
    return true;
  }

  /// In a row of several blocks, only zeros lie under a scale of zero, so any other may stand for it.
  [[nodiscard]] NYBBLE_DEVICE float unless_zero(uint32_t bits, float other) const {
    const float scale = constants.are_float16 != 0 ? widen<Float16>(bits, Half::kLow)
                                                   : float_of(bits << constants.to_float32);
    return scale != 0 ? scale : other;
  }
};

}  // namespace nybble::gpu
