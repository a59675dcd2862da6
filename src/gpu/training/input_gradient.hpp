#pragma once

// What the kernels of grouped_linear's backward pass share.
//
// They describe their work as the forward kernels do, with the weight's axes exchanged: the Problem's `x` is
// the output's gradient, its `y` is the input's, and a Work's "rows" are columns of the weight.

#include "gpu/linear/problem.hpp"

namespace nybble::gpu {

/// Cuts the result into items of so many columns and tokens.
Schedule gradient_schedule(const Problem& p, int tile_cols, int tile_tokens);

// The next two need 16-bit gradients in aligned chunks, and an even count of columns.

/// NVIDIA's, for a weight that suits them. It does nothing unless `p.rescaling` is exact when it runs.
void gradient_on_tensor_cores(const Problem& p, const Stream& stream);
/// AMD's.
void gradient_on_matrix_cores(const Problem& p, const Stream& stream);

/// Takes anything. Given a `p.rescaling`, it does nothing if that is exact when it runs.
void gradient_in_float32(const Problem& p, const Stream& stream);

}  // namespace nybble::gpu
