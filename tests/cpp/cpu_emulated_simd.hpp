#pragma once

// Stands in for cpu/simd/avx512.hpp and amx.hpp with scalar loops, so that any machine runs the multiply
// kernels as those sets shape them: 16 lanes, 32 registers, pairs of bfloat16 and tiles. It cannot find a
// mistake in those two headers.

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "formats/elements.hpp"

#define NYBBLE_BEGIN_ISA
#define NYBBLE_END_ISA
#ifdef NYBBLE_ISA_DOTS_PAIRS
#define NYBBLE_ISA_PERMUTES_BYTES
#endif

namespace nybble::cpu::NYBBLE_ISA {

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

/// Out of line, because the kernels are unrolled and would take minutes to compile.
template <class Vector, class Lane>
__attribute__((noinline)) Vector by_lane(Lane lane) {
  Vector vector{};
  for (int i = 0; i < int{sizeof vector / sizeof vector[0]}; ++i) vector[i] = lane(i);
  return vector;
}

__attribute__((noinline)) inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats lookup(const float* table, Words index) {
  return by_lane<Floats>([&](int i) { return table[index[i] % 16]; });
}

inline Halves load_signed_bytes(const uint8_t* bytes) {
  return by_lane<Halves>([&](int i) { return static_cast<std::int8_t>(bytes[i]); });
}

inline Shorts load_twice_the_bytes(const uint8_t* bytes) {
  return by_lane<Shorts>([&](int i) { return static_cast<std::int8_t>(bytes[i]); });
}

inline Floats from_signed_bytes(const uint8_t* bytes) {
  return by_lane<Floats>([&](int i) { return static_cast<std::int8_t>(bytes[i]); });
}

inline Floats from_float16(Halves halves) {
  return by_lane<Floats>([&](int i) { return Float16::decode(halves[i]); });
}

inline float flushed(float value) { return std::abs(value) < 0x1p-126F ? 0 : value; }

inline float dot_pair(uint32_t a, uint32_t b, float sum) {
  for (const int shift : {0, 16}) {
    const auto half = [shift](uint32_t pair) { return flushed(float_of(pair << shift & 0xFFFF0000)); };
    sum = flushed(static_cast<float>(flushed(sum) + double{half(a)} * half(b)));
  }
  return sum;
}

inline Floats dot_pairs(Words a, Words b, Floats sum) {
  return by_lane<Floats>([&](int i) { return dot_pair(a[i], b[i], sum[i]); });
}

inline Words lookup_halves(Words table, Words index) {
  const auto half = [&](uint32_t at) { return table[at % 32 / 2] >> at % 2 * 16 & 0xFFFF; };
  return by_lane<Words>([&](int i) { return half(index[i]) | half(index[i] >> 16) << 16; });
}

template <class Byte>
Words by_byte(Byte byte) {
  return by_lane<Words>([&](int i) {
    return byte(4 * i) | byte(4 * i + 1) << 8 | byte(4 * i + 2) << 16 | byte(4 * i + 3) << 24;
  });
}

inline uint32_t byte_of(Words words, int i) { return words[i / 4] >> i % 4 * 8 & 0xFF; }

inline Words lookup_bytes(const uint8_t* table, Words index) {
  return by_byte([&](int i) { return uint32_t{table[byte_of(index, i) % 128]}; });
}

inline Words zip_bytes(Words a, Words b, int first) {
  return by_byte([&](int i) { return byte_of(i % 2 == 0 ? a : b, i / 16 * 16 + first + i % 16 / 2); });
}
inline Words zip_low_bytes(Words a, Words b) { return zip_bytes(a, b, 0); }
inline Words zip_high_bytes(Words a, Words b) { return zip_bytes(a, b, 8); }

inline uint32_t pair_of(float low, float high) {
  return BFloat16::encode(flushed(low)) | BFloat16::encode(flushed(high)) << 16;
}

inline Words round_to_halves(Floats first, Floats second) {
  return by_lane<Words>([&](int i) {
    const Floats& from = i < kLanes / 2 ? first : second;
    return pair_of(from[2 * i % kLanes], from[2 * i % kLanes + 1]);
  });
}

inline Words make_pairs(Floats low, Floats high) {
  return by_lane<Words>([&](int i) { return pair_of(low[i], high[i]); });
}

#ifdef NYBBLE_ISA_HAS_MATRIX_UNIT
/// Tiles start as NaN, and using one without a unit is a fault.
struct MatrixUnit {
  using Tile = uint32_t[16][16];

  MatrixUnit() {
    std::memset(tiles, 0xFF, sizeof tiles);
    held = this;
  }
  ~MatrixUnit() { held = nullptr; }

  static Tile& tile(int index) {
    if (held == nullptr) std::abort();
    return held->tiles[index];
  }

  mutable Tile tiles[8];
  static inline thread_local MatrixUnit* held = nullptr;
};

template <int kTile>
void zero_tile() {
  std::memset(MatrixUnit::tile(kTile), 0, sizeof(MatrixUnit::Tile));
}

template <int kTile>
void load_tile(const void* from, int64_t row_stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(MatrixUnit::tile(kTile)[row], static_cast<const uint8_t*>(from) + row * row_stride, 64);
  }
}

template <int kTile>
void stream_tile(const void* from, int64_t row_stride) {
  load_tile<kTile>(from, row_stride);
}

template <int kTile>
void store_tile(void* to, int64_t row_stride) {
  for (int row = 0; row < 16; ++row) {
    std::memcpy(static_cast<uint8_t*>(to) + row * row_stride, MatrixUnit::tile(kTile)[row], 64);
  }
}

template <int kSums, int kA, int kB>
void dot_tiles() {
  auto& sums = MatrixUnit::tile(kSums);
  const auto& a = MatrixUnit::tile(kA);
  const auto& b = MatrixUnit::tile(kB);
  for (int i = 0; i < 16; ++i) {
    for (int k = 0; k < 16; ++k) {
      for (int j = 0; j < 16; ++j) sums[i][j] = bits_of(dot_pair(a[i][k], b[k][j], float_of(sums[i][j])));
    }
  }
}
#endif

}  // namespace nybble::cpu::NYBBLE_ISA
