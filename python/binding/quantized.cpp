#include "quantized.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/fail.hpp"
#include "ops/parts.hpp"

namespace nybble::python {
namespace {

constexpr std::string_view kRowMajor = "row_major";
constexpr std::string_view kSwizzled = "swizzled";

template <class T>
T field(std::string_view argument, nb::handle q, const char* name, std::string_view expected) {
  const nb::object value = q.attr(name);
  if (T result; nb::try_cast(value, result)) return result;
  fail("`{}.{}` is {}; give {}", argument, name, nb::repr(value).c_str(), expected);
}

}  // namespace

BlockSize to_block_size(nb::handle block_size) {
  if (block_size.is_none()) return {};
  if (int64_t cols = 0; nb::try_cast(block_size, cols)) return {1, cols};
  if (std::pair<int64_t, int64_t> both; nb::try_cast(block_size, both)) return {both.first, both.second};
  fail("`block_size` is {}; give a number, or (rows, columns)", nb::repr(block_size).c_str());
}

ScaleLayout to_scale_layout(nb::handle name) {
  std::string_view layout;
  if (!nb::try_cast(name, layout) || (layout != kRowMajor && layout != kSwizzled)) {
    fail("`scale_layout` is {}; use {} or {}", nb::repr(name).c_str(), kRowMajor, kSwizzled);
  }
  return layout == kSwizzled ? ScaleLayout::kSwizzled : ScaleLayout::kRowMajor;
}

QuantizedTensor to_quantized(std::string_view argument, nb::handle q, decltype(to_tensor)* read) {
  const auto part = [&](std::string_view name) {
    return read(text("{}.{}", argument, name), q.attr(nb::cast(name)));
  };
  QuantizedTensor result{
      .format = parse_format(field<std::string_view>(argument, q, "format", "a format's name")),
      .shape = field<Shape>(argument, q, "shape", "a sequence of lengths"),
      .codes = part("codes"),
      .scales = part("scales"),
      .global_scale_divides = field<bool>(argument, q, "global_scale_divides", "True or False"),
      .block_size = to_block_size(q.attr("block_size")),
      .scale_layout = to_scale_layout(q.attr("scale_layout"))};
  for (const auto& [name, member] : kOptionalParts) {
    if (!q.attr(nb::cast(name)).is_none()) result.*member = part(name);
  }
  return result;
}

nb::dict from_quantized(const QuantizedTensor& q, bool as_outline) {
  const auto [rows, cols] = q.block_size;
  nb::dict fields;
  fields["format"] = name_of(q.format);
  fields["shape"] = q.shape;
  fields["global_scale_divides"] = q.global_scale_divides;
  fields["block_size"] =
      blocking_of(q.format) == Blocking::kRectangles ? nb::cast(std::pair(rows, cols)) : nb::cast(cols);
  fields["scale_layout"] = q.scale_layout == ScaleLayout::kSwizzled ? kSwizzled : kRowMajor;
  for_each_part(q, [&](std::string_view name, const Tensor& part) {
    fields[nb::cast(name)] = from_tensor(part, as_outline);
  });
  return fields;
}

}  // namespace nybble::python
