#pragma once

// A weight's scales in their plainest form, from which pieces can be cut. Results are on the call's device.

#include "ops/operands.hpp"

namespace nybble {

/// `count` block scales of `q` from number `first` on, counted in row-major order, neither swizzled nor
/// nested. A view if they are stored so. `q` is checked and contiguous.
Tensor plain_scales(const Operation& op, const QuantizedTensor& q, int64_t first, int64_t count);

/// A view of the global scales of `q` with one entry for each row: [..., rows, 1].
Tensor global_scale_of_rows(const QuantizedTensor& q);

/// The inverse: one number, or one for each matrix, if that says as much as `of_rows`.
Tensor fewest_global_scales(const Operation& op, const Tensor& of_rows);

/// A float32 copy, on the CPU, of floating or E8M0 values. A tensor without memory gives one without.
Tensor widened(const Tensor& tensor, const Context& context = {});

}  // namespace nybble
