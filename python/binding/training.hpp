#pragma once

#include "torch.hpp"

namespace nybble::python {

/// The optimizers' step.
void define_training(nb::module_& module);

}  // namespace nybble::python
