#pragma once

// The vectors of the instruction set that this file is being compiled for. The build names it in NYBBLE_ISA,
// which is also the namespace of its kernels, and its header in NYBBLE_ISA_HEADER. Arithmetic, comparisons
// and shifts are the compiler's vector operators. portable.hpp says what else an instruction set provides.

#include <cstring>

#include "core/math.hpp"
#include NYBBLE_ISA_HEADER

/// For small functions and lambdas whose vectors must stay in registers.
#define NYBBLE_INLINE __attribute__((always_inline))
/// A loop that is unrolled whole, so that arrays indexed by `i` become registers.
#define NYBBLE_UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); ++i)

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

template <class Vector>
NYBBLE_INLINE inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
NYBBLE_INLINE inline void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

NYBBLE_INLINE inline void prefetch(const uint8_t* first, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64) __builtin_prefetch(first + line);
}

/// Only as far as the second-level cache.
NYBBLE_INLINE inline void prefetch_far(const void* first, int64_t bytes) {
  for (int64_t line = 0; line < bytes; line += 64)
    __builtin_prefetch(static_cast<const uint8_t*>(first) + line, 0, 2);
}

NYBBLE_INLINE inline Floats as_floats(Words words) { return reinterpret_cast<Floats>(words); }
NYBBLE_INLINE inline Words as_words(Floats floats) { return reinterpret_cast<Words>(floats); }

NYBBLE_INLINE inline Words splat(uint32_t word) { return Words{} + word; }
NYBBLE_INLINE inline Floats splat(float value) { return value - Floats{}; }  // adding would lose -0

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
