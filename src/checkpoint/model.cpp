#include "checkpoint/model.hpp"

#include <algorithm>

#include "checkpoint/dialects/common.hpp"
#include "core/shape.hpp"
#include "nybble/checkpoint.hpp"

namespace nybble::checkpoint {
namespace {

/// With a parameter's name after it, a key of the safetensors metadata.
constexpr std::string_view kTransposedKey = "nybble.transposed.";

/// The scheme that the config names, if nybble cannot run it.
std::string foreign_scheme(const Json& quantization) {
  const std::string method = string_of(member(quantization, "quant_method"));
  const auto is_method = [&](const Dialect* dialect) { return dialect->method == method; };
  if (!method.empty() && !method.starts_with(kModelOpt.method) &&
      std::ranges::none_of(kDialects, is_method)) {
    return text("the quantization method {:?}", method);
  }
  if (member(quantization, "load_in_8bit") == true) return "bitsandbytes' 8-bit integers (LLM.int8)";
  const std::string algorithm = string_of(member(quantization, "quant_algo"));
  for (const char* word : {"INT", "AWQ", "SQ", "SVD"}) {
    if (algorithm.find(word) != std::string::npos) return text("the algorithm {:?}", algorithm);
  }
  for (const Json& group : member(quantization, "config_groups")) {
    const Json& weights = member(group, "weights");
    const Json& bits = member(weights, "num_bits");
    if (weights.is_object() && (member(weights, "type") != "float" || (bits != 4 && bits != 8))) {
      return text("weights of type {} with num_bits {}", excerpt(member(weights, "type")), excerpt(bits));
    }
  }
  if (!member(quantization, "transform_config").empty()) return "weights rotated by a transform_config";
  const Json& sparsity = member(member(quantization, "sparsity_config"), "format");
  return sparsity.is_null() || sparsity == "dense" ? "" : text("the sparse format {}", excerpt(sparsity));
}

/// Refuses the tensors that would change what the layer computes, and takes its activation scale.
void read_companions(Parts& parts, Layer& layer) {
  const std::string module = module_of(layer.name);
  for (const char* suffix : {".pre_quant_scale", ".svdquant_lora_a", ".weight_g_idx", ".weight_zero_point"}) {
    const Tensor* tensor = parts.find(module + suffix);
    if (tensor != nullptr && std::any_of(tensor->data<char>(), tensor->data<char>() + tensor->nbytes(),
                                         [](char byte) { return byte != 0; })) {
      Parts::refuse(module + suffix, "changes what its layer computes, in a scheme that nybble cannot run");
    }
  }
  const Tensor* scale = parts.find(input_scale_name(layer));
  const bool may_have_one = layer.weight.format == Format::kNvfp4 || layer.weight.format == Format::kFp8;
  if (may_have_one && scale != nullptr && is_floating(scale->dtype()))
    layer.input_scale = parts.take(input_scale_name(layer));
}

std::optional<Layer> read_layer(Parts& parts, const std::string& name, const Tensor& tensor) {
  for (const Dialect* dialect : kDialects) {
    if (std::optional<Layer> layer = dialect->read(parts, name, tensor)) {
      layer->dialect = dialect;
      if (layer->name != name && parts.find(layer->name) != nullptr) {
        Parts::refuse(name, text("stands for {:?}, which is there too", layer->name));
      }
      read_companions(parts, *layer);
      return layer;
    }
  }
  return {};
}

/// Refuses a tensor that no dialect read, if it would be wrong to hand it out as a plain one.
void check_leftover(const Parts& parts, const std::string& name, const Tensor& tensor,
                    bool model_is_quantized) {
  if (name.ends_with(".qweight"))
    Parts::refuse(name, "holds GPTQ or AWQ integers, and nybble has no integer formats");
  const bool is_plain = is_floating(tensor.dtype()) || tensor.dtype() == DType::kFloat64;
  if (!is_plain &&
      (is_layer(name, tensor.shape()) || name.ends_with(".weight") || name.ends_with(".weight_packed"))) {
    const std::string module = module_of(name);
    if (model_is_quantized || parts.find(name + "_scale") != nullptr ||
        parts.find(module + ".SCB") != nullptr || parts.find(module + ".scales") != nullptr) {
      Parts::refuse(
          name,
          text("is {} of shape {}: misshapen, without its scales, or in a scheme that nybble cannot run",
               name_of(tensor.dtype()), tensor.shape()));
    }
  }
  for (const char* suffix : {"_scale", "_scale_inv", ".absmax", "_scales", ".scales"}) {
    const auto stem = without_suffix(name, suffix);
    if (!stem || !(stem->ends_with("weight") || (is_expert(*stem) && stem->ends_with("_proj")))) continue;
    if (std::ranges::none_of(std::array{"", "_packed", "_blocks", ".blocks"},
                             [&](const char* codes) { return parts.find(*stem + codes) != nullptr; }) &&
        !stem->ends_with("_weight")) {
      Parts::refuse(name, text("has no codes to scale: {:?} is absent", *stem));
    }
  }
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

Model assemble(ModelFiles files) {
  if (const std::string scheme = foreign_scheme(files.quantization); !scheme.empty()) {
    fail_in(files.path, "its config names {}, which nybble cannot run", scheme);
  }
  Model model{.files = std::move(files)};
  const Tensors& tensors = model.files.contents.tensors;
  model.architecture = Architecture(model.files.config);
  model.dense = tensors;
  ByName<Fault> faults;
  const auto attempt = [&](const std::string& name, const std::function<void(Parts&)>& action) {
    Parts parts(tensors, model.files.quantization);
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
    });
  }
  model.architecture.has_conv1d |= shows_conv1d(model.dense);
  const bool is_quantized = !model.layers.empty() || !model.files.quantization.is_null();
  for (const auto& entry : model.dense) {
    attempt(entry.first,
            [&](const Parts& parts) { check_leftover(parts, entry.first, entry.second, is_quantized); });
  }
  for (const auto& [name, fault] : faults) model.faults.push_back(fault);
  return model;
}

Model read_model(const fs::path& path) {
  Model model = assemble(open_model(path));
  model.check();
  return model;
}

}  // namespace nybble::checkpoint

nybble::Checkpoint nybble::load(const std::filesystem::path& path) {
  const checkpoint::Model model = checkpoint::read_model(path);
  Checkpoint result(model.dense.begin(), model.dense.end());
  for (const auto& [name, layer] : model.layers) {
    result[name] = layer.weight;
    if (layer.input_scale) result[input_scale_name(layer)] = *layer.input_scale;
  }
  return result;
}
