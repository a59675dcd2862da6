#pragma once

// The parts of a QuantizedTensor: which a format has, and their types and shapes.

#include "ops/operands.hpp"

namespace nybble {

/// A part that only some tensors have.
struct OptionalPart {
  std::string_view name;
  std::optional<Tensor> QuantizedTensor::* member;
};

inline constexpr std::array kOptionalParts = {OptionalPart{"global_scale", &QuantizedTensor::global_scale},
                                              OptionalPart{"nested_scales", &QuantizedTensor::nested_scales},
                                              OptionalPart{"nested_offset", &QuantizedTensor::nested_offset},
                                              OptionalPart{"code_book", &QuantizedTensor::code_book},
                                              OptionalPart{"zero_points", &QuantizedTensor::zero_points},
                                              OptionalPart{"group_index", &QuantizedTensor::group_index}};

/// Calls `visit(name, tensor)` on each part that is present, in a fixed order.
template <class Quantized, class Visitor>
void for_each_part(Quantized& q, Visitor&& visit) {
  visit("codes", q.codes);
  visit("scales", q.scales);
  for (const auto& [name, member] : kOptionalParts) {
    if (auto& part = q.*member) visit(name, *part);
  }
}

/// For a weight of this shape: one row for each matrix.
Shape group_index_shape(const Shape& shape);

/// What `quantize` returns for an input of this shape and type, with no memory behind the parts.
/// Checks the options.
QuantizedTensor outline(std::string_view operation, Format format, const Shape& shape, DType dtype,
                        const QuantizeOptions& options);

/// Throws unless the parts' types and shapes suit the format and shape. Reads no data and no device.
/// Returns `q` with a default block size made explicit.
QuantizedTensor check_parts(std::string_view operation, std::string_view argument, QuantizedTensor q);

/// `check_parts`, then that all are on the call's device, then dense copies of those that need them.
QuantizedTensor dense_parts(const Operation& op, std::string_view argument, const QuantizedTensor& q);

/// A view of `q`, whose parts the caller has checked and made contiguous.
QuantizedView view_of(const QuantizedTensor& q);

}  // namespace nybble
