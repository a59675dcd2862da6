#include "checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "checkpoint/store.hpp"
#include "quantized.hpp"

namespace nybble::python {
namespace {

/// Each value is a tensor, or the fields of a QuantizedTensor.
nb::dict load_checkpoint(const std::filesystem::path& path) {
  nb::dict values;
  for (const auto& [name, value] : run_on({}, [&](const Context&) { return load(path); })) {
    const auto* tensor = std::get_if<Tensor>(&value);
    values[nb::cast(name)] = tensor != nullptr ? from_tensor(*tensor)
                                               : nb::object(from_quantized(std::get<QuantizedTensor>(value)));
  }
  return values;
}

/// The tensors that stand for the `quantized` layers, and the quantization config.
nb::tuple store_layers(const nb::dict& quantized, const nb::dict& dense, std::string_view config) {
  Checkpoint model;
  for (const auto& [key, q] : quantized) {
    const auto name = nb::cast<std::string>(key);
    model[name] = to_quantized(name, q);
  }
  for (const auto& [key, tensor] : dense) {
    const auto name = nb::cast<std::string>(key);
    model[name] = to_outline(name, tensor);
  }
  const checkpoint::StoredModel stored = checkpoint::store_model(model, config);
  nb::dict tensors;
  for (const auto& [name, tensor] : stored.tensors) {
    if (!dense.contains(name)) tensors[nb::cast(name)] = from_tensor(tensor);
  }
  return nb::make_tuple(tensors, stored.quantization_config);
}

}  // namespace

void define_checkpoints(nb::module_& module) {
  module.def("load", load_checkpoint);
  module.def("store", store_layers);
  module.def("matches", checkpoint::matches);
  module.def("fused_group", checkpoint::fused_group);
  module.def("input_scale_name", [](std::string name, nb::handle q) {
    return checkpoint::input_scale_name(
        {.name = std::move(name), .weight = to_quantized("q", q, to_outline)});
  });
  module.def("reason_to_keep", [](std::string_view name, const Shape& shape) {
    return checkpoint::reason_to_keep(name, shape, {});
  });
}

}  // namespace nybble::python
