#pragma once

// Activations in 8 bits, for the kernels that multiply bytes: E4M3 or int8, under a scale for each token that
// maps its largest magnitude to the largest code. A token that holds NaN or infinity gets a NaN scale.
//
// Rows are padded with zeros to whole spans. Within each tile, columns lie in the order in which a thread
// finds the weights in one chunk, so that decoding moves no byte between threads.

#include "gpu/linear/planning.hpp"

namespace nybble::gpu {

/// Tensor cores add up a *span* of K by themselves. Its sums then go into float32, under the weight's scale.
inline constexpr int kSpanTiles = 2;
inline constexpr int kSpanCols = kSpanTiles * kTileCols;

/// Word w of step t's chunk holds columns 16t + 2w + {0, 8, 1, 9}, which go to bytes 16w + 4t and on.
constexpr int64_t rounded_place(int64_t col) {
  return (col & -kTileCols) + (col >> 1 & 3) * 16 + (col >> 4 & 3) * 4 + (col & 1) * 2 + (col >> 3 & 1);
}

/// Whether the problem permits these activations, and one scale of the weight serves each span.
bool may_round(const Request& request, Activations activations);

/// Whether all of a row's spans may be summed before any scale.
bool scales_once(const Problem& problem);

/// Whether `round_input` can do what the problem asks of its input: gather it, and normalize it.
bool can_prepare_rounded(const Problem& problem);

double rounding_cycles(const Request& request);

/// Fills `problem.rounded` from aligned values, in scratch that the caller keeps.
std::shared_ptr<void> round_input(Problem& problem, const Stream& stream);

}  // namespace nybble::gpu
