#pragma once

#include <immintrin.h>

#include "core/math.hpp"
#include "cpu/simd/target.hpp"

#define NYBBLE_BEGIN_ISA NYBBLE_PUSH_TARGET("avx2,fma,f16c")
#define NYBBLE_END_ISA NYBBLE_POP_TARGET
#define NYBBLE_ISA_SHUFFLES_BYTES

NYBBLE_BEGIN_ISA
namespace nybble::cpu::avx2 {

inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

inline __m256i raw(Words words) { return reinterpret_cast<__m256i>(words); }
inline Words words_of(__m256i bits) { return reinterpret_cast<Words>(bits); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats lookup(const float* table, Words index) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), raw(index)),
                          _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), raw(index)),
                          reinterpret_cast<Floats>(index << 28));
}

inline Floats lookup_of_4(const float* table, Words index) {
  const __m128 entries = _mm_loadu_ps(table);
  return _mm256_permutevar_ps(_mm256_set_m128(entries, entries), raw(index));
}

inline Halves load_signed_bytes(const uint8_t* bytes) {
  return reinterpret_cast<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)));
}

inline Shorts load_twice_the_bytes(const uint8_t* bytes) {
  return reinterpret_cast<Shorts>(
      _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}

inline Floats from_signed_bytes(const uint8_t* bytes) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadu_si64(bytes)));
}

inline Floats from_float16(Halves halves) { return _mm256_cvtph_ps(reinterpret_cast<__m128i>(halves)); }

inline Halves to_float16(Floats floats) {
  return reinterpret_cast<Halves>(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

// Byte shuffles, where they beat `lookup`. Each 16 bytes of a vector are shuffled on their own.

inline Words repeat_16_bytes(const uint8_t* bytes) {
  return words_of(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}

inline Words shuffle_bytes(Words table, Words index) {
  return words_of(_mm256_shuffle_epi8(raw(table), raw(index)));
}
inline Words zip_low_bytes(Words a, Words b) { return words_of(_mm256_unpacklo_epi8(raw(a), raw(b))); }
inline Words zip_high_bytes(Words a, Words b) { return words_of(_mm256_unpackhi_epi8(raw(a), raw(b))); }
inline Words zip_low_halves(Words a, Words b) { return words_of(_mm256_unpacklo_epi16(raw(a), raw(b))); }
inline Words zip_high_halves(Words a, Words b) { return words_of(_mm256_unpackhi_epi16(raw(a), raw(b))); }

// Integers, for fixed_point.cpp. A pair is two signed 16-bit integers in one lane.

/// `sum` plus the two products in each lane.
inline Words dot_integer_pairs(Words a, Words b, Words sum) {
  sum += words_of(_mm256_madd_epi16(raw(a), raw(b)));
  asm("" : "+x"(sum));  // or compilers regroup a block's additions, and run out of registers
  return sum;
}

/// Likewise in each half of a lane, for unsigned bytes `a` and signed bytes `b`.
inline Words dot_bytes(Words a, Words b, Words sum) {
  sum = words_of(_mm256_add_epi16(raw(sum), _mm256_maddubs_epi16(raw(a), raw(b))));
  asm("" : "+x"(sum));
  return sum;
}

/// `sum` + `low` + 256 * `high`, where those two come from `dot_bytes`.
inline Words add_digits(Words low, Words high, Words sum) {
  return dot_integer_pairs(high, Words{} + 0x01000100, dot_integer_pairs(low, Words{} + 0x00010001, sum));
}

inline Words subtract_bytes(Words a, Words b) { return words_of(_mm256_sub_epi8(raw(a), raw(b))); }

/// Pairs of the signed bytes 0 and 2 of each lane, and of 1 and 3.
inline Words extend_even_bytes(Words a) {
  return words_of(_mm256_maddubs_epi16(_mm256_set1_epi16(1), raw(a)));
}
inline Words extend_odd_bytes(Words a) { return words_of(_mm256_srai_epi16(raw(a), 8)); }

inline Words lookup_of_8(const uint32_t* table, Words index) {
  return words_of(
      _mm256_permutevar8x32_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(table)), raw(index)));
}

inline Floats from_integers(Words a) { return _mm256_cvtepi32_ps(raw(a)); }

inline Words to_integers(Floats a) { return words_of(_mm256_cvttps_epi32(a)); }

inline Words widen(Halves a) { return words_of(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(a))); }
inline Halves narrow(Words a) { return __builtin_convertvector(a, Halves); }

inline uint16_t greatest_of(Shorts a) {
  const auto flipped = reinterpret_cast<__m256i>(~a);  // the instruction finds the least
  const __m128i half = _mm_min_epu16(_mm256_castsi256_si128(flipped), _mm256_extracti128_si256(flipped, 1));
  return static_cast<uint16_t>(~_mm_cvtsi128_si32(_mm_minpos_epu16(half)));
}

/// A bit for each lane in which a comparison held.
inline uint32_t lanes_set(decltype(Words{} == 0) held) {
  return _mm256_movemask_ps(reinterpret_cast<Floats>(held));
}

}  // namespace nybble::cpu::avx2
NYBBLE_END_ISA
