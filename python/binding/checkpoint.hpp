#pragma once

#include "torch.hpp"

namespace nybble::python {

/// Reading and storing checkpoints, and the rules that say what a model's tensors are for.
void define_checkpoints(nb::module_& module);

}  // namespace nybble::python
