#pragma once

// Double quantization: storing the float32 scales of nf4 and fp4 in 8 bits.
//
// bitsandbytes subtracts their mean first, and keeps the codes that the exact scales gave. A scale far below
// the mean then comes back wrong by many times its size, and its block is noise. `absmax` does the same, to
// match it. `search` subtracts nothing, so that small scales use the fine end of the code book, and its
// callers round the codes again under the scales as they decode.

#include "ops/operands.hpp"

namespace nybble {

/// Fills the nested scales of `q` from the exact ones.
void nest_scales(const Operation& op, const Tensor& exact, const QuantizedView& q, ScaleRule rule);

/// `plain` with its scales nested. It shares the codes.
QuantizedTensor with_nested_scales(const Operation& op, const QuantizedTensor& plain, ScaleRule rule);

}  // namespace nybble
