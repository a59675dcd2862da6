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
  uint32_t leftovers[kChunkCols];          ///< The bfloat16 value above its column.
  float offsets[kChunkCols / kLeastSpan];  ///< With digits: what takes 1 from each weight of a block.
};

/// The biased exponent whose significands fill a block's integers.
template <int kBlock>
NYBBLE_INLINE inline uint32_t top_exponent(const uint16_t* block) {
  // These keep units normal and a block's sum finite. Larger values, infinity and NaN are left over.
  constexpr uint32_t kLeastTop = 127 - 100;
  constexpr uint32_t kMostTop = 127 + 100;
  Shorts largest{};
  NYBBLE_UNROLLED(part, kBlock / (2 * kLanes)) {
    const Shorts magnitudes = load<Shorts>(block + part * 2 * kLanes) & 0x7FFF;
    largest = magnitudes > largest ? magnitudes : largest;
  }
  return lesser(greater<uint32_t>(greatest_of(largest) >> 7, kLeastTop), kMostTop);
}

struct SplitLanes {
  Words integers;
  uint32_t leftovers;  ///< A bit for each lane.
};

NYBBLE_INLINE inline SplitLanes split_lanes(const uint16_t* from, uint32_t top) {
  constexpr uint32_t kBeyondDigits = 256 * 127 + 128;
  const Words bits = widen(load<Halves>(from));
  const Words distance = top - (bits >> 7 & 0xFF);
  const Words shift = distance < 31 ? distance : 31;
  const Words significand = ((bits & 0x7F) | 0x80) << kHeadroom;
  const Words whole = significand >> shift;
  const Words integer = bits >> 15 == 0 ? whole : -whole;
  const auto fits = (whole << shift == significand) & (integer != kBeyondDigits);
  return {fits ? integer : 0, lanes_set(~fits & ((bits & 0x7FFF) != 0))};
}

template <int kBlock>
int64_t count_leftovers(const uint16_t* from, int64_t cols) {
  int64_t count = 0;
  for (int64_t start = 0; start < cols; start += kBlock) {
    const uint32_t top = top_exponent<kBlock>(from + start);
    NYBBLE_UNROLLED(v, kBlock / kLanes)
      count += __builtin_popcount(split_lanes(from + start + v * kLanes, top).leftovers);
  }
  return count;
}

inline FixedPoint fixed_point_of(Format format) {
  return visit_format(format, []<class F>(F) { return fixed_point<F>(); });
}

/// With more of a lone token left over, float32 is about as fast.
inline constexpr int kLoneLeftoverPercent = 16;

/// Whether at most `percent` of a token is left over, and the weight has the rows to make up for splitting
/// it.
inline bool splitting_pays(const uint16_t* x, const QuantizedView& w, int percent) {
  constexpr int kLeastRows = 128;
  const auto count = fixed_point_of(w.format).block_cols == 16 ? count_leftovers<16> : count_leftovers<32>;
  return w.rows >= kLeastRows && 100 * count(x, w.cols) <= percent * w.cols;
}

template <int kBlock>
void split_blocks(const uint16_t* __restrict from, int cols, float weight_unit, Token& __restrict to) {
  for (int start = 0; start < cols; start += kBlock) {
    const uint32_t top = top_exponent<kBlock>(from + start);
    to.units[start / kBlock] = float_of((top - 7 - kHeadroom) << 23) * weight_unit;
    for (int col = start; col < start + kBlock; col += kLanes) {
      const auto [integers, leftovers] = split_lanes(from + col, top);
      store(to.integers + col, narrow(integers));
      for (uint32_t rest = leftovers; rest != 0; rest &= rest - 1) {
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

inline void split(const uint16_t* from, int cols, Format format, bool in_digits, void* to) {
  Token& token = *new (to) Token;
  token.leftover_count = 0;
  const FixedPoint weights = fixed_point_of(format);
  const float weight_unit = 1.0F / static_cast<float>(weights.denominator);
  (weights.block_cols == 16 ? split_blocks<16> : split_blocks<32>)(from, cols, weight_unit, token);
  if (in_digits) to_digits(cols, weights.block_cols, token);
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
