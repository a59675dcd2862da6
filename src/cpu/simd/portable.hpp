#pragma once

// Any processor: four lanes, which the compiler maps to whatever the baseline has.

#include "formats/elements.hpp"

#define NYBBLE_BEGIN_ISA
#define NYBBLE_END_ISA

namespace nybble::cpu::portable {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

/// a * b + c, fused or not.
inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

/// Entries of a table of 16, by the low four bits of each lane.
inline Floats lookup(const float* table, Words index) {
  return Floats{table[index[0] % 16], table[index[1] % 16], table[index[2] % 16], table[index[3] % 16]};
}

/// Entries of a table of 4. No index is larger.
inline Floats lookup_of_4(const float* table, Words index) { return lookup(table, index); }

/// One byte for each lane, sign-extended.
inline Halves load_signed_bytes(const uint8_t* bytes) {
  Halves halves{};
  for (int i = 0; i < kLanes; ++i) halves[i] = static_cast<uint16_t>(static_cast<std::int8_t>(bytes[i]));
  return halves;
}

/// The same for two vectors' lanes, which fills a register.
inline Shorts load_twice_the_bytes(const uint8_t* bytes) {
  Shorts shorts{};
  for (int i = 0; i < 2 * kLanes; ++i) shorts[i] = static_cast<uint16_t>(static_cast<std::int8_t>(bytes[i]));
  return shorts;
}

inline Floats from_signed_bytes(const uint8_t* bytes) {
  Floats floats{};
  for (int i = 0; i < kLanes; ++i) floats[i] = static_cast<std::int8_t>(bytes[i]);
  return floats;
}

inline Floats from_float16(Halves halves) {
  Floats floats{};
  for (int i = 0; i < kLanes; ++i) floats[i] = Float16::decode(halves[i]);
  return floats;
}

/// To the nearest, ties to even.
inline Halves to_float16(Floats floats) {
  Halves halves{};
  for (int i = 0; i < kLanes; ++i) halves[i] = static_cast<uint16_t>(Float16::encode(floats[i]));
  return halves;
}

}  // namespace nybble::cpu::portable
