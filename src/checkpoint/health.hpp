#pragma once

// Faults in the values of a layer's own tensors. `inspect` lists them; loading and saving refuse them.

#include "checkpoint/dialect.hpp"

namespace nybble::checkpoint {

/// How many elements are NaN or infinite. `tensor` is contiguous, and floating, E4M3 or E8M0.
int64_t count_non_finite(const Tensor& tensor);

/// Reads all the scales, and the codes too if any code can stand for NaN.
std::vector<Fault> faults_in_values(const Layer& layer);

}  // namespace nybble::checkpoint
