#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/simd.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

inline void multiply_block(GemmBlock& block, int rows, int cols, int depth) {
  // Half of the registers hold sums.
  constexpr int kRows = 4;
  constexpr int kVectors = kRegisters / 2 / kRows;
  static_assert(GemmBlock::kLines % (kVectors * kLanes) == 0);
  for (int col = 0; col < cols; col += kVectors * kLanes) {
    for (int row = 0; row < rows; row += kRows) {
      Floats sums[kRows * kVectors] = {};
      for (int k = 0; k < depth; ++k) {
        NYBBLE_UNROLLED(i, kRows * kVectors) {
          const auto b = load<Floats>(&block.b[k][col + i % kVectors * kLanes]);
          sums[i] = multiply_add(splat(block.a[k][row + i / kVectors]), b, sums[i]);
        }
      }
      NYBBLE_UNROLLED(i, kRows * kVectors) {
        float* total = &block.sums[row + i / kVectors][col + i % kVectors * kLanes];
        store(total, load<Floats>(total) + sums[i]);
      }
    }
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
