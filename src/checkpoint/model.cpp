#include "checkpoint/model.hpp"

#include <algorithm>

#include "checkpoint/dialects/common.hpp"
#include "checkpoint/health.hpp"
#include "checkpoint/leftovers.hpp"
#include "core/shape.hpp"

namespace nybble::checkpoint {
namespace {

/// With a parameter's name after it, a key of the safetensors metadata.
constexpr std::string_view kTransposedKey = "nybble.transposed.";

void take_input_scale(Parts& parts, Layer& layer) {
  const std::string name = input_scale_name(layer);
  const Tensor* scale = parts.find(name);
  if (takes_input_scale(layer.weight.format) && scale != nullptr && is_floating(scale->dtype()))
    layer.input_scale = parts.take(name);
  // Unless the dialect itself implies them.
  if (!layer.inputs.are_dynamic) layer.inputs = parts.scheme_of(layer.name, layer.weight.format).inputs;
  const std::string zero_point = input_zero_point_name(layer);
  if (layer.input_scale && has_integer_codes(layer.weight.format) && parts.find(zero_point) != nullptr)
    layer.input_zero_point = parts.take(zero_point);
}

void check_input_scale(const Parts& parts, const Layer& layer) {
  if (layer.input_scale || !takes_input_scale(layer.weight.format) ||
      !parts.scheme_of(layer.name, layer.weight.format).calibrated_inputs) {
    return;
  }
  // The names that transformers, early AutoFP8 and Mistral give it. It stays an ordinary tensor.
  for (const char* suffix : {".activation_scale", "_activation_scale", ".act_scale", ".qscale_act"}) {
    if (parts.find(module_of(layer.name) + suffix) != nullptr) return;
  }
  Parts::refuse(input_scale_name(layer), "is absent, but the config says that activations are calibrated");
}

std::optional<Layer> read_layer(Parts& parts, const std::string& name, const Tensor& tensor) {
  for (const Dialect* dialect : kReaders) {
    if (std::optional<Layer> layer = dialect->read(parts, name, tensor)) {
      layer->dialect = dialect;
      if (layer->name != name && parts.find(layer->name) != nullptr) {
        Parts::refuse(name, text("stands for {:?}, which is there too", layer->name));
      }
      for (size_t i = 0; layer->repack && i < parts.taken().size(); ++i) {
        layer->repacked_from.push_back(*parts.find(parts.taken()[i]));
        release_pages(layer->repacked_from.back());
      }
      take_input_scale(parts, *layer);
      return layer;
    }
  }
  return {};
}

/// Whether a tensor whose name starts with the parameter's has a fault, which explains its unused scales.
bool has_fault(const ByName<Fault>& faults, const std::string& parameter) {
  const auto next = faults.lower_bound(parameter);
  return next != faults.end() && next->first.starts_with(parameter);
}

}  // namespace

void Model::raise(const Fault& fault) const {
  fail_in(files.file_of(fault.tensor), "tensor {:?} {}", fault.tensor, fault.cause);
}

void Model::check() const {
  if (!faults.empty()) raise(faults.front());
}

Tensor Model::oriented(const std::string& name) const {
  const Tensor& tensor = dense.at(name);
  return is_layer(name, tensor.shape()) && is_transposed(name, architecture, dense) ? transposed(tensor)
                                                                                    : tensor;
}

void record_transposed(Model& model) {
  const Architecture declared(model.files.config);
  for (const auto& [name, tensor] : model.dense) {
    if (is_layer(name, tensor.shape()) && is_transposed(name, model.architecture, model.dense) &&
        !is_transposed(name, declared, {})) {
      model.files.contents.metadata[text("{}{}", kTransposedKey, name)] = "true";
    }
  }
}

std::set<std::string> take_transposed(Model& model) {
  std::set<std::string> names;
  auto& metadata = model.files.contents.metadata;
  for (const auto& [key, value] : metadata) {
    if (key.starts_with(kTransposedKey)) names.insert(key.substr(kTransposedKey.size()));
  }
  std::erase_if(metadata, [](const auto& entry) { return entry.first.starts_with(kTransposedKey); });
  return names;
}

std::string why_dense(const Model& model, const std::string& name) {
  const std::string_view reason = reason_to_keep(name, model.dense.at(name).shape(), model.architecture);
  return std::string(reason.empty() ? "linear layer" : reason);
}

std::string unsupported_scheme(const ModelFiles& files) {
  const std::string method = string_of(member(files.quantization, "quant_method"));
  const auto is_method = [&](const Dialect* dialect) { return dialect->method == method; };
  if (!method.empty() && !method.starts_with(kModelOpt.method) && std::ranges::none_of(kReaders, is_method)) {
    return text("the quantization method {:?}", method);
  }
  for (const Dialect* dialect : kReaders) {
    if (dialect->unsupported == nullptr) continue;
    if (std::string scheme = dialect->unsupported(files); !scheme.empty()) return scheme;
  }
  return {};
}

Model assemble(ModelFiles files) {
  if (const auto in_header = files.contents.metadata.find(kHeaderConfigKey);
      files.quantization.is_null() && in_header != files.contents.metadata.end()) {
    files.quantization = parse_object(in_header->second, files.path, "the header's quantization_config");
  }
  const std::string method = string_of(member(files.quantization, "quant_method"));
  if (const std::string scheme = unsupported_scheme(files); !scheme.empty()) {
    fail_in(files.path, "nybble cannot run what its config names: {}", scheme);
  }
  const Schemes schemes(files.quantization);
  Model model{.files = std::move(files)};
  const Tensors& tensors = model.files.contents.tensors;
  model.architecture = Architecture(model.files.config);
  model.dense = tensors;
  ByName<Fault> faults;
  const auto attempt = [&](const std::string& name, const std::function<void(Parts&)>& action) {
    Parts parts(model.files.contents, method, schemes);
    try {
      action(parts);
    } catch (const Fault& fault) {
      faults.emplace(name, fault);
    } catch (const ArgumentError& error) {
      faults.emplace(name, Fault{name, text("cannot be read: {}", error.what())});
    }
  };
  for (const auto& entry : tensors) {
    attempt(entry.first, [&](Parts& parts) {
      const std::optional<Layer> layer = read_layer(parts, entry.first, entry.second);
      if (!layer) return;
      if (!model.layers.emplace(layer->name, *layer).second) {
        Parts::refuse(entry.first, text("stands for {:?}, as another tensor does", layer->name));
      }
      for (const std::string& part : parts.taken()) model.dense.erase(part);
      check_input_scale(parts, *layer);
    });
  }
  model.architecture.has_conv1d |= shows_conv1d(model.dense);
  const bool is_quantized = !model.layers.empty() || !model.files.quantization.is_null();
  for (const auto& entry : model.dense) {
    attempt(entry.first, [&](const Parts& parts) { check_not_codes(parts, entry.first, is_quantized); });
  }
  for (const auto& entry : model.dense) {
    attempt(entry.first, [&](const Parts& parts) {
      const std::optional<std::string> parameter = parameter_scaled_by(parts, entry.first);
      if (parameter && !has_fault(faults, *parameter)) refuse_unused_scale(parts, entry.first, *parameter);
    });
  }
  for (const auto& [name, fault] : faults) model.faults.push_back(fault);
  return model;
}

Model read_model(ModelFiles files) {
  Model model = assemble(std::move(files));
  model.check();
  for (const auto& [name, layer] : model.layers) {
    for (const Fault& fault : faults_in_values(layer)) model.raise(fault);
    layer.release();
  }
  return model;
}

Model read_model(const fs::path& path, os::Mapping::Mode mode) {
  ModelFiles files = open_model(path, mode);
  Model model;
  Watch(files.watch).check_after([&] { model = read_model(std::move(files)); });
  return model;
}

Loaded load_lazily(const fs::path& path, const LoadOptions& options) {
  Model model = options.mmap ? read_model(path, os::Mapping::Mode::kCopyOnWrite)
                             : read_model(read_into_memory(open_model(path)));
  for (const auto& [name, layer] : model.layers) {
    if (layer.input_scale) model.dense[input_scale_name(layer)] = *layer.input_scale;
    if (layer.input_zero_point) model.dense[input_zero_point_name(layer)] = *layer.input_zero_point;
  }
  std::vector<Tensor> mappings(options.mmap ? model.files.shards.size() : 0);
  for (const auto& [name, shard] : model.files.shard_of) {
    if (options.mmap) mappings[shard] = whole_mapping(model.files.contents.tensors.at(name));
  }
  return {std::move(model.dense), std::move(model.layers), std::move(mappings)};
}

}  // namespace nybble::checkpoint

nybble::Checkpoint nybble::load(const std::filesystem::path& path, const LoadOptions& options) {
  auto [dense, layers, mappings] = checkpoint::load_lazily(path, options);
  Checkpoint result(dense.begin(), dense.end());
  // Each layer's stored tensors are freed as it is repacked, so the model is never held twice.
  for (auto layer = layers.begin(); layer != layers.end(); layer = layers.erase(layer))
    result[layer->first] = layer->second.loaded().weight;
  return result;
}
