#pragma once

// Every aarch64 processor has NEON. NYBBLE_ISA_DOTS_BYTES adds the dot product of bytes, and
// NYBBLE_ISA_DOTS_PAIRS the bfloat16 instructions. Both are assembly, because g++ 12's intrinsics for them
// cannot be called under every `-march`.

#include <arm_neon.h>

#include "core/math.hpp"
#include "cpu/simd/target.hpp"

#ifdef NYBBLE_ISA_DOTS_PAIRS
#define NYBBLE_BEGIN_ISA NYBBLE_PUSH_TARGET("+bf16")
#define NYBBLE_END_ISA NYBBLE_POP_TARGET
#elif defined(NYBBLE_ISA_DOTS_BYTES) && !defined(__ARM_FEATURE_DOTPROD)
#define NYBBLE_BEGIN_ISA NYBBLE_PUSH_TARGET("arch=armv8.2-a+dotprod")
#define NYBBLE_END_ISA NYBBLE_POP_TARGET
#else
#define NYBBLE_BEGIN_ISA
#define NYBBLE_END_ISA
#endif
#define NYBBLE_ISA_SHUFFLES_BYTES

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

inline uint8x16_t bytes_of(Words words) { return vreinterpretq_u8_u32(words); }
inline uint16x8_t halves_of(Words words) { return vreinterpretq_u16_u32(words); }
inline Words words_of(uint8x16_t bytes) { return vreinterpretq_u32_u8(bytes); }
inline Words words_of(uint16x8_t halves) { return vreinterpretq_u32_u16(halves); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

inline Floats lookup(const float* table, Words index) {
  const uint8x16x4_t entries = vld1q_u8_x4(reinterpret_cast<const uint8_t*>(table));
  return vreinterpretq_f32_u8(vqtbl4q_u8(entries, bytes_of((index & 15) * 0x04040404 + 0x03020100)));
}

inline Floats lookup_of_4(const float* table, Words index) {
  const uint8x16_t entries = vreinterpretq_u8_f32(vld1q_f32(table));
  return vreinterpretq_f32_u8(vqtbl1q_u8(entries, bytes_of(index * 0x04040404 + 0x03020100)));
}

inline Halves load_signed_bytes(const uint8_t* bytes) {
  uint32_t four = 0;
  __builtin_memcpy(&four, bytes, sizeof four);
  return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vcreate_s8(four))));
}

inline Shorts load_twice_the_bytes(const uint8_t* bytes) {
  return vreinterpretq_u16_s16(vmovl_s8(vreinterpret_s8_u8(vld1_u8(bytes))));
}

inline Floats from_signed_bytes(const uint8_t* bytes) {
  return vcvtq_f32_s32(vmovl_s16(vreinterpret_s16_u16(load_signed_bytes(bytes))));
}

inline Floats from_float16(Halves halves) { return vcvt_f32_f16(vreinterpret_f16_u16(halves)); }
inline Halves to_float16(Floats floats) { return vreinterpret_u16_f16(vcvt_f16_f32(floats)); }

inline Words repeat_16_bytes(const uint8_t* bytes) { return words_of(vld1q_u8(bytes)); }
inline Words shuffle_bytes(Words table, Words index) {
  return words_of(vqtbl1q_u8(bytes_of(table), bytes_of(index)));
}
inline Words zip_low_bytes(Words a, Words b) { return words_of(vzip1q_u8(bytes_of(a), bytes_of(b))); }
inline Words zip_high_bytes(Words a, Words b) { return words_of(vzip2q_u8(bytes_of(a), bytes_of(b))); }
inline Words zip_low_halves(Words a, Words b) { return words_of(vzip1q_u16(halves_of(a), halves_of(b))); }
inline Words zip_high_halves(Words a, Words b) { return words_of(vzip2q_u16(halves_of(a), halves_of(b))); }

#ifdef NYBBLE_ISA_DOTS_PAIRS
// A pair is two bfloat16 values in one lane.

/// `sum` plus the two products in each lane. It takes subnormals for zero, and rounds to odd.
inline Floats dot_pairs(Words a, Words b, Floats sum) {
  asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

/// Each to the nearest, ties to even.
inline Words make_pairs(Floats low, Floats high) {
  const auto rounded = [](Floats floats) {
    Words halves;
    asm("bfcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(floats));
    return halves;
  };
  return zip_low_halves(rounded(low), rounded(high));
}
#endif

#ifdef NYBBLE_ISA_DOTS_BYTES
// Integers, as in avx2.hpp.

/// `sum` plus the four products in each lane.
inline Words dot_bytes(Words a, Words b, Words sum) {
  asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

inline Words add_digits(Words low, Words high, Words sum) { return sum + low + (high << 8); }

inline Words lookup_of_8(const uint32_t* table, Words index) {
  const uint8x16x2_t entries = vld1q_u8_x2(reinterpret_cast<const uint8_t*>(table));
  return words_of(vqtbl2q_u8(entries, bytes_of((index & 7) * 0x04040404 + 0x03020100)));
}

inline Floats from_integers(Words a) { return vcvtq_f32_s32(vreinterpretq_s32_u32(a)); }
inline Words widen(Halves a) { return vmovl_u16(a); }
inline Halves narrow(Words a) { return vmovn_u32(a); }
inline uint16_t greatest_of(Shorts a) { return vmaxvq_u16(a); }

inline uint32_t lanes_set(decltype(Words{} == 0) held) {
  return vaddvq_u32(reinterpret_cast<Words>(held) & Words{1, 2, 4, 8});
}
#endif

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
