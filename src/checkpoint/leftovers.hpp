#pragma once

// Tensors that no dialect took. A model that used codes as an ordinary tensor, or ignored a scale, would be
// wrong without any sign, so both are refused.

#include "checkpoint/dialect.hpp"

namespace nybble::checkpoint {

/// Whether readers take the tensor for a layer's codes, once its model is quantized.
bool must_be_codes(const std::string& name, const Tensor& tensor);

/// Refuses the tensor if it holds codes.
void check_not_codes(const Parts& parts, const std::string& name, bool model_is_quantized);

/// If the name says that this tensor scales a parameter, in any library's spelling: that parameter.
std::optional<std::string> parameter_scaled_by(const Parts& parts, const std::string& name);

[[noreturn]] void refuse_unused_scale(const Parts& parts, const std::string& name,
                                      const std::string& parameter);

}  // namespace nybble::checkpoint
