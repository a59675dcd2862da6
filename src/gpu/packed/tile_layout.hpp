#pragma once

// The packed form on a GPU, which every multiply kernel reads.
//
// A matrix is padded with zeros and cut up like this, with K running across:
//
//              tile 0        tile 1                one tile, 64 x 64
//           +-------------+-------------+--               step 0  step 1  step 2  step 3
//   panel 0 |  64 rows x  |             |                +-------+-------+-------+-------+
//           | 64 columns  |             |        strip 0 | chunk |       |       |       | rows 0, 1
//           +-------------+-------------+--    (16 rows) | - - - + - - - + - - - + - - - |
//   panel 1 |             |             |                |       |       |       |       | rows 2, 3
//           |             |             |                :                               :
//                                                strip 3 |       |       |       |       | rows 62, 63
//   in memory:  codes | scales | Summary | notes         +-------+-------+-------+-------+
//                                                         16 columns
//
// A strip is what one wave multiplies at once, and a step is the depth of one matrix instruction. All codes
// come first, by matrix, panel and tile, so that a run of K in one panel is one contiguous copy. Scales
// follow in the same order. Where anything lies depends on the shape alone; what depends on the values is in
// the Summary and the notes.
//
// Codes    The unit is a 16-byte chunk: one step of 16 columns of two neighbouring rows, so that a thread
//          ends up with neighbouring outputs. Its word w holds four pairs of neighbouring codes, which are
//          one left operand of mma or wgmma: pair p is in row p % 2, at column 8 * (p / 2) + 2w. A thread
//          either loads a whole chunk, or gets word w of a row pair's four chunks from ldmatrix. At 8 bits,
//          pairs 2 and 3 lie in a second plane of chunks.
// Scales   A scale tile is [row pair][block][row] for the blocks in 64 columns. A longer block's scale tile
//          serves several code tiles. Scales that multiply sums, as fp8's do, are not tiled. Zero points
//          follow each strip's scales, in the same order. Blocks are a power of two long and one row high,
//          so a scale that serves any other shape is repeated.
// Notes    For each 16-bit type, a RowNote for each row, and then its *odd rows*: those that hold no NaN, yet
//          that the tensor cores cannot take exactly. They are a count and a list, both of int32.

#include <numeric>

#include "gpu/packed/rescaling.hpp"

namespace nybble::gpu {

inline constexpr int kPanelRows = 64;
inline constexpr int kTileCols = 64;
inline constexpr int kTileSlots = 128;  // chunks in a plane
inline constexpr int kTileSteps = 4;
inline constexpr int kChunkPlaneBytes = kTileSlots * 16;
inline constexpr int kStripRows = 16;
inline constexpr int kStripBytes = kStripRows * 32;

/// Within a plane. A wave's chunks fill whole lines, and so does each matrix of ldmatrix its banks.
constexpr int chunk_offset(int row, int step) { return (row >> 2) * 128 + ((row >> 1 & 7) ^ step * 2) * 16; }

/// Within a scale tile, in scales.
constexpr int scale_place(int row, int block, int blocks) {
  return (row & ~1) * blocks + block * 2 + (row & 1);
}

/// What kernels must know of a weight's values. They read it from memory, not from their arguments, so a
/// captured graph stays right when the weight is overwritten.
struct alignas(64) Summary {
  static constexpr int kFits = static_cast<int>(Fit::kNone);

  /// For each type, and each Fit that a launch may be ready for. It is inexact if the weight's is worse.
  std::array<Rescaling, size_t{2} * kFits> rescalings;

  static constexpr int index_of(DType dtype, Fit fit) {
    return (dtype == DType::kBFloat16 ? 0 : kFits) + static_cast<int>(fit);
  }
};

/// A byte that sets a row apart. Most are 0, and a launch that expects Fit::kWhole reads none.
struct RowNote {
  /// Up to this, it has been added to the row's E8M0 scales in the tiles, and is the same for both types.
  static constexpr int kMostRaise = 126;
  /// The row is odd or holds NaN, so its sums mean nothing.
  static constexpr uint8_t kLeftOut = 0xFF;

  static constexpr uint32_t raise_of(uint32_t note) { return note == kLeftOut ? 0 : note; }
  /// For the row's sums.
  static constexpr float factor_of(uint32_t note) {
    return note == kLeftOut ? kNan : power_of_two(-static_cast<int>(note));
  }
};

struct TileLayout {
  int panels = 0;  ///< Of one matrix.
  int k_tiles = 0;
  int code_tile_bytes = 0;
  int scale_tiles = 0;  ///< Of one panel.
  int scale_shift = 0;  ///< Code tile t uses scale tile t >> scale_shift.
  int blocks_per_tile = 0;
  int blocks_per_row = 0;
  int block_cols = 0;
  int scale_bytes = 0;
  int scale_strip_bytes = 0;  ///< Of one strip of a scale tile, with its zero points.
  int repeat_shift = 0;       ///< A flat block's scale is there 2 to this power times.
  int noted_rows = 0;         ///< Those of all matrices, padded.
  int64_t scales_start = 0;
  int64_t summary_start = 0;  ///< 0 if the weight cannot be tiled.

  TileLayout() = default;

  explicit TileLayout(const QuantizedView& q) {
    constexpr int64_t kMaxExtent = int64_t{1} << 30;
    const FormatFacts facts = facts_of(q.format);
    // Flat blocks run on from row to row, so they are cut into the longest parts that no row divides.
    const bool is_flat = facts.blocking == Blocking::kFlat;
    const int64_t part_cols = std::gcd(q.block_cols, is_flat ? q.cols : kMaxExtent);
    if ((is_flat && part_cols < kTileCols / kTileSteps) || q.total_rows() > kMaxExtent || q.cols > kMaxExtent)
      return;
    noted_rows = static_cast<int>(round_up(q.total_rows(), int64_t{kPanelRows}));
    panels = static_cast<int>(ceil_div(q.rows, kPanelRows));
    k_tiles = static_cast<int>(ceil_div(q.cols, kTileCols));
    code_tile_bytes = kPanelRows * kTileCols * facts.code_bits / 8;
    if (!facts.scales_sums) {
      const bool is_whole_row = facts.blocking == Blocking::kRectangles && q.block_cols >= q.cols;
      block_cols = static_cast<int>(is_whole_row ? kMaxExtent : part_cols);
      repeat_shift = is_flat ? floor_log2(q.block_cols / part_cols) : 0;
      scale_shift = floor_log2(ceil_div(block_cols, kTileCols));
      scale_tiles = ceil_div(k_tiles, 1 << scale_shift);
      blocks_per_tile = ceil_div(kTileCols, block_cols);
      blocks_per_row = static_cast<int>(ceil_div(q.cols, block_cols));
      scale_bytes = static_cast<int>(size_of(q.scale_dtype));
      scale_strip_bytes = kStripRows * blocks_per_tile * (scale_bytes + (q.has_zero_points ? 1 : 0));
    }
    scales_start = code_offset(q.matrices * panels, 0);
    summary_start = scale_offset(q.matrices * panels, 0);
  }

  [[nodiscard]] constexpr int scale_tile_bytes() const {
    return scale_strip_bytes * (kPanelRows / kStripRows);
  }

  /// With any more, computing them one by one is no longer a small cost.
  [[nodiscard]] constexpr int most_odd_rows() const { return 15 + noted_rows / 256; }
  [[nodiscard]] constexpr int64_t note_bytes() const { return noted_rows + (1 + most_odd_rows()) * 4; }

  [[nodiscard]] constexpr int64_t notes_start(DType dtype = DType::kBFloat16) const {
    return summary_start + int64_t{sizeof(Summary)} + (dtype == DType::kBFloat16 ? 0 : note_bytes());
  }

  [[nodiscard]] constexpr int64_t bytes() const { return notes_start() + 2 * note_bytes(); }

  /// Within a scale tile, as is the next.
  [[nodiscard]] constexpr int offset_of_scale(int row, int block) const {
    return (row >> 4) * scale_strip_bytes + scale_place(row & 15, block, blocks_per_tile) * scale_bytes;
  }

  [[nodiscard]] constexpr int offset_of_zero_point(int row, int block) const {
    return (row >> 4) * scale_strip_bytes + kStripRows * blocks_per_tile * scale_bytes +
           scale_place(row & 15, block, blocks_per_tile);
  }

  /// `panel` counts through all matrices.
  [[nodiscard]] constexpr int64_t code_offset(int64_t panel, int k_tile) const {
    return (panel * k_tiles + k_tile) * code_tile_bytes;
  }

  [[nodiscard]] constexpr int64_t scale_offset(int64_t panel, int k_tile) const {
    return scales_start + (panel * scale_tiles + (k_tile >> scale_shift)) * scale_tile_bytes();
  }
};

/// E2M1 codes lie in a word where a shift and a mask leave a pair of bfloat16, each worth its code times
/// 2^-126. The first row's pairs, 2 and 0, come from the word and the word shifted by 4. Their leftover bits
/// make the second row's in the same way, once gathered by a select between a shift and a rotation.
/// Magnitudes lie a nibble apart, so that they also serve as the selectors of a byte permutation.
///
///   bit of a half   15 | 14 13 12 | 11 | 10 9 | 8 7 6 | 5   | 4 3 2 | 1   | 0
///   pair            2  | 3        | 0  | 1    | 2     | 3   | 0     | 1   | 1
///                   sign           sign                 sign          sign
///
/// The signs in bits 5 and 1 are those of the other half's elements.
struct E2M1Word {
  static constexpr uint32_t kPairMask = 0x81C081C0;
  static constexpr uint32_t kNearMask = 0x00040004;
  static constexpr int kNear = 2;
  static constexpr int kFar = 26;

  /// Code i of the step, for i = 2 * pair + element, is nibble i of `codes`.
  static constexpr uint32_t scatter(uint32_t codes) {
    const uint32_t rest = row_bits(codes >> 8);
    return row_bits(codes) | (rest & kNearMask) >> kNear | std::rotr(rest & ~kNearMask, kFar);
  }

  /// The low or the high half of what was scattered.
  static constexpr uint32_t gather(uint32_t word, int half) {
    const uint32_t rest = (word << kNear & kNearMask) | (std::rotl(word, kFar) & ~kNearMask);
    const int shift = half == 0 ? 4 : 0;
    return pair_codes(word << shift) | pair_codes(rest << shift) << 8;
  }

 private:
  static constexpr uint32_t pair_bits(uint32_t byte) {
    const uint32_t halves = (byte & 15) | (byte & 0xF0) << 12;
    return (halves & 0x00080008) << 12 | (halves & 0x00070007) << 6;
  }

  static constexpr uint32_t row_bits(uint32_t codes) {
    return pair_bits(codes) >> 4 | pair_bits(codes >> 16);
  }

  static constexpr uint32_t pair_codes(uint32_t bits) {
    const uint32_t halves = (bits >> 12 & 0x00080008) | (bits >> 6 & 0x00070007);
    return (halves | halves >> 12) & 0xFF;
  }
};
static_assert(E2M1Word::scatter(0xFFFFFFFF) == 0xFFFFFFFF);
static_assert(E2M1Word::gather(E2M1Word::scatter(0x9E3C57A1), 1) == 0x9E3C);
static_assert(E2M1Word::gather(E2M1Word::scatter(0x9E3C57A1), 0) == 0x57A1);

/// int4 codes lie in a word with each pair's first element in the low half and its second in the high, so
/// that a mask leaves a pair of 16-bit integers.
struct Int4Word {
  /// As E2M1Word's, like the next.
  static constexpr uint32_t scatter(uint32_t codes) { return squeeze(codes) | squeeze(codes >> 4) << 16; }

  static constexpr uint32_t gather(uint32_t word, int half) {
    const uint32_t bytes = word >> (half * 8);
    return (bytes & 0x000F) | (bytes >> 12 & 0x00F0) | (bytes << 4 & 0x0F00) | (bytes >> 8 & 0xF000);
  }

 private:
  /// Every other nibble.
  static constexpr uint32_t squeeze(uint32_t nibbles) {
    return (nibbles & 0xF) | (nibbles >> 4 & 0xF0) | (nibbles >> 8 & 0xF00) | (nibbles >> 12 & 0xF000);
  }
};
static_assert(Int4Word::scatter(0x76543210) == 0x75316420);
static_assert(Int4Word::gather(0x75316420, 1) == 0x7654);

/// Tiles hold int8's codes and zero points plus 128, which makes them unsigned and keeps their differences.
inline constexpr uint32_t kInt8Offset = 0x80;

/// An E4M3 scale as tiles hold it. A positive one has its subnormals normalized: 5 exponent bits, biased by
/// 22, and 3 of mantissa. It then becomes a 16-bit number by a shift. Zero stays 0, which may read as a tiny
/// scale. Negative scales and NaN take the bytes that are left, so nothing is lost, but they read as
/// nonsense.
struct NormalScale {
  static constexpr uint32_t from_e4m3(uint32_t code) {
    if (code < kSubnormals) return normalized(code);
    const uint32_t shifted = (code + kShift) & 0xFF;
    for (uint32_t i = 0; i < kDisplaced; ++i) {
      if (shifted == normalized(i)) return kShift + 1 + 2 * i;
    }
    return shifted;
  }

  static constexpr uint32_t to_e4m3(uint32_t byte) {
    if (byte < kShift + kSubnormals) {
      for (uint32_t code = 0; code < kSubnormals; ++code) {
        if (byte == normalized(code)) return code;
      }
      if (byte > kShift) byte = normalized((byte - kShift) / 2);
    }
    return (byte - kShift) & 0xFF;
  }

 private:
  static constexpr uint32_t kShift = (22 - E4M3::kBias) << 3;  ///< Moves a normal code to the new bias.
  static constexpr uint32_t kSubnormals = 8;
  /// So many subnormals land where a shifted negative code would. Those move to the gaps between the other
  /// four.
  static constexpr uint32_t kDisplaced = 4;

  static constexpr uint32_t normalized(uint32_t subnormal) {
    return subnormal == 0 ? 0 : (bits_of(E4M3::decode(subnormal)) >> 20) - ((127 - 22) << 3);
  }
};
static_assert([] {
  for (uint32_t code = 0; code < 256; ++code) {
    if (NormalScale::to_e4m3(NormalScale::from_e4m3(code)) != code) return false;
  }
  return true;
}());

}  // namespace nybble::gpu
