#include "slicing.hpp"

#include <vector>

#include "core/fail.hpp"
#include "nybble/ops.hpp"
#include "quantized.hpp"

namespace nybble::python {
namespace {

template <class Cut>
nb::dict cut(nb::handle q, Cut operation) {
  const QuantizedTensor whole = to_quantized("q", q);
  return from_quantized(
      run_on(whole.codes.device(), [&](const Context& context) { return operation(whole, context); }));
}

template <class Join>
nb::dict join(const nb::list& given, Join operation) {
  std::vector<QuantizedTensor> pieces;
  for (const nb::handle q : given) pieces.push_back(to_quantized(text("pieces[{}]", pieces.size()), q));
  const Device device = pieces.empty() ? Device{} : pieces.front().codes.device();
  return from_quantized(run_on(device, [&](const Context& context) { return operation(pieces, context); }));
}

}  // namespace

void define_slicing(nb::module_& module) {
  module.def("slice", [](nb::handle q, int axis, int64_t begin, int64_t end) {
    return cut(q, [&](const auto& whole, const Context& context) {
      return slice(whole, axis, begin, end, context);
    });
  });
  module.def("select", [](nb::handle q, int64_t index) {
    return cut(
        q, [&](const auto& whole, const Context& context) { return nybble::select(whole, index, context); });
  });
  module.def("concatenate", [](const nb::list& given, int axis) {
    return join(given, [&](const auto& pieces, const Context& context) {
      return concatenate(pieces, axis, context);
    });
  });
  module.def("stack", [](const nb::list& given) {
    return join(given, [](const auto& pieces, const Context& context) { return stack(pieces, context); });
  });
}

}  // namespace nybble::python
