#pragma once

// Where operands, scales and sums lie, in global, shared and tensor memory. All of it also works on the host.

#include "nybble/device/tcgen05/descriptors.hpp"

namespace nybble::experimental::tcgen05 {

/// An operand in shared memory with K contiguous. It is a series of panels, each kRows x kPanelBytes, which
/// is what a tensor map with the same swizzle and a box of that size writes.
template <int kRows, int kRowBytes, Swizzle kSwizzle = Swizzle::k128>
struct KMajorTile {
  static constexpr int kPanelBytes = kSwizzle == Swizzle::k128  ? 128
                                     : kSwizzle == Swizzle::k64 ? 64
                                     : kSwizzle == Swizzle::k32 ? 32
                                                                : 16;
  static constexpr int kBytes = kRows * kRowBytes;
  static constexpr int kAlignment = kSwizzle == Swizzle::kNone ? 16 : 8 * kPanelBytes;
  static constexpr int kSteps = kRowBytes / 32;  ///< Multiplies that it takes to cover a row.

  static_assert(kSwizzle != Swizzle::k128Atom32, "tcgen05: KMajorTile does not lay out Swizzle::k128Atom32");
  static_assert(kRows > 0 && kRows % 8 == 0, "tcgen05: a tile's rows come in eights");
  static_assert(kRowBytes > 0 && kRowBytes % 32 == 0 && kRowBytes % kPanelBytes == 0,
                "tcgen05: a tile's row is a multiple of 32 bytes and of the swizzle's width");

  /// Of two FP4 elements in a byte, the first is the low nibble.
  static NYBBLE_DETAIL_CONSTEXPR int offset(int row, int byte) {
    const int plain = unswizzled(row, byte);
    return plain ^ (plain >> 7 & (kPanelBytes / 16 - 1)) << 4;
  }

  /// `tile` is a shared address, and a multiple of kAlignment.
  static NYBBLE_DETAIL_CONSTEXPR SharedDescriptor descriptor(std::uint32_t tile, int step = 0) {
    // With a swizzle, one step stays inside a panel, and the hardware ignores the leading offset.
    constexpr std::uint32_t kLeading = kSwizzle == Swizzle::kNone ? kRows * kPanelBytes : 16;
    return shared_descriptor({tile, kLeading, 8 * kPanelBytes, kSwizzle})
        .plus_bytes(unswizzled(0, step * 32));
  }

 private:
  static NYBBLE_DETAIL_CONSTEXPR int unswizzled(int row, int byte) {
    return (byte / kPanelBytes * kRows + row) * kPanelBytes + byte % kPanelBytes;
  }
};

/// Scales move in atoms of 128 rows x 4 blocks.
inline constexpr int kScaleAtomBytes = 512;

NYBBLE_DETAIL_CONSTEXPR int offset_in_scale_atom(int row, int block) {
  return row % 32 * 16 + row % 128 / 32 * 4 + block % 4;
}

/// The layout of a matrix's scales that cuBLAS and CUTLASS take: whole atoms, in row-major order. Padding
/// must not be NaN.
struct GlobalScales {
  std::int64_t rows;
  std::int64_t blocks;  ///< In a row.

  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR std::int64_t bytes() const {
    return offset((rows + 127) / 128 * 128, 0);
  }

  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR std::int64_t offset(std::int64_t row, std::int64_t block) const {
    return (row / 128 * ((blocks + 3) / 4) + block / 4) * kScaleAtomBytes +
           offset_in_scale_atom(static_cast<int>(row % 128), static_cast<int>(block % 4));
  }
};

/// The scales of kRows x kK elements of one operand, in shared memory and then in tensor memory. Atoms run
/// down the rows first, so above 128 rows their order is not that of GlobalScales.
template <Mma kMma, int kRows, int kK>
struct ScaleTile {
  static_assert(kMma.is_block_scaled() && kMma.block > 0, "tcgen05: only a block-scaled multiply has scales");
  static_assert(kRows > 0 && kRows <= 256 && kK > 0 && kK % (4 * kMma.block) == 0,
                "tcgen05: a tile of scales has at most 256 rows, each a multiple of 4 blocks");

  static constexpr int kAtomsDown = (kRows + 127) / 128;
  static constexpr int kAtoms = kAtomsDown * (kK / kMma.block / 4);
  static constexpr int kBytes = kAtoms * kScaleAtomBytes;
  static constexpr int kColumns = kAtoms * 4;

  static NYBBLE_DETAIL_CONSTEXPR int offset(int row, int block) {
    return (block / 4 * kAtomsDown + row / 128) * kScaleAtomBytes + offset_in_scale_atom(row, block);
  }

  /// The source of the copy of one atom, whose destination is 4 * `atom` columns into the tile.
  static NYBBLE_DETAIL_CONSTEXPR SharedDescriptor descriptor(std::uint32_t tile, int atom) {
    return shared_descriptor({tile, 16, 128}).plus_bytes(atom * kScaleAtomBytes);
  }

  /// Where one scale lands. There are copies 32, 64 and 96 lanes on.
  static NYBBLE_DETAIL_CONSTEXPR Scales place(TensorAddress tile, int row, int block) {
    return {tile.plus_lanes(row % 32).plus_columns(block / 4 * kAtomsDown * 4 + row / 32), block % 4};
  }

  /// The operand of the `step`-th multiply along K.
  static NYBBLE_DETAIL_CONSTEXPR Scales scales(TensorAddress tile, int step) {
    constexpr int kBlocksInStep = kMma.k() / kMma.block;
    return place(tile, 0, step * kBlocksInStep);
  }
};

/// Where a multiply at `d` puts one sum. `row` counts within one block of a pair.
template <Mma kMma>
NYBBLE_DETAIL_CONSTEXPR TensorAddress place_of_sum(TensorAddress d, int row, int col) {
  detail::check<kMma>();
  static_assert(!kMma.sparse && (kMma.m == 128 || !kMma.weight_stationary),
                "tcgen05: place_of_sum does not know this multiply's layout");
  if constexpr (kMma.m == 128 * static_cast<int>(kMma.group)) {
    return d.plus_lanes(row).plus_columns(col);
  } else if constexpr (kMma.group == CtaGroup::kOne) {
    return d.plus_lanes(row / 16 * 32 + row % 16).plus_columns(col);
  } else {
    return d.plus_lanes(row + col / (kMma.n / 2) * 64).plus_columns(col % (kMma.n / 2));
  }
}

/// Lanes x bits that a warp's ld or st moves, and then repeats along the columns until its registers are
/// full.
enum class Shape : std::uint8_t { k32x32b, k16x64b, k16x128b, k16x256b, k16x32bx2 };

/// The cell that an unpacked ld or st at `address` pairs with register `index` of the warp's thread `thread`.
NYBBLE_DETAIL_CONSTEXPR TensorAddress place_of_register(Shape shape, TensorAddress address, int thread,
                                                        int index, int split = 0) {
  switch (shape) {
    case Shape::k32x32b:
      return address.plus_lanes(thread).plus_columns(index);
    case Shape::k16x64b:
      return address.plus_lanes(thread / 4 + thread % 2 * 8).plus_columns(thread / 2 % 2 + index * 2);
    case Shape::k16x128b:
      return address.plus_lanes(thread / 4 + index % 2 * 8).plus_columns(thread % 4 + index / 2 * 4);
    case Shape::k16x256b:
      return address.plus_lanes(thread / 4 + index / 2 % 2 * 8)
          .plus_columns(thread % 4 * 2 + index % 2 + index / 4 * 8);
    default:
      return address.plus_lanes(thread % 16).plus_columns(index + thread / 16 * split);
  }
}

}  // namespace nybble::experimental::tcgen05
