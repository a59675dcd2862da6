#pragma once

// What the two fixed-point multipliers share: the product of bytes, and the leftovers.

#include "cpu/kernels/chunks.hpp"
#include "cpu/kernels/decoders.hpp"
#include "cpu/kernels/split.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

/// The low and the high bytes of the integers that a format's codes stand for.
using IntegerBytes = std::array<std::array<uint8_t, 16>, 2>;

template <class F>
inline constexpr IntegerBytes kIntegerBytes = [] {
  IntegerBytes planes{};
  for (int code = 0; code < 16; ++code) {
    const float value = kNibbleValues<F>[code] * fixed_point<F>().denominator;
    const auto integer = static_cast<int>(value < 0 ? value - 0.5F : value + 0.5F);
    planes[0][code] = static_cast<uint8_t>(integer);
    planes[1][code] = static_cast<uint8_t>(integer >> 8);
  }
  return planes;
}();

NYBBLE_INLINE inline const uint8_t* codes_at(const Chunk& chunk, int col) {
  return chunk.codes + col * (kStripRows / 2);
}

/// A span is a power of two.
NYBBLE_INLINE inline const float* scales_at(const Chunk& chunk, int col) {
  return chunk.scales + (col >> __builtin_ctz(chunk.span)) * kStripRows;
}

NYBBLE_INLINE inline const Token* tokens_of(const Chunk& chunk) {
  return reinterpret_cast<const Token*>(chunk.x);
}

/// One token in digits, times E2M1 or int4. The weights stay unsigned bytes, which saves nearly half of their
/// decoding. Their bias or zero point comes out of each block's sum.
template <Nibbles kNibbles, int kBlock>
void stream_digits(Chunk chunk) {
  constexpr bool kInteger = kNibbles == Nibbles::kInteger;
  constexpr int kVectors = 4;
  // AVX2 sums bytes' products in 16 bits. Those hold a product for every second column of a part.
  constexpr int kPartCols = kInteger ? 32 : 16;
  static_assert(kPartCols / 2 * (kInteger ? 15 : 2 * kE2M1Bias) * 128 <= INT16_MAX);
  constexpr int kPartBytes = kPartCols * kVectors * kLanes / 2;
  static constexpr auto kBiased = [] {
    std::array<uint8_t, 16> table = kIntegerBytes<Mxfp4>[0];
    for (uint8_t& integer : table) integer += kE2M1Bias;
    return table;
  }();
  const Words table = repeat_16_bytes(kBiased.data());
  const Token& x = *tokens_of(chunk);
  const uint8_t* ahead = chunk.codes + kPrefetchBytes;
  for (int block = 0; block < chunk.cols / kBlock; ++block) {
    for (int row = 0; row < kStripRows; row += kVectors * kLanes) {
      Words sums[kVectors] = {};
      NYBBLE_UNROLLED(part, kBlock / kPartCols) {
        prefetch(ahead, kPartBytes);
        ahead += kPartBytes;
        Words low[kVectors] = {};
        Words high[kVectors] = {};
        NYBBLE_UNROLLED(group, kPartCols / kGroupCols) {
          const int col = block * kBlock + kPartCols * part + group * kGroupCols;
          NYBBLE_UNROLLED(v, kVectors) {
            const Words codes = load_nibbles(codes_at(chunk, col), row, v);
            NYBBLE_UNROLLED(nibble, 2) {
              const Words nibbles = codes >> 4 * nibble & 0x0F0F0F0F;
              const Words w = kInteger ? nibbles : shuffle_bytes(table, nibbles);
              const uint16_t* digits = x.integers + col + 4 * nibble;
              low[v] = dot_bytes(w, splat(load<uint32_t>(digits)), low[v]);
              high[v] = dot_bytes(w, splat(load<uint32_t>(digits + 2)), high[v]);
            }
          }
        }
        NYBBLE_UNROLLED(v, kVectors) sums[v] = add_digits(low[v], high[v], sums[v]);
      }
      // The bias adds under 2^24, so the conversion rounds only a sum that is large without it.
      NYBBLE_UNROLLED(v, kVectors) {
        const float* scales = scales_at(chunk, block * kBlock) + row + v * kLanes;
        const Floats bias = kInteger ? load<Floats>(zeros_of(scales)) : splat(float{kE2M1Bias});
        const Floats sum =
            multiply_add(from_integers(sums[v]), splat(x.units[block]), bias * x.offsets[block]);
        float* total = chunk.sums + row + v * kLanes;
        store(total, multiply_add(sum, load<Floats>(scales), load<Floats>(total)));
      }
    }
  }
}

/// By the low four bits of each lane. E2M1 is a sign and a magnitude, which takes half the look-ups.
NYBBLE_INLINE inline Floats e2m1_values(Words codes) {
  // The magnitude's bits come along with the sign, so the table holds them flipped in advance.
  static constexpr auto kFlipped = [] {
    std::array<uint32_t, 8> table{};
    for (uint32_t code = 0; code < 8; ++code) table[code] = bits_of(E2M1::decode(code)) ^ code << 28;
    return table;
  }();
  return as_floats(lookup_of_8(kFlipped.data(), codes) ^ codes << 28);
}

template <Nibbles kNibbles>
void add_leftovers(const float* values, Chunk chunk, int tokens) {
  constexpr int kVectors = kStripRows / kLanes;
  for (const Token* x = tokens_of(chunk); tokens > 0; --tokens, ++x, chunk.sums += kStripRows) {
    if (x->leftover_count == 0) continue;
    Floats totals[kVectors];
    NYBBLE_UNROLLED(v, kVectors) totals[v] = load<Floats>(chunk.sums + v * kLanes);
    for (int i = 0; i < x->leftover_count; ++i) {
      const auto col = static_cast<int>(x->leftovers[i] & 0xFFFF);
      const Floats value = as_floats(splat(x->leftovers[i] & 0xFFFF0000));
      const uint8_t* group = codes_at(chunk, col / kGroupCols * kGroupCols);
      const Words shift = splat(static_cast<uint32_t>(4 * nibble_of_column(col % kGroupCols)));
      NYBBLE_UNROLLED(v, kVectors) {
        const Words codes = load_nibbles(group, 0, v) >> shift;
        const float* scales = scales_at(chunk, col) + v * kLanes;
        const Floats w = kNibbles == Nibbles::kCodeBook ? lookup(values, codes)
                         : kNibbles == Nibbles::kE2M1
                             ? e2m1_values(codes)
                             : from_integers(codes & 15) - load<Floats>(zeros_of(scales));
        totals[v] = multiply_add(w * load<Floats>(scales), value, totals[v]);
      }
    }
    NYBBLE_UNROLLED(v, kVectors) store(chunk.sums + v * kLanes, totals[v]);
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
