#pragma once

// AMD's matrix instructions, each D += A * B with a D of 16 x 16.

#include "sim/waves.hpp"

namespace nybble::sim {

/// Where a lane's elements lie. A's row, B's column and D's column are `lane % 16` in all of them.
struct MatrixInstruction {
  int lanes;
  int depth;
  int elements;  ///< Of A or B, in a lane.
  int (*k_of)(int lane, int element);
  int (*row_of)(int lane, int sum);
};

extern const MatrixInstruction kMfma16x16x4;
extern const MatrixInstruction kMfma16x16x16;
extern const MatrixInstruction kWmmaGfx11;
extern const MatrixInstruction kWmmaGfx12;

/// Every lane of a wave calls it. As gfx90a, 16-bit types lose subnormal inputs and sums.
void multiply(const MatrixInstruction& instruction, DType dtype, float* d, const void* a, const void* b);

}  // namespace nybble::sim
