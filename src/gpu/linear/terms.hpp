#pragma once

// Activations that the tensor cores cannot take as they are, as an exact sum of bfloat16 *terms*.
//
// Each term holds the next eight bits of a number, times 2^8 more than the term before, which keeps even a
// subnormal's last bits in range. Kernels multiply the terms as so many tokens, and the sums of one token's
// terms are then added: in a kernel's own registers, or through memory by `sum_splits`.

#include "gpu/linear/work.hpp"

namespace nybble::gpu {

inline constexpr float kTermRatio = 0x1p8F;

/// Of the sums of one token's terms.
NYBBLE_DEVICE float add_terms(float first, float second, float third) {
  return fused_multiply_add(fused_multiply_add(third, 1 / kTermRatio, second), 1 / kTermRatio, first);
}

/// For an item whose tokens are terms in runs of eight: the item that is left once those are added.
NYBBLE_DEVICE Work folded_work(const Terms& terms, Work work) {
  work.first_token /= terms.count;
  work.tokens = lesser(work.tokens / terms.count, terms.tokens - work.first_token);
  return work;
}

/// Adds the terms' units of sums, in mma order, and closes the gaps.
template <int kTerms, int kUnits>
NYBBLE_DEVICE void fold_sums(float* sums) {
  NYBBLE_UNROLL
  for (int i = 0; i < kUnits / kTerms * 4; ++i) {
    const float* first = sums + i / 4 * 4 * kTerms + i % 4;
    sums[i] = add_terms(first[0], first[4], kTerms == 3 ? first[4 * (kTerms - 1)] : 0);
  }
}

}  // namespace nybble::gpu
