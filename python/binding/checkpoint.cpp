#include "checkpoint.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "blocks.hpp"
#include "checkpoint/dialects/common.hpp"
#include "checkpoint/files/file.hpp"
#include "checkpoint/files/json.hpp"
#include "checkpoint/health.hpp"
#include "checkpoint/model.hpp"
#include "checkpoint/store.hpp"
#include "formats/block_formats.hpp"
#include "models/choice.hpp"
#include "models/scales.hpp"
#include "ops/parts.hpp"
#include "os/memory.hpp"
#include "quantized.hpp"

namespace nybble::python {
namespace {

/// What its checkpoint says of the layer's activations, as plain values that a pickle can hold. None if they
/// are not quantized, or not for certain.
nb::object from_inputs(const checkpoint::Layer& layer) {
  const checkpoint::Inputs& inputs = layer.inputs;
  const Activations type = layer.input_type();
  if (!layer.has_certain_inputs() || (!layer.quantizes_inputs() && type == Activations::kExact))
    return nb::none();
  nb::dict fields;
  fields["format"] = name_of(layer.weight.format);
  fields["global_scale_divides"] = layer.weight.global_scale_divides;
  fields["type"] = type == Activations::kExact ? nb::none() : nb::cast(name_of(type));
  fields["dynamic"] = inputs.are_dynamic;
  fields["asymmetric"] = inputs.are_asymmetric;
  fields["unlike_weights"] = inputs.are_unlike_weights;
  fields["group_size"] = inputs.group_size;
  return fields;
}

/// The inverse, where `fields` also has the tensors "scale" and "zero_point", or None for each.
checkpoint::Layer to_inputs(nb::handle fields) {
  return {.weight = {.format = parse_format(nb::cast<std::string_view>(fields["format"])),
                     .global_scale_divides = nb::cast<bool>(fields["global_scale_divides"])},
          .input_scale = to_optional_tensor("input_scale", fields["scale"]),
          .input_zero_point = to_optional_tensor("input_zero_point", fields["zero_point"]),
          .inputs = {.are_dynamic = nb::cast<bool>(fields["dynamic"]),
                     .are_asymmetric = nb::cast<bool>(fields["asymmetric"]),
                     .are_unlike_weights = nb::cast<bool>(fields["unlike_weights"]),
                     .type = to_activations(fields["type"]),
                     .group_size = nb::cast<int32_t>(fields["group_size"])}};
}

/// Each value is a tensor, or the fields of a QuantizedTensor. If a layer must be repacked, it is the fields
/// of its outline, and a function that returns its real ones.
nb::dict values_of(const checkpoint::Loaded& loaded) {
  nb::dict values;
  for (const auto& [name, tensor] : loaded.dense) values[nb::cast(name)] = from_tensor(tensor);
  for (const auto& [name, layer] : loaded.layers) {
    const nb::dict fields = from_quantized(layer.weight, layer.repack != nullptr);
    fields["_inputs"] = from_inputs(layer);
    if (!layer.repack) {
      values[nb::cast(name)] = fields;
      continue;
    }
    // Not `loaded`: releasing pages would undo what the user has written to the tensors beside them.
    const auto read = [repack = layer.repack] {
      return from_quantized(run_on({}, [&](const Context&) { return repack(); }));
    };
    values[nb::cast(name)] = nb::make_tuple(fields, nb::cpp_function(read));
  }
  return values;
}

nb::dict load_checkpoint(const std::filesystem::path& path, bool mmap) {
  return values_of(run_on({}, [&](const Context&) { return checkpoint::load_lazily(path, {.mmap = mmap}); }));
}

/// The values, and a function that takes the files' pages out of memory, with any changes made to them.
nb::tuple load_mapped(const std::filesystem::path& path) {
  const checkpoint::Loaded loaded =
      run_on({}, [&](const Context&) { return checkpoint::load_lazily(path, {.mmap = true}); });
  const auto release = [mappings = loaded.mappings] {
    for (const Tensor& mapping : mappings) checkpoint::release_pages(mapping);
  };
  return nb::make_tuple(values_of(loaded), nb::cpp_function(release));
}

/// Returns `work()`, which may map the files. If one of them changes or shrinks meanwhile, that is an error.
nb::object while_unchanged(const std::vector<std::filesystem::path>& files, const nb::callable& work) {
  const os::MappingGuard guard;
  checkpoint::Watch watch;
  for (const std::filesystem::path& file : files) watch.add(file);
  nb::object result;
  watch.check_after([&] { result = work(); });
  return result;
}

/// The tensors that stand for the `quantized` layers, the quantization config, and notes for the user.
nb::tuple store_layers(const nb::dict& quantized, const nb::dict& dense, std::string_view config,
                       std::string_view dialect, const nb::dict& loaded_inputs, nb::handle activations) {
  Checkpoint model;
  for (const auto& [key, q] : quantized) {
    const auto name = nb::cast<std::string>(key);
    model[name] = to_quantized(name, q);
  }
  for (const auto& [key, tensor] : dense) {
    const auto name = nb::cast<std::string>(key);
    model[name] = to_outline(name, tensor);
  }
  checkpoint::ModelInputs inputs{.requested = to_activations(activations)};
  for (const auto& [key, fields] : loaded_inputs)
    inputs.loaded[nb::cast<std::string>(key)] = to_inputs(fields);
  const checkpoint::StoredModel stored = checkpoint::store_model(model, config, dialect, inputs);
  nb::dict tensors;
  for (const auto& [name, tensor] : stored.tensors) {
    if (!dense.contains(name)) tensors[nb::cast(name)] = from_tensor(tensor);
  }
  return nb::make_tuple(tensors, stored.quantization_config, stored.notes);
}

models::Architecture architecture_of(std::string_view config) {
  return models::Architecture(checkpoint::parse_python_object(config, "config.json"));
}

/// Patterns of the layers that the model's code cannot take packed.
std::vector<std::string_view> read_directly(std::string_view config) {
  std::vector<std::string_view> patterns;
  for (const models::DenseLayers& layers : architecture_of(config).dense) {
    if (layers.reason == models::kReadDirectly) patterns.push_back(layers.pattern);
  }
  return patterns;
}

/// Those of the parameters that the unquantized model holds as [in, out].
std::vector<std::string> transposed(std::vector<std::string> names, std::string_view config) {
  const models::Architecture architecture = architecture_of(config);
  std::erase_if(names,
                [&](const std::string& name) { return !models::is_transposed(name, architecture, {}); });
  return names;
}

/// Why the usual dialect for a model of this type could not store such a weight. Empty if it could.
std::string objection(nb::handle q, std::string_view model_type) {
  const QuantizedTensor weight = check_parts("quantize_model", "q", to_quantized("q", q, to_outline));
  const std::string reason = models::partial_blocks(weight);
  return reason.empty() ? checkpoint::usual_dialect(weight.format, model_type).objection(weight) : reason;
}

/// For each parameter's name, shape and obstacle: why it stays dense, and its fused group.
nb::list choose_layers(const std::vector<std::tuple<std::string, Shape, std::string>>& parameters,
                       std::string_view config, const std::vector<std::string>& skip) {
  std::vector<models::Candidate> candidates;
  candidates.reserve(parameters.size());
  for (const auto& [name, shape, obstacle] : parameters) candidates.push_back({name, shape, obstacle});
  models::choose_layers(candidates, architecture_of(config), skip);
  nb::list verdicts;
  for (const models::Candidate& each : candidates)
    verdicts.append(nb::make_tuple(each.reason_to_keep, each.fused_group));
  return verdicts;
}

std::vector<models::Candidate> candidates_of(const std::vector<std::tuple<std::string, Shape>>& parameters) {
  std::vector<models::Candidate> candidates;
  candidates.reserve(parameters.size());
  for (const auto& [name, shape] : parameters) candidates.push_back({name, shape});
  return candidates;
}

/// The format of each parameter, given its name and shape, under rules of a pattern and a format.
std::vector<std::string_view> choose_formats(const std::vector<std::tuple<std::string, Shape>>& parameters,
                                             std::string_view config, std::string_view format,
                                             const std::vector<std::tuple<std::string, std::string>>& given,
                                             const std::vector<std::string>& skip) {
  const models::Architecture architecture = architecture_of(config);
  std::vector<models::FormatRule> rules;
  rules.reserve(given.size());
  for (const auto& [pattern, name] : given) rules.push_back({pattern, parse_format(name)});
  std::vector<std::string> layers;
  for (const auto& [name, shape] : parameters) {
    if (models::reason_to_keep(name, shape, architecture).empty()) layers.push_back(name);
  }
  models::check_rules(rules, layers);
  std::vector<std::string_view> names;
  for (const Format each :
       models::choose_formats(candidates_of(parameters), architecture, parse_format(format), rules, skip))
    names.push_back(name_of(each));
  return names;
}

int64_t usual_group_size(std::string_view format,
                         const std::vector<std::tuple<std::string, Shape>>& parameters,
                         std::string_view config) {
  return models::usual_group_size(parse_format(format), candidates_of(parameters), architecture_of(config));
}

/// The global scale of each matrix of fused layers, from the largest magnitudes in each layer.
std::vector<float> shared_scales(const std::vector<std::vector<float>>& largest, bool divides) {
  models::SharedScale scale;
  for (const std::vector<float>& layer : largest) {
    if (!scale.include(layer)) throw nb::value_error("a weight holds NaN or infinity");
  }
  return scale.values(divides);
}

}  // namespace

void define_checkpoints(nb::module_& module) {
  module.def("load", load_checkpoint);
  module.def("load_mapped", load_mapped);
  module.def("unsupported_scheme", [](std::string_view quantization) {
    return checkpoint::unsupported_scheme(
        {.quantization = checkpoint::parse_python_object(quantization, "quantization_config")});
  });
  module.def("while_unchanged", while_unchanged);
  define<6>(module, "store", store_layers);
  module.def("check_values", [](const std::string& name, nb::handle q) {
    const Context context;
    const QuantizedTensor weight = dense_parts({"load", {}, context}, name, to_quantized(name, q));
    for (const checkpoint::Fault& fault :
         checkpoint::faults_in_values({.name = name, .weight = checkpoint::canonical(weight)}))
      fail("load: {:?} {}", fault.tensor, fault.cause);
  });
  module.def("matches", models::matches);
  module.def("choose_layers", choose_layers);
  module.def("choose_formats", choose_formats);
  module.def("usual_group_size", usual_group_size);
  module.def("objection", objection);
  module.def("read_directly", read_directly);
  module.def("transposed", transposed);
  module.def("shared_scales", shared_scales);
  module.def("default_scale_rule", [](std::string_view format) {
    return name_of(models::default_scale_rule(parse_format(format)));
  });
  module.def("usual_scale_divides", [](std::string_view name) {
    const Format format = parse_format(name);
    return facts_of(format).has_global_scale && checkpoint::usual_dialect(format, {}).global_scale_divides;
  });
  module.def("input_names", [](std::string name, bool global_scale_divides) {
    const checkpoint::Layer layer{.name = std::move(name),
                                  .weight = {.global_scale_divides = global_scale_divides}};
    return std::vector{input_scale_name(layer), input_zero_point_name(layer)};
  });
  module.def("reason_to_keep", [](std::string_view name, const Shape& shape) {
    return models::reason_to_keep(name, shape, {});
  });
}

}  // namespace nybble::python
