#pragma once

#include "torch.hpp"

namespace nybble::python {

/// `linear` with its other steps, and `expert_block`.
void define_blocks(nb::module_& module);

}  // namespace nybble::python
