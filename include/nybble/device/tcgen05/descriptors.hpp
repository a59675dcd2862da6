#pragma once

// The operands of tcgen05: addresses in tensor memory, and the descriptors of tiles and of multiplies.
// All of it also works on the host.

#include "nybble/device/tcgen05/detail/common.hpp"

namespace nybble::experimental::tcgen05 {

/// Whether one block issues for itself, or for a pair whose ranks in the cluster differ in bit 0. A kernel
/// uses one value throughout.
enum class CtaGroup : std::uint8_t { kOne = 1, kTwo = 2 };

/// A cell of tensor memory, which has 128 lanes of 512 columns of 32 bits.
struct TensorAddress {
  std::uint32_t bits;

  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR int lane() const { return static_cast<int>(bits >> 16); }
  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR int column() const { return static_cast<int>(bits & 0xFFFF); }

  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR TensorAddress plus_lanes(int lanes) const {
    return {bits + (static_cast<std::uint32_t>(lanes) << 16)};
  }
  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR TensorAddress plus_columns(int columns) const {
    return {bits + static_cast<std::uint32_t>(columns)};
  }
};

/// The scales of one operand of one multiply: their first column, and their first byte in its cells.
struct Scales {
  TensorAddress address;
  int byte = 0;
};

/// The values are the descriptor's.
enum class Swizzle : std::uint8_t { kNone = 0, k128Atom32 = 1, k128 = 2, k64 = 4, k32 = 6 };

/// A matrix in shared memory. The first three are in bytes, and are multiples of 16.
struct SharedMatrix {
  std::uint32_t start;
  std::uint32_t leading_offset;
  std::uint32_t stride_offset;
  Swizzle swizzle = Swizzle::kNone;
  int base_offset = 0;  ///< Bits 7 to 9 of where the swizzle's pattern starts, if that is unaligned.
  bool leading_is_address = false;  ///< sm_103a only.
};

struct SharedDescriptor {
  std::uint64_t bits;

  /// Moves the start, by a multiple of 16.
  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR SharedDescriptor plus_bytes(int bytes) const {
    return {bits + static_cast<std::uint64_t>(bytes / 16)};
  }
};

NYBBLE_DETAIL_CONSTEXPR SharedDescriptor shared_descriptor(SharedMatrix matrix) {
  using Bits = std::uint64_t;
  constexpr Bits kOffsetMask = 0x3FFF;
  constexpr Bits kVersion = 1;  // Hopper's descriptors have 0 here.
  return {(matrix.start >> 4 & kOffsetMask) | (matrix.leading_offset >> 4 & kOffsetMask) << 16 |
          (matrix.stride_offset >> 4 & kOffsetMask) << 32 | kVersion << 46 |
          static_cast<Bits>(matrix.base_offset & 7) << 49 | Bits{matrix.leading_is_address} << 52 |
          static_cast<Bits>(matrix.swizzle) << 61};
}

/// The last three multiply each block of K by a scale.
enum class Kind : std::uint8_t { kF16, kTf32, kF8F6F4, kI8, kMxf8F6F4, kMxf4, kMxf4Nvf4 };

enum class Type : std::uint8_t {
  kNone,
  kF16,
  kBf16,
  kTf32,
  kF32,
  kE4M3,
  kE5M2,
  kE2M3,
  kE3M2,
  kE2M1,
  kU8,
  kS8,
  kS32,
  kUe4M3,
  kUe8M0
};

/// Lets the tensor core keep an operand between multiplies: A, or B if the multiply is weight-stationary.
enum class Collector : std::uint8_t { kNone, kFill, kUse, kLastUse, kDiscard };

/// D[m, n] = A[m, k] * B[n, k]^T + D, where k follows from the kind. In a pair, m and n are the pair's.
struct Mma {
  Kind kind;
  int m;
  int n;
  Type a;
  Type b = a;
  Type d = kind == Kind::kI8 ? Type::kS32 : Type::kF32;
  Type scale = Type::kNone;
  int block = 0;  ///< Elements to a scale.
  CtaGroup group = CtaGroup::kOne;
  bool weight_stationary = false;  ///< mma.ws
  bool transpose_a = false;        ///< M, and not K, is contiguous.
  bool transpose_b = false;
  bool negate_a = false;
  bool negate_b = false;
  bool saturate = false;
  bool sparse = false;  ///< For instruction_descriptor() alone: mma.sp has no wrapper.
  int max_shift = 0;    ///< The most that ZeroColumns::shift will be.
  int halve_d = 0;      ///< D is first halved so many times.
  Collector collector = Collector::kNone;
  int collector_buffer = 0;

  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR bool is_block_scaled() const { return kind >= Kind::kMxf8F6F4; }

  /// 32 bytes of each row of a dense operand.
  [[nodiscard]] NYBBLE_DETAIL_CONSTEXPR int k() const {
    const int dense = kind == Kind::kTf32 ? 8 : kind == Kind::kF16 ? 16 : kind >= Kind::kMxf4 ? 64 : 32;
    return sparse ? 2 * dense : dense;
  }
};

namespace detail {

NYBBLE_DETAIL_CONSTEXPR bool is_eight_bits(Type type) {
  return is_one_of(type, Type::kE4M3, Type::kE5M2, Type::kU8, Type::kS8);
}

NYBBLE_DETAIL_CONSTEXPR bool is_under_a_byte(Type type) {
  return is_one_of(type, Type::kE2M3, Type::kE3M2, Type::kE2M1);
}

/// kAbsent if the kind does not take the type.
NYBBLE_DETAIL_CONSTEXPR int operand_code(Kind kind, Type type) {
  switch (kind) {
    case Kind::kF16:
      return type == Type::kF16 ? 0 : type == Type::kBf16 ? 1 : kAbsent;
    case Kind::kTf32:
      return type == Type::kTf32 ? 2 : kAbsent;
    case Kind::kI8:
      return type == Type::kU8 ? 0 : type == Type::kS8 ? 1 : kAbsent;
    case Kind::kMxf4:
    case Kind::kMxf4Nvf4:
      return type == Type::kE2M1 ? 1 : kAbsent;
    default:
      if (is_under_a_byte(type)) return type == Type::kE2M3 ? 3 : type == Type::kE3M2 ? 4 : 5;
      return type == Type::kE4M3 ? 0 : type == Type::kE5M2 ? 1 : kAbsent;
  }
}

NYBBLE_DETAIL_CONSTEXPR bool has_legal_operands(Mma mma) {
  return operand_code(mma.kind, mma.a) != kAbsent && operand_code(mma.kind, mma.b) != kAbsent &&
         (mma.kind != Kind::kF16 || mma.a == mma.b);
}

NYBBLE_DETAIL_CONSTEXPR bool has_legal_sums(Mma mma) {
  if (mma.kind == Kind::kI8) return mma.d == Type::kS32;
  return mma.d == Type::kF32 || (mma.d == Type::kF16 && (mma.a == Type::kF16 || mma.kind == Kind::kF8F6F4));
}

NYBBLE_DETAIL_CONSTEXPR bool has_legal_scales(Mma mma) {
  if (!mma.is_block_scaled()) return mma.scale == Type::kNone && mma.block == 0;
  if (mma.block == 16) return mma.kind == Kind::kMxf4Nvf4 && is_one_of(mma.scale, Type::kUe4M3, Type::kUe8M0);
  return mma.block == 32 && mma.scale == Type::kUe8M0;
}

NYBBLE_DETAIL_CONSTEXPR bool has_legal_m(Mma mma) {
  if (mma.weight_stationary) return is_one_of(mma.m, 32, 64, 128);
  if (mma.group == CtaGroup::kOne) return mma.m == 128 || (mma.m == 64 && !mma.is_block_scaled());
  return mma.m == 256 || (mma.m == 128 && !(mma.is_block_scaled() && mma.sparse));
}

NYBBLE_DETAIL_CONSTEXPR bool has_legal_n(Mma mma) {
  if (mma.weight_stationary) return mma.n == 64 || mma.n == 128 || (mma.n == 256 && !mma.sparse);
  const bool is_coarse = (mma.transpose_b && is_eight_bits(mma.b)) ||
                         (mma.kind == Kind::kI8 && (mma.n > 32 || mma.group == CtaGroup::kTwo));
  return mma.n > 0 && mma.n <= 256 && mma.n % ((is_coarse ? 16 : 8) * static_cast<int>(mma.group)) == 0;
}

template <Mma kMma>
NYBBLE_DETAIL_CONSTEXPR void check() {
  static_assert(
      has_legal_operands(kMma),
      "tcgen05: a and b must suit the kind: kF16 takes two kF16 or two kBf16, kI8 takes kU8 or kS8, "
      "and kMxf4 and kMxf4Nvf4 take kE2M1");
  static_assert(has_legal_sums(kMma),
                "tcgen05: d must be kF32; kS32 for kI8; or kF16 for kF16 operands and kF8F6F4");
  static_assert(
      has_legal_scales(kMma),
      "tcgen05: scale and block must be kUe8M0 and 32, or for kMxf4Nvf4 also kUe4M3 or kUe8M0 and 16. "
      "Kinds without block scaling take neither");
  static_assert(
      has_legal_m(kMma),
      "tcgen05: m must be 128, or 64 without block scaling; 128 or 256 for a pair; 32, 64 or 128 if "
      "weight-stationary");
  static_assert(
      has_legal_n(kMma),
      "tcgen05: n must be at most 256 and a multiple of 8, or of 16 for a pair, and of twice that for "
      "kI8 or a transposed 8-bit b; 64, 128 or 256 if weight-stationary");
  static_assert(!kMma.weight_stationary || (kMma.group == CtaGroup::kOne && !kMma.is_block_scaled()),
                "tcgen05: a weight-stationary multiply has no pair and no block scaling");
  static_assert(
      !(kMma.transpose_a && is_under_a_byte(kMma.a)) && !(kMma.transpose_b && is_under_a_byte(kMma.b)),
      "tcgen05: 4- and 6-bit operands cannot be transposed");
  static_assert(kMma.kind == Kind::kI8 ? !kMma.negate_a && !kMma.negate_b : !kMma.saturate,
                "tcgen05: only kI8 can saturate, and it cannot negate");
  static_assert(kMma.max_shift == 0 || (kMma.weight_stationary && is_one_of(kMma.max_shift, 8, 16, 32)),
                "tcgen05: max_shift is 8, 16 or 32, for a weight-stationary multiply");
  static_assert(kMma.halve_d == 0 || (kMma.halve_d > 0 && kMma.halve_d < 16 && kMma.kind <= Kind::kTf32 &&
                                      !kMma.weight_stationary),
                "tcgen05: halve_d is 0 to 15, for kF16 and kTf32 when not weight-stationary");
  static_assert(kMma.collector_buffer == 0 || (kMma.weight_stationary && kMma.collector != Collector::kNone &&
                                               is_one_of(kMma.collector_buffer, 1, 2, 3)),
                "tcgen05: collector_buffer is 0 to 3, for a weight-stationary multiply with a collector");
}

NYBBLE_DETAIL_CONSTEXPR std::uint32_t field(int value, int first_bit) {
  return static_cast<std::uint32_t>(value) << first_bit;
}

/// All but the bytes at which scales start.
NYBBLE_DETAIL_CONSTEXPR std::uint32_t encode(Mma mma) {
  const std::uint32_t common = field(mma.sparse, 2) | field(operand_code(mma.kind, mma.a), 7) |
                               field(operand_code(mma.kind, mma.b), 10) | field(mma.negate_a, 13) |
                               field(mma.negate_b, 14) | field(mma.transpose_a, 15) |
                               field(mma.transpose_b, 16) | field(mma.n / 8, 17) | field(mma.m / 16, 24);
  if (mma.is_block_scaled()) return common | field(mma.scale == Type::kUe8M0, 23);
  return common | field(mma.saturate, 3) | field(mma.d == Type::kF32, 4) | field(mma.d == Type::kS32, 5) |
         field(mma.max_shift == 32 ? 3 : mma.max_shift / 8, 30);
}

NYBBLE_DETAIL_CONSTEXPR std::uint32_t encode_scale_bytes(int a, int b) { return field(a, 29) | field(b, 4); }

}  // namespace detail

/// What mma() passes to the hardware. The arguments are Scales::byte of each operand.
template <Mma kMma>
NYBBLE_DETAIL_CONSTEXPR std::uint32_t instruction_descriptor(int a_scale_byte = 0, int b_scale_byte = 0) {
  detail::check<kMma>();
  constexpr std::uint32_t kFixed = detail::encode(kMma);
  constexpr bool kIsScaled = kMma.is_block_scaled();
  return kIsScaled ? kFixed | detail::encode_scale_bytes(a_scale_byte, b_scale_byte) : kFixed;
}

/// Columns of B that a weight-stationary multiply reads as zeros: runs of `zeros` and of `used` columns by
/// turns. N is cut into 128 / m parts, and each enters that pattern at its own place.
struct ZeroColumns {
  int zeros = 0;  ///< Up to 256. With none, only `shift` has an effect.
  int used = 1;   ///< 1 to 256.
  bool starts_with_zeros[4] = {};
  std::uint8_t skipped[4] = {};  ///< Columns of the pattern that come before the part.
  int shift = 0;                 ///< The first column of B to use.
};

NYBBLE_DETAIL_CONSTEXPR std::uint64_t zero_column_descriptor(ZeroColumns mask) {
  using Bits = std::uint64_t;
  Bits bits = static_cast<Bits>(mask.shift & 63) << 56;
  if (mask.zeros == 0) return bits;
  for (int part = 0; part < 4; ++part) {
    bits |= Bits{mask.skipped[part]} << 8 * part | Bits{mask.starts_with_zeros[part]} << (32 + part);
  }
  // PTX's table describes these two spans the other way round from its examples, which CUTLASS follows.
  return bits | Bits{1} << 39 | static_cast<Bits>((mask.zeros - 1) & 255) << 40 |
         static_cast<Bits>((mask.used - 1) & 255) << 48;
}

}  // namespace nybble::experimental::tcgen05
