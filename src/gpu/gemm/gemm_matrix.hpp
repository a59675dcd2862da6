#pragma once

#include "gpu/runtime.hpp"

namespace nybble::gpu {

/// On MFMA or WMMA. Returns false, having done nothing, for a GPU without them and for types that they cannot
/// take exactly.
bool gemm_matrix(const Gemm& problem, const Stream& stream);

}  // namespace nybble::gpu
