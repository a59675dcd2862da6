#pragma once

// AVX-512 with Intel's matrix unit: eight tile registers, each of 16 rows of 64 bytes. This is assembly
// because g++'s intrinsics do not tell the optimizer which memory they touch.

#include "cpu/simd/avx512.hpp"

#define NYBBLE_ISA_HAS_MATRIX_UNIT

namespace nybble::cpu::amx {

/// Holds the tile registers for this thread, and then puts their configuration back: some libraries, such as
/// ggml, set it once for each thread and fault if it is gone.
class MatrixUnit {
 public:
  MatrixUnit() {
    asm volatile("sttilecfg %0" : "=m"(before_));
    asm volatile("ldtilecfg %0" : : "m"(kFullTiles));
  }
  ~MatrixUnit() {
    asm volatile("tilerelease");
    if (before_.palette[0] != 0) asm volatile("ldtilecfg %0" : : "m"(before_));
  }
  MatrixUnit(const MatrixUnit&) = delete;
  MatrixUnit& operator=(const MatrixUnit&) = delete;

 private:
  struct alignas(64) Configuration {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Configuration kFullTiles = {
      {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  Configuration before_;
};

template <int kTile>
void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

template <int kTile>
void load_tile(const void* from, int64_t row_stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(row_stride), "i"(kTile) : "memory");
}

/// For data that should not displace anything from the first-level cache.
template <int kTile>
void stream_tile(const void* from, int64_t row_stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(row_stride), "i"(kTile) : "memory");
}

template <int kTile>
void store_tile(void* to, int64_t row_stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(row_stride), "i"(kTile) : "memory");
}

/// sums[i][j] += the sum over k of the dot product of the bfloat16 pairs a[i][k] and b[k][j].
template <int kSums, int kA, int kB>
void dot_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
}

}  // namespace nybble::cpu::amx
