#pragma once

// bfloat16 activations in fixed point, without rounding. Each block of 16 or 32 is written as 16-bit integers
// times one power of two. That is exact for zeros and for the eight binades at the top of the block. The
// other values, a few in a hundred in a language model, are left over: their integers are zero, and they are
// listed.

#include <new>

#include "cpu/kernels.hpp"
#include "cpu/simd/simd.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

/// How codes become integers.
enum class Nibbles : uint8_t {
  kCodeBook,  ///< From a table, of two bytes each.
  kE2M1,      ///< From a table, of one byte each.
  kInteger,   ///< By subtracting the zero point.
};

/// How a 4-bit format's weights are multiplied in fixed point.
struct FixedPoint {
  int denominator = 1;  ///< Makes its values whole. nf4's are then rounded, no further than to bfloat16.
  int block_cols = 0;   ///< Activations that share a power of two. They lie within one block of the weight.
  Nibbles nibbles = Nibbles::kCodeBook;
};

template <class F>
constexpr FixedPoint fixed_point() {
  constexpr int kBlockCols = lesser(F::facts().block_lengths.least, 32);
  if constexpr (F::facts().element == ElementKind::kE2M1)
    return {2, kBlockCols, Nibbles::kE2M1};
  else if constexpr (std::is_same_v<F, Int4>)
    return {1, kBlockCols, Nibbles::kInteger};
  else if constexpr (std::is_same_v<F, Nf4>)
    return {2048, kBlockCols};
  else if constexpr (std::is_same_v<F, Fp4>)
    return {192, kBlockCols};
  else
    static_assert(F::kBits != 4);
  return {};
}

inline constexpr int kHeadroom = 7;  ///< Bits below a block's largest significand.
static_assert(int64_t{fixed_point<Nf4>().denominator} * (255 << kHeadroom) * 32 <= INT32_MAX);

/// Makes E2M1's integers unsigned, as the product of bytes wants one of its operands.
inline constexpr int kE2M1Bias = 12;

/// One token's activations in one chunk. In digits, each integer is 256 * high + low in signed bytes, and
/// eight columns are four words: low and high of columns 0 4 1 5, then low and high of 2 6 3 7.
struct alignas(64) Token {
  uint16_t integers[kChunkCols];
  float units[kChunkCols / kLeastSpan];  ///< Of each block, times the weights' unit.
  int leftover_count;
  bool in_digits;
  uint32_t leftovers[kChunkCols];          ///< The bfloat16 value above its column.
  float offsets[kChunkCols / kLeastSpan];  ///< With digits: what takes 1 from each weight of a block.
};

template <int kBlock>
void split_blocks(const uint16_t* __restrict from, int cols, float weight_unit, Token& __restrict to) {
  // These keep units normal and a block's sum finite. Larger values, infinity and NaN are left over.
  constexpr uint32_t kLeastTop = 127 - 100;
  constexpr uint32_t kMostTop = 127 + 100;
  constexpr uint32_t kBeyondDigits = 256 * 127 + 128;
  for (int start = 0; start < cols; start += kBlock) {
    uint16_t largest = 0;
    _Pragma("GCC unroll 1") for (int i = start; i < start + kBlock; ++i) {
      largest = greater<uint16_t>(largest, from[i] & 0x7FFF);
    }
    const uint32_t top = lesser(greater<uint32_t>(largest >> 7, kLeastTop), kMostTop);
    to.units[start / kBlock] = float_of((top - 7 - kHeadroom) << 23) * weight_unit;

    for (int col = start; col < start + kBlock; col += kLanes) {
      const Words bits = widen(load<Halves>(from + col));
      const Words distance = top - (bits >> 7 & 0xFF);
      const Words shift = distance < 31 ? distance : 31;
      const Words significand = ((bits & 0x7F) | 0x80) << kHeadroom;
      const Words whole = significand >> shift;
      const Words integer = bits < 0x8000 ? whole : -whole;
      const auto fits = (whole << shift == significand) & (integer != kBeyondDigits);
      store(to.integers + col, narrow(fits ? integer : 0));
      for (uint32_t rest = lanes_set(~fits & ((bits & 0x7FFF) != 0)); rest != 0; rest &= rest - 1) {
        const int at = col + __builtin_ctz(rest);
        to.leftovers[to.leftover_count++] = uint32_t{from[at]} << 16 | at;
      }
    }
  }
}

/// Turns the integers into digits, in the order of the codes' bytes.
inline void to_digits(int cols, int block, Token& token) {
  for (int start = 0; start < cols; start += block) {
    int sum = 0;
    for (int i = start; i < start + block; ++i) sum += static_cast<std::int16_t>(token.integers[i]);
    token.offsets[start / block] = static_cast<float>(-sum) * token.units[start / block];
  }
  static constexpr uint8_t kOrder[] = {0, 8, 2, 10, 1, 9, 3, 11, 4, 12, 6, 14, 5, 13, 7, 15};
  // A negative low digit borrows from the high one.
  for (int i = 0; i < cols; ++i) token.integers[i] += (token.integers[i] & 0x80) << 1;
  for (int i = 0; i < cols; i += 2 * kLanes) {
    store(token.integers + i, shuffle_bytes(load<Words>(token.integers + i), repeat_16_bytes(kOrder)));
  }
}

inline void split(const uint16_t* from, int cols, Format format, bool alone, void* to) {
  Token& token = *new (to) Token;
  token.leftover_count = 0;
  const FixedPoint weights = visit_format(format, []<class F>(F) { return fixed_point<F>(); });
  const float weight_unit = 1.0F / static_cast<float>(weights.denominator);
  (weights.block_cols == 16 ? split_blocks<16> : split_blocks<32>)(from, cols, weight_unit, token);
  token.in_digits = alone && weights.nibbles != Nibbles::kCodeBook;
  if (token.in_digits) to_digits(cols, weights.block_cols, token);
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
