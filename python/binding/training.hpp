#pragma once

#include "torch.hpp"

namespace nybble::python {

/// The optimizers' step, and the parts of the backward passes.
void define_training(nb::module_& module);

}  // namespace nybble::python
