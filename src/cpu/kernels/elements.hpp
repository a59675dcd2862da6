#pragma once

// Vectors of element values from their codes.

#include <array>

#include "cpu/simd/simd.hpp"
#include "formats/block_formats.hpp"

namespace nybble::cpu {

template <class F>
inline constexpr std::array<float, 16> kNibbleValues = nibble_values<F>();

/// What the 16 codes of a 4-bit format stand for. Null for a wider one.
constexpr const float* nibble_values_of(Format format) {
  return visit_format(format, []<class F>(F) -> const float* {
    if constexpr (F::kBits == 4) return kNibbleValues<F>.data();
    return nullptr;
  });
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

/// One 8-bit element for each lane. The way through float16 handles subnormals at full speed.
template <class Element>
NYBBLE_INLINE inline Floats decode_bytes(const uint8_t* codes) {
  if constexpr (std::is_same_v<Element, std::int8_t>) {
    return from_signed_bytes(codes);
  } else if constexpr (std::is_same_v<Element, E5M2>) {
    return from_float16(load_signed_bytes(codes) << 8);
  } else {
    static_assert(std::is_same_v<Element, E4M3>);
    return from_float16(e4m3_to_float16(load_signed_bytes(codes))) * kE4M3OverFloat16;
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
