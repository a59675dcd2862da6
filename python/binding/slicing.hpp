#pragma once

#include "torch.hpp"

namespace nybble::python {

/// Cutting and joining quantized tensors.
void define_slicing(nb::module_& module);

}  // namespace nybble::python
