#pragma once

// From activations that are not 16-bit numbers to some that are, without rounding.

#include "gpu/linear/kernel.hpp"

namespace nybble::gpu {

/// Whether these are the codes of an `x` whose elements, without their scales, fit bfloat16.
bool has_elements_apart(const QuantizedView* q);

/// If `x` is quantized with one scale for each token, this decodes such elements,
/// and leaves the scales to the ending. It returns scratch that the caller keeps, as do others here.
std::shared_ptr<void> decode_elements(Input& x, const Stream& stream);

/// Sets the count of terms (see terms.hpp) and `keeps_weights`, if those bring the problem to the tensor
/// cores. It also sets the size of any blocks that could serve instead (see input_blocks.hpp).
void choose_terms(Problem& p, const QuantizedView* quantized_x);

/// Makes the problem what a kernel that takes blocks sees. They have no memory until `decode_x_blocks`.
void drop_terms_for_x_blocks(Problem& p);
std::shared_ptr<void> decode_x_blocks(Problem& p, const Stream& stream);

/// Whether the kernel adds the sums of the problem's terms itself.
bool folds_terms(const Kernel& kernel, const Problem& p);

/// One for each of the weight's terms, unless the kernel takes them all at once.
int launches_for_terms(const Kernel& kernel, const Problem& p);

/// The problem as that kernel sees it, with a token for each term. The terms have no memory yet.
Problem with_terms_as_tokens(const Kernel& kernel, const Problem& p);

/// Fills the terms of `stacked`, which that function has made of `p`.
std::shared_ptr<void> split_input(const Problem& p, Problem& stacked, const Stream& stream);

}  // namespace nybble::gpu
