#pragma once

// Vectors of element values from their codes.

#include <array>

#include "cpu/simd/simd.hpp"
#include "formats/block_formats.hpp"

namespace nybble::cpu {

inline constexpr std::array<float, 16> kE2M1Values = [] {
  std::array<float, 16> values{};
  for (uint32_t code = 0; code < 16; ++code) values[code] = E2M1::decode(code);
  return values;
}();

/// What the 16 codes of a 4-bit format stand for.
constexpr const float* nibble_values(Format format) {
  return format == Format::kNf4   ? kNf4Book.values.data()
         : format == Format::kFp4 ? kFp4Book.values.data()
                                  : kE2M1Values.data();
}

}  // namespace nybble::cpu

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

inline constexpr float kE4M3OverFloat16 = power_of_two(Float16::kBias - E4M3::kBias);

/// The float16 that is E4M3's value over kE4M3OverFloat16, from sign-extended codes: one, or a vector.
template <class Codes>
NYBBLE_INLINE inline Codes e4m3_to_float16(Codes codes) {
  // The top exponent bit holds a copy of the sign. Only NaN's all-ones code carries into it, so this
  // clears it for numbers and sets it for NaN.
  const Codes shifted = codes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

/// One 8-bit float for each lane. The way through float16 handles subnormals at full speed.
template <class Element>
NYBBLE_INLINE inline Floats decode_bytes(const uint8_t* codes) {
  if constexpr (std::is_same_v<Element, E5M2>) {
    return from_float16(load_signed_bytes(codes) << 8);
  } else {
    return from_float16(e4m3_to_float16(load_signed_bytes(codes))) * kE4M3OverFloat16;
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
