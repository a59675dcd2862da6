#pragma once

// Python's QuantizedTensor, a dataclass, to and from the one in C++.

#include "torch.hpp"

namespace nybble::python {

/// From None, a number of columns, or (rows, columns).
BlockSize to_block_size(nb::handle block_size);
ScaleLayout to_scale_layout(nb::handle name);

/// `read` converts each part.
QuantizedTensor to_quantized(std::string_view argument, nb::handle q, decltype(to_tensor)* read = to_tensor);

/// The dataclass's keyword arguments.
nb::dict from_quantized(const QuantizedTensor& q, bool as_outline = false);

}  // namespace nybble::python
