#pragma once

// NYBBLE_ISA_DOTS_PAIRS adds the bfloat16 instructions, and the permutations of bytes.

#include <immintrin.h>

#include "core/math.hpp"
#include "cpu/simd/target.hpp"

#ifdef NYBBLE_ISA_DOTS_PAIRS
#define NYBBLE_BEGIN_ISA \
  NYBBLE_PUSH_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vbmi")
#define NYBBLE_ISA_PERMUTES_BYTES
#else
#define NYBBLE_BEGIN_ISA NYBBLE_PUSH_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
#endif
#define NYBBLE_END_ISA NYBBLE_POP_TARGET

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Full masks cost nothing, and g++ 12 warns that the unmasked intrinsics read an uninitialized value.
inline constexpr __mmask16 kAllLanes = 0xFFFF;

inline __m512i raw(Words words) { return reinterpret_cast<__m512i>(words); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

inline Floats lookup(const float* table, Words index) {
  return _mm512_maskz_permutexvar_ps(kAllLanes, raw(index), _mm512_loadu_ps(table));
}

inline Floats lookup_of_4(const float* table, Words index) {
  return _mm512_maskz_permutevar_ps(kAllLanes, _mm512_maskz_broadcast_f32x4(kAllLanes, _mm_loadu_ps(table)),
                                    raw(index));
}

inline Halves load_signed_bytes(const uint8_t* bytes) {
  return reinterpret_cast<Halves>(
      _mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}

inline Shorts load_twice_the_bytes(const uint8_t* bytes) {
  return reinterpret_cast<Shorts>(
      _mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes))));
}

inline Floats from_signed_bytes(const uint8_t* bytes) {
  const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  return _mm512_maskz_cvtepi32_ps(kAllLanes, _mm512_maskz_cvtepi8_epi32(kAllLanes, packed));
}

inline Floats from_float16(Halves halves) {
  return _mm512_maskz_cvtph_ps(kAllLanes, reinterpret_cast<__m256i>(halves));
}

inline Halves to_float16(Floats floats) {
  return reinterpret_cast<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, floats, _MM_FROUND_TO_NEAREST_INT));
}

#ifdef NYBBLE_ISA_DOTS_PAIRS
// A pair is two bfloat16 values in one lane. These instructions take subnormals for zero.

/// `sum` plus the two products in each lane.
inline Floats dot_pairs(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
}

/// For each half of each lane, the half of `table` that its low five bits name.
inline Words lookup_halves(Words table, Words index) {
  return reinterpret_cast<Words>(_mm512_permutexvar_epi16(raw(index), raw(table)));
}

/// For each byte, the one of 128 in `table` that its low seven bits name.
inline Words lookup_bytes(const uint8_t* table, Words index) {
  return reinterpret_cast<Words>(
      _mm512_permutex2var_epi8(_mm512_loadu_si512(table), raw(index), _mm512_loadu_si512(table + 64)));
}

// Each 16 bytes of a vector are zipped on their own.
inline Words zip_low_bytes(Words a, Words b) {
  return reinterpret_cast<Words>(_mm512_unpacklo_epi8(raw(a), raw(b)));
}
inline Words zip_high_bytes(Words a, Words b) {
  return reinterpret_cast<Words>(_mm512_unpackhi_epi8(raw(a), raw(b)));
}

/// All of `first`, then all of `second`, each to the nearest, ties to even.
inline Words round_to_halves(Floats first, Floats second) {
  return reinterpret_cast<Words>(_mm512_cvtne2ps_pbh(second, first));
}

inline Words make_pairs(Floats low, Floats high) {
  constexpr Words kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return lookup_halves(round_to_halves(low, high), kLane | (kLane + 16) << 16);
}
#endif

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
