#pragma once

// Decoders turn one group of a strip's codes, kGroupCols columns of a few vectors of rows, into registers.
// `decode<kVectors>(group, row, use)` calls `use(column, vector, values)`: columns in the order that suits
// the decoder, and each column's vectors together, so that they can share a broadcast activation.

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
};

/// What another decoder gives, less each row's zero point. Taking that out of the sums instead would be
/// cheaper, but in float32 it would lose small products beside a large activation whose weight is zero.
template <class Decoder>
struct LessZeroPoints {
  static constexpr int kBits = Decoder::kBits;

  Decoder inner;
  const float* zeros = nullptr;  ///< Of the span that is being decoded.

  template <int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* group, int row, Use use) const {
    inner.template decode<kVectors>(group, row, [&](int col, int v, Floats values) NYBBLE_INLINE {
      use(col, v, values - load<Floats>(zeros + row + v * kLanes));
    });
  }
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

 private:
  /// One of the four vectors that `codes` stand for. The compiler shares the work between them.
  [[nodiscard]] NYBBLE_INLINE Floats values(Words codes, int i) const {
    const auto zip = [&](int plane) NYBBLE_INLINE {
      const Words low = shuffle_bytes(planes_[plane], codes);
      const Words high = shuffle_bytes(planes_[plane + 1], codes);
      return i < 2 ? zip_low_bytes(low, high) : zip_high_bytes(low, high);
    };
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

  float values[16];
};

using NarrowNibbleDecoder = NibbleDecoder;

#endif

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
