#pragma once

// Small floats, moved into the fields of pairs of a 16-bit type by integer operations alone.

#include "gpu/linear/decoders/interface.hpp"

namespace nybble::gpu {

/// Four pairs worth their codes times 2^-126 in bfloat16, or 2^-14 in float16. See E2M1Word.
template <class T>
NYBBLE_DEVICE Chunk e2m1_pairs(uint32_t word) {
  const auto pair = [](uint32_t bits, int shift) {
    if constexpr (kIsBf16<T>)
      return bits << shift & E2M1Word::kPairMask;
    else  // The factor 9 makes a second copy, three bits up, where float16 has its exponent.
      return (bits & E2M1Word::kPairMask >> shift) * (9U << shift) & 0x8E008E00;
  };
  const uint32_t rest =
      select_bits(E2M1Word::kNearMask, word << E2M1Word::kNear, funnel_left(word, word, E2M1Word::kFar));
  return {{pair(word, 4), pair(rest, 4), pair(word, 0), pair(rest, 0)}};
}

/// How an 8-bit float's bits move.
struct BytePlacement {
  uint32_t multiplier = 0;  ///< Shifts the exponent into place...
  uint32_t mask = 0;        ///< ...and keeps it, the sign and the mantissa.

  template <class Element, class T>
  static constexpr BytePlacement of() {
    const int shift = NarrowType{kIsBf16<T>}.mantissa_bits - Element::kMantissaBits;
    return {1U << shift, both_halves(0x8000 | 0x7F << shift)};
  }
};

/// Four pairs of 8-bit floats, moved into the fields of a 16-bit type. Sign extension puts the sign in place
/// whatever the shift.
NYBBLE_DEVICE Chunk fp8_pairs(uint32_t near, uint32_t far, const BytePlacement& placement) {
  const auto place = [&](uint32_t pair) { return pair * placement.multiplier & placement.mask; };
  return {{place(widen_signed_bytes<0>(near)), place(widen_signed_bytes<1>(near)),
           place(widen_signed_bytes<0>(far)), place(widen_signed_bytes<1>(far))}};
}

}  // namespace nybble::gpu
