#pragma once

// The parts of a QuantizedTensor: which a format has, and their types and shapes.

#include "ops/operands.hpp"

namespace nybble {

/// Calls `visit(name, tensor)` on each part that is present, in a fixed order.
template <class Quantized, class Visitor>
void for_each_part(Quantized& q, Visitor&& visit) {
  visit("codes", q.codes);
  visit("scales", q.scales);
  if (q.global_scale) visit("global_scale", *q.global_scale);
  if (q.nested_scales) visit("nested_scales", *q.nested_scales);
  if (q.nested_offset) visit("nested_offset", *q.nested_offset);
  if (q.code_book) visit("code_book", *q.code_book);
}

/// What `quantize` returns for an input of this shape and type, with no memory behind the parts.
/// Checks the options.
QuantizedTensor outline(std::string_view operation, Format format, const Shape& shape, DType dtype,
                        const QuantizeOptions& options);

/// Throws unless the parts' types and shapes suit the format and shape. Reads no data and no device.
/// Returns `q` with a default block size made explicit.
QuantizedTensor check_parts(std::string_view operation, std::string_view argument, QuantizedTensor q);

/// `check_parts`, then that all are on the call's device, then dense copies of those that need them.
QuantizedTensor dense_parts(const Operation& op, std::string_view argument, const QuantizedTensor& q);

/// Of checked, dense parts.
QuantizedView view_of(const QuantizedTensor& q);

}  // namespace nybble
