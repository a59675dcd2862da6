#pragma once

#include <arm_neon.h>

#include "core/math.hpp"

// Every aarch64 processor has NEON.
#define NYBBLE_BEGIN_ISA
#define NYBBLE_END_ISA
#define NYBBLE_ISA_SHUFFLES_BYTES

namespace nybble::cpu::neon {

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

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

}  // namespace nybble::cpu::neon
