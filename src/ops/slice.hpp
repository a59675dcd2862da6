#pragma once

#include "ops/operands.hpp"

namespace nybble {

/// `slice` for a checked, contiguous `q` and a valid range. Parts that lie in one run of memory are views.
QuantizedTensor slice_in_place(const Operation& op, const QuantizedTensor& q, size_t axis, int64_t begin,
                               int64_t end);

/// `q`, whose parts are contiguous, without its first axis, which has length 1.
QuantizedTensor without_first_axis(QuantizedTensor q);

}  // namespace nybble
