#pragma once

#include "gpu/linear/fp4/operands.hpp"

namespace nybble::gpu::blackwell {

/// One line of an operand in one stage, as the tensor cores would see it.
struct SeenLine {
  std::array<uint8_t, kLineBytes> codes;
  std::array<uint8_t, OperandTile<Nvfp4>::kBlocks> scales;
};

void launch_emulated_scaled_mma(const Fp4Multiply& problem, const Stream& stream);

/// Runs the tcgen05 kernel's producer. In place of a product, `problem.ending.y` receives
/// SeenLine[row tile][token tile][tile of K][Side][line].
void launch_read_back(const Fp4Multiply& problem, const Stream& stream);

}  // namespace nybble::gpu::blackwell
