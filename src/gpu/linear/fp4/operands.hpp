#pragma once

// FP4 operands in the order that Blackwell's tensor cores read from shared memory. Both are put in it for
// each call, so that a stage of a pipeline is one contiguous copy of each.
//
// A matrix is cut into tiles of 128 lines by 256 columns, stored row of tiles by row of tiles. Padding is
// codes of zero under finite scales, since NaN times zero would spoil a sum.
//
// Codes    A line is 128 bytes, low nibble first, under the 128-byte swizzle.
// Scales   Atoms of 128 lines by 4 blocks, as in ScaleLayout::kSwizzled. They have no sign.
// Lines    A token's line is its place in the tile. A weight's neighbouring rows lie eight lines apart, so
//          that the two lines whose sums a thread holds are neighbours in the output.

#include "gpu/blackwell/opt_in.hpp"
#include "gpu/linear/kernel.hpp"

namespace nybble::gpu::blackwell {

inline constexpr int kLines = 128;
inline constexpr int kLineCols = 256;
inline constexpr int kLineBytes = kLineCols / 2;
inline constexpr int kStepCols = 64;  // what one instruction multiplies
inline constexpr int kStepBytes = kStepCols / 2;
inline constexpr int kSteps = kLineCols / kStepCols;
inline constexpr int kSwizzleBytes = 8 * kLineBytes;  // the pattern's period

enum class Side : uint8_t { kWeights, kTokens };

constexpr int line_of(Side side, int row) {
  return side == Side::kTokens ? row : (row & ~15) | (row & 1) << 3 | (row >> 1 & 7);
}

template <class F>
struct alignas(16) OperandTile {
  static constexpr int kBlocks = kLineCols / F::kBlockSize;
  static constexpr int kStepBlocks = kStepCols / F::kBlockSize;
  /// One line's scales for one step.
  using StepScales = std::conditional_t<kStepBlocks == 4, uint32_t, uint16_t>;

  uint8_t codes[kLines * kLineBytes];
  uint8_t scales[kLines * kBlocks];

  static constexpr int code_offset(int line, int byte) {
    return line * kLineBytes + (byte ^ (line & 7) * 16);
  }

  static constexpr int scale_offset(int line, int block) {
    return static_cast<int>(swizzled_index(line, block, kBlocks));
  }
};

/// The tiles of one matrix, in either form, as scratch. Global scales are left out.
std::shared_ptr<void> arrange(const PackedView& matrix, Side side, const Stream& stream);

/// A multiply whose operands have been arranged.
struct Fp4Multiply : Problem {
  const void* w_tiles = nullptr;
  const void* x_tiles = nullptr;
  int k_tiles = 0;

  /// Blocks loop over items, and each takes most of a multiprocessor's shared memory.
  [[nodiscard]] int64_t blocks(const Gpu& gpu) const {
    return lesser<int64_t>(schedule.items(), gpu.multiprocessors);
  }
};

using Fp4Launcher = void (*)(const Fp4Multiply&, const Stream&);

/// An item is one row of tiles of each operand.
Schedule fp4_schedule(const Problem& problem);
std::optional<Plan> plan_fp4(const Request& request);

/// Arranges both operands and launches.
void multiply(Fp4Launcher launcher, const Problem& problem, const Stream& stream);

/// The row of the kernel called `kName`.
template <const std::string_view& kName, Fp4Launcher kLauncher>
Kernel fp4_kernel() {
  return {.name = std::string(kName),
          .reads = Reads::kCodes,
          .is_opt_in = true,
          .runs_on = [](const Gpu& gpu) { return fp4_kernel_name(gpu) == kName; },
          .plan = plan_fp4,
          .launch = [](const Problem& problem, const Plan&,
                       const Stream& stream) { multiply(kLauncher, problem, stream); }};
}

}  // namespace nybble::gpu::blackwell
