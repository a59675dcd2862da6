#include "formats.hpp"

#include <nanobind/stl/string_view.h>

#include "formats/block_formats.hpp"
#include "nybble/ops.hpp"
#include "ops/parts.hpp"

namespace nybble::python {
namespace {

std::string_view blocking_name(Blocking blocking) {
  switch (blocking) {
    case Blocking::kAlongRows:
      return "along_rows";
    case Blocking::kFlat:
      return "flat";
    case Blocking::kRectangles:
      break;
  }
  return "rectangles";
}

/// By each format's name, the fields of Python's `Facts`.
nb::dict list_formats() {
  nb::dict formats;
  for (int index = 0; index < kFormatCount; ++index) {
    const auto format = static_cast<Format>(index);
    const FormatFacts facts = facts_of(format);
    const BlockSize block = outline("formats", format, {1}, DType::kFloat32, {}).block_size;
    nb::dict fields;
    fields["blocking"] = blocking_name(facts.blocking);
    fields["default_block_size"] = nb::make_tuple(block.rows, block.cols);
    fields["code_bits"] = facts.code_bits;
    fields["has_global_scale"] = facts.has_global_scale;
    fields["has_scales_of_input_type"] = facts.scale == ScaleKind::kFloating;
    fields["scales_sums"] = facts.scales_sums;
    fields["may_have_zero_points"] = facts.may_have_zero_points;
    fields["may_search"] = facts.may_search;
    formats[nb::cast(facts.name)] = fields;
  }
  return formats;
}

nb::list list_parts() {
  nb::list names;
  names.append("codes");
  names.append("scales");
  for (const OptionalPart& part : kOptionalParts) names.append(part.name);
  return names;
}

}  // namespace

void define_formats(nb::module_& module) {
  module.def("formats", list_formats);
  module.def("parts", list_parts);
}

}  // namespace nybble::python
