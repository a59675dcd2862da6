#pragma once

#include "torch.hpp"

namespace nybble::python {

/// The tables of formats and of parts.
void define_formats(nb::module_& module);

}  // namespace nybble::python
