#pragma once

#include "nybble/ops.hpp"
#include "torch.hpp"

namespace nybble::python {

/// Of a name, or None.
Activations to_activations(nb::handle name);

/// `linear` with its other steps, and `expert_block`.
void define_blocks(nb::module_& module);

}  // namespace nybble::python
