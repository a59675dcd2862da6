#pragma once

#include "nybble/ops.hpp"
#include "ops/operands.hpp"

namespace nybble {

void check_norm(const Operation& op, const RmsNorm& norm, int64_t cols);

struct NormalizedSum {
  Tensor normalized;
  Tensor sum;
};

/// `x + residual`, and its norm. It is for an engine whose own kernel for this would stand between two
/// multiplies: on a GPU this one overlaps them, so that the second fetches its weights meanwhile.
NormalizedSum add_and_normalize(const Tensor& x, const Tensor& residual, const RmsNorm& norm,
                                const Context& context);

}  // namespace nybble
