#pragma once

// Decoders turn one group of a strip's codes, kGroupCols columns of kLanes rows, into vectors in registers.
// `decoder(group, row, use)` calls `use(column, values)` for each column, in the order that suits it.

#include "cpu/kernels/elements.hpp"
#include "cpu/tiles.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

template <class Element>
struct ByteDecoder {
  static constexpr int kBits = 8;

  template <class Use>
  NYBBLE_INLINE void operator()(const uint8_t* group, int row, Use use) const {
    NYBBLE_UNROLL
    for (int col = 0; col < kGroupCols; ++col)
      use(col, decode_bytes<Element>(group + col * kStripRows + row));
  }
};

#ifdef NYBBLE_ISA_SHUFFLES_BYTES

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

  template <class Use>
  NYBBLE_INLINE void operator()(const uint8_t* group, int row, Use use) const {
    // Zipping moves bytes across lanes. This order undoes that in advance, so that lanes end up as rows.
    static constexpr uint8_t kForTwo[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    static constexpr uint8_t kForFour[] = {0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15};
    const Words codes =
        shuffle_bytes(load<Words>(group + 4 * row), repeat_16_bytes(kPlanes == 2 ? kForTwo : kForFour));
    decode_nibbles(codes & 0x0F0F0F0F, 0, use);
    decode_nibbles(codes >> 4 & 0x0F0F0F0F, 2, use);
  }

 private:
  /// Gives columns `col` + 0, 1, 4 and 5.
  template <class Use>
  NYBBLE_INLINE void decode_nibbles(Words codes, int col, Use use) const {
    Words bytes[kPlanes];
    NYBBLE_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane) bytes[plane] = shuffle_bytes(planes_[plane], codes);
    NYBBLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto zip = [&](int plane) NYBBLE_INLINE {
        return half == 0 ? zip_low_bytes(bytes[plane], bytes[plane + 1])
                         : zip_high_bytes(bytes[plane], bytes[plane + 1]);
      };
      if constexpr (kPlanes == 2) {
        use(col + 4 * half, as_floats(zip(0) << 16));
        use(col + 4 * half + 1, as_floats(zip(0) & 0xFFFF0000));
      } else {
        use(col + 4 * half, as_floats(zip_low_halves(zip(0), zip(2))));
        use(col + 4 * half + 1, as_floats(zip_high_halves(zip(0), zip(2))));
      }
    }
  }

  Words planes_[kPlanes];
};

using NibbleDecoder = PlaneDecoder<4>;
/// May round the values to bfloat16.
using NarrowNibbleDecoder = PlaneDecoder<2>;

#else

class NibbleDecoder {
 public:
  static constexpr int kBits = 4;

  explicit NibbleDecoder(const float* values) {
    std::memcpy(values_, values, sizeof values_);
#ifdef NYBBLE_ISA_DOTS_PAIRS
    uint16_t halves[32];
    for (int i = 0; i < 32; ++i) halves[i] = static_cast<uint16_t>(BFloat16::encode(values[i % 16]));
    halves_ = load<Words>(halves);
#endif
  }

  template <class Use>
  NYBBLE_INLINE void operator()(const uint8_t* group, int row, Use use) const {
    const auto codes = load<Words>(group + 4 * row);
    NYBBLE_UNROLL
    for (int col = 0; col < kGroupCols; ++col) use(col, lookup(values_, codes >> 4 * nibble_of_column(col)));
  }

#ifdef NYBBLE_ISA_DOTS_PAIRS
  /// Calls `use(column / 2, pairs)`. The table is there twice, so that the fifth bit of an index is harmless.
  template <class Use>
  NYBBLE_INLINE void pairs(const uint8_t* group, int row, Use use) const {
    const auto codes = load<Words>(group + 4 * row);
    NYBBLE_UNROLL
    for (int pair = 0; pair < kGroupCols / 2; ++pair) use(pair, lookup_halves(halves_, codes >> 4 * pair));
  }
#endif

 private:
  float values_[16];
#ifdef NYBBLE_ISA_DOTS_PAIRS
  Words halves_;
#endif
};

using NarrowNibbleDecoder = NibbleDecoder;

#endif

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
