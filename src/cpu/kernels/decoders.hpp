#pragma once

// Decoders turn one group of a strip's codes, kGroupCols columns of a few vectors of rows, into registers.
// `decode<kVectors>(group, row, use)` calls `use(column, vector, values)`: columns in the order that suits
// the decoder, and each column's vectors together, so that they can share a broadcast activation.
//
// For a bfloat16 dot product some also have `pairs(group, row, vector, step)`, which looks up columns
// 2 * step and the next, into the halves of each lane. The compiler shares the work between its calls.

#include "cpu/kernels/elements.hpp"
#include "cpu/tiles.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

NYBBLE_INLINE inline Words load_nibbles(const uint8_t* group, int row, int vector) {
  return load<Words>(group + 4 * (row + vector * kLanes));
}

template <class Element>
struct ByteDecoder {
  static constexpr int kBits = 8;

  template <int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* group, int row, Use use) const {
    NYBBLE_UNROLLED(col, kGroupCols) {
      NYBBLE_UNROLLED(v, kVectors)
        use(col, v, decode_bytes<Element>(group + col * kStripRows + row + v * kLanes));
    }
  }

#ifdef NYBBLE_ISA_PERMUTES_BYTES
  /// Two vectors' codes fill a register. Each byte of their values has a table, and the two are zipped.
  [[nodiscard]] NYBBLE_INLINE Words pairs(const uint8_t* group, int row, int v, int step) const
    requires(!std::is_integral_v<Element>)
  {
    static_assert(sizeof(Words) == kStripRows);
    static constexpr auto kPlanes = [] {
      std::array<std::array<uint8_t, 128>, 2> planes{};
      for (uint32_t code = 0; code < 128; ++code) {
        const uint32_t bits = BFloat16::encode(Element::decode(code));
        for (const int plane : {0, 1}) planes[plane][code] = static_cast<uint8_t>(bits >> 8 * plane);
      }
      return planes;
    }();
    // Zipping takes the first 8 of every 16 bytes for one vector, and the rest for the other.
    static constexpr auto kOrder = [] {
      std::array<uint8_t, sizeof(Words)> order{};
      for (int i = 0; i < kStripRows; ++i)
        order[i] = static_cast<uint8_t>(i % 2 * kStripRows + i / 8 % 2 * kLanes + i / 16 * 4 + i % 8 / 2);
      return order;
    }();
    const uint32_t first_row = row + v / 2 * 2 * kLanes;
    const Words codes =
        lookup_bytes(group + 2 * step * kStripRows, load<Words>(kOrder.data()) + first_row * 0x01010101);
    const Words low = lookup_bytes(kPlanes[0].data(), codes);
    const Words high = lookup_bytes(kPlanes[1].data(), codes) | (codes & 0x80808080);
    return v % 2 == 0 ? zip_low_bytes(low, high) : zip_high_bytes(low, high);
  }
#endif
};

/// E4M3 over kE4M3OverFloat16, for activations that make up the factor.
struct SmallE4M3Decoder {
  static constexpr int kBits = 8;

  template <int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* group, int row, Use use) const {
    // The 16-bit steps fill whole registers, whose halves are cheaper to load again than to shuffle out.
    alignas(64) uint16_t halves[kGroupCols][kVectors * kLanes];
    NYBBLE_UNROLLED(col, kGroupCols) {
      const uint8_t* codes = group + col * kStripRows + row;
      if constexpr (kVectors == 1) store(halves[col], e4m3_to_float16(load_signed_bytes(codes)));
      NYBBLE_UNROLLED(pair, kVectors / 2) {
        const int at = 2 * pair * kLanes;
        store(halves[col] + at, e4m3_to_float16(load_twice_the_bytes(codes + at)));
      }
    }
    asm("" : "+m"(halves));
    NYBBLE_UNROLLED(col, kGroupCols) {
      NYBBLE_UNROLLED(v, kVectors) use(col, v, from_float16(load<Halves>(halves[col] + v * kLanes)));
    }
  }
};

// The next two subtract each row's zero point. Taking that out of the sums instead would be cheaper, but in
// float32 it would lose small products beside a large activation whose weight is zero.

struct Int8Decoder {
  static constexpr int kBits = 8;

  const float* zeros = nullptr;  ///< Of the span that is being decoded.

  template <int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* group, int row, Use use) const {
    ByteDecoder<std::int8_t>().decode<kVectors>(group, row, [&](int col, int v, Floats values) NYBBLE_INLINE {
      use(col, v, values - load<Floats>(zeros + row + v * kLanes));
    });
  }
};

/// A nibble needs no shift to become a float: it stays where it is, under an exponent that makes its last bit
/// worth 1. That adds a power of two, which goes out with the zero point.
struct Int4Decoder {
  static constexpr int kBits = 4;

  const float* zeros = nullptr;

  template <int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* group, int row, Use use) const {
    Words codes[kVectors];
    Floats zero[kVectors];
    NYBBLE_UNROLLED(v, kVectors) {
      codes[v] = load_nibbles(group, row, v);
      zero[v] = load<Floats>(zeros + row + v * kLanes);
    }
    NYBBLE_UNROLLED(col, kGroupCols) {
      const int place = 4 * (col / 2);  // within the half of the word that holds this column
      const float power = power_of_two(23 - place);
      NYBBLE_UNROLLED(v, kVectors) {
        const Words half = col % 2 == 0 ? codes[v] : codes[v] >> 16;
        use(col, v, as_floats((half & 15U << place) | bits_of(power)) - (zero[v] + power));
      }
    }
  }

#ifdef NYBBLE_ISA_PERMUTES_BYTES
  /// Each byte becomes 16 + code - zero point, which borrows from no other.
  [[nodiscard]] NYBBLE_INLINE Words pairs(const uint8_t* group, int row, int v, int step) const {
    constexpr Floats kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words raise = as_words(0x1p23F + 16 - load<Floats>(zeros + row + v * kLanes)) % 32 * 0x01010101;
    const Words bytes = (load_nibbles(group, row, v) >> 4 * (step % 2) & 0x0F0F0F0F) + raise;
    return lookup_halves(round_to_halves(kLane - 16, kLane), bytes >> 8 * (step / 2));
  }
#endif
};

template <class Decoder>
concept SubtractsZeroPoints = requires(Decoder decoder) { decoder.zeros; };

#ifdef NYBBLE_ISA_SHUFFLES_BYTES

// Zipping moves bytes across lanes. These orders undo that in advance, so that lanes end up as rows.
inline constexpr uint8_t kOrderForTwoPlanes[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
inline constexpr uint8_t kOrderForFourPlanes[] = {0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15};

/// Looks up each byte of the values in a table of its own, and zips the bytes together. With two such planes
/// the values are rounded to bfloat16, which holds E2M1 exactly; with four they are whole.
template <int kPlanes>
class PlaneDecoder {
 public:
  static constexpr int kBits = 4;

  explicit PlaneDecoder(const float* values) {
    for (int plane = 0; plane < kPlanes; ++plane) {
      uint8_t bytes[16];
      for (int code = 0; code < 16; ++code) {
        const uint32_t bits = kPlanes == 2 ? BFloat16::encode(values[code]) : bits_of(values[code]);
        bytes[code] = static_cast<uint8_t>(bits >> 8 * plane);
      }
      planes_[plane] = repeat_16_bytes(bytes);
    }
  }

  template <int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* group, int row, Use use) const {
    const Words order = repeat_16_bytes(kPlanes == 2 ? kOrderForTwoPlanes : kOrderForFourPlanes);
    Words codes[kVectors];
    NYBBLE_UNROLLED(v, kVectors) codes[v] = shuffle_bytes(load_nibbles(group, row, v), order);
    // The low nibbles of a word's bytes are columns 0, 1, 4 and 5; the high ones are 2, 3, 6 and 7.
    NYBBLE_UNROLLED(nibble, 2) {
      NYBBLE_UNROLLED(i, 4) {
        NYBBLE_UNROLLED(v, kVectors) {
          use(2 * nibble + i / 2 * 4 + i % 2, v, values(codes[v] >> 4 * nibble & 0x0F0F0F0F, i));
        }
      }
    }
  }

  [[nodiscard]] NYBBLE_INLINE Words pairs(const uint8_t* group, int row, int v, int step) const
    requires(kPlanes == 2)
  {
    const Words codes = shuffle_bytes(load_nibbles(group, row, v), repeat_16_bytes(kOrderForTwoPlanes));
    return zip_planes(codes >> 4 * (step % 2) & 0x0F0F0F0F, 0, step >= 2);
  }

 private:
  [[nodiscard]] NYBBLE_INLINE Words zip_planes(Words codes, int plane, bool upper) const {
    const Words low = shuffle_bytes(planes_[plane], codes);
    const Words high = shuffle_bytes(planes_[plane + 1], codes);
    return upper ? zip_high_bytes(low, high) : zip_low_bytes(low, high);
  }

  /// One of the four vectors that `codes` stand for. The compiler shares the work between them.
  [[nodiscard]] NYBBLE_INLINE Floats values(Words codes, int i) const {
    const auto zip = [&](int plane) NYBBLE_INLINE { return zip_planes(codes, plane, i >= 2); };
    if constexpr (kPlanes == 2) {
      return as_floats(i % 2 == 0 ? zip(0) << 16 : zip(0) & 0xFFFF0000);
    } else {
      return as_floats(i % 2 == 0 ? zip_low_halves(zip(0), zip(2)) : zip_high_halves(zip(0), zip(2)));
    }
  }

  Words planes_[kPlanes];
};

using NibbleDecoder = PlaneDecoder<4>;
/// May round the values to bfloat16.
using NarrowNibbleDecoder = PlaneDecoder<2>;

#else

struct NibbleDecoder {
  static constexpr int kBits = 4;

  explicit NibbleDecoder(const float* table) { std::memcpy(values, table, sizeof values); }

  template <int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* group, int row, Use use) const {
    Words codes[kVectors];
    NYBBLE_UNROLLED(v, kVectors) codes[v] = load_nibbles(group, row, v);
    NYBBLE_UNROLLED(col, kGroupCols) {
      NYBBLE_UNROLLED(v, kVectors) use(col, v, lookup(values, codes[v] >> 4 * nibble_of_column(col)));
    }
  }

#ifdef NYBBLE_ISA_DOTS_PAIRS
  [[nodiscard]] NYBBLE_INLINE Words pairs(const uint8_t* group, int row, int v, int step) const {
    // The table is there twice, so that the fifth bit of an index is harmless.
    const auto table = load<Floats>(values);
    return lookup_halves(round_to_halves(table, table), load_nibbles(group, row, v) >> 4 * step);
  }
#endif

  float values[16];
};

using NarrowNibbleDecoder = NibbleDecoder;

#endif

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
