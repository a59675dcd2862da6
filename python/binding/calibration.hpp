#pragma once

#include "torch.hpp"

namespace nybble::python {

void define_calibration(nb::module_& module);

}  // namespace nybble::python
