#include "checkpoint/store.hpp"

#include <algorithm>
#include <set>

#include "checkpoint/dialects/integers.hpp"
#include "checkpoint/health.hpp"
#include "checkpoint/inputs.hpp"
#include "checkpoint/leftovers.hpp"
#include "checkpoint/readers.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

/// One global scale in place of one for each row, if they are all the same.
void merge_equal_global_scales(QuantizedTensor& q) {
  if (!q.global_scale || q.global_scale->numel() <= matrix_count(q.shape)) return;
  const Tensor scales = widened(*q.global_scale);
  const std::set<float> values(scales.data<float>(), scales.data<float>() + scales.numel());
  if (values.size() == 1) q.global_scale = float_tensor({*values.begin()}, {});
}

/// Scales that float16 would round keep their type. Readers round them as they load, but nothing is lost.
Layer with_float16_scales_if_exact(Layer layer) {
  if (!has_integer_codes(layer.weight.format)) return layer;
  if (const std::optional<Tensor> narrow = as_float16(layer.scale_values())) {
    Tensor& scales = layer.weight.scales;
    scales = layer.stored_scales ? Tensor(nullptr, DType::kFloat16, scales.shape()) : *narrow;
  }
  return layer;
}

/// The usual one for the layers' format, unless only GPTQ can hold them, as with act-order.
const Dialect& dialect_for(const std::vector<Layer>& layers, const Architecture& architecture) {
  const bool only_stacks = std::ranges::all_of(layers, [&](const Layer& layer) {
    return layer.weight.shape.size() == 3 && layer.weight.format == layers[0].weight.format;
  });
  const Dialect& usual = usual_dialect(layers[0].weight.format, only_stacks ? architecture.model_type : "");
  const bool needs_gptq = std::ranges::any_of(layers, [&](const Layer& layer) {
    return has_integer_codes(layer.weight.format) && !usual.objection(layer.weight).empty();
  });
  return needs_gptq ? kGptq : usual;
}

/// Gives `layer` the activations that it was loaded with. Returns whether it had any.
bool restore_inputs(Layer& layer, const ByName<Layer>& loaded) {
  const auto found = loaded.find(layer.name);
  if (found == loaded.end()) return false;
  const Layer& old = found->second;
  if (old.weight.format != layer.weight.format ||
      old.weight.global_scale_divides != layer.weight.global_scale_divides)
    return false;
  layer.inputs = old.inputs;
  layer.input_scale = old.input_scale;
  layer.input_zero_point = old.input_zero_point;
  return true;
}

/// `layers_to_store` for a whole model, with each layer's activations. What is lost goes into `notes`.
std::vector<Layer> with_inputs(std::vector<Layer> whole_layers, const ModelInputs& inputs,
                               const Dialect& dialect, const Architecture& architecture,
                               std::vector<std::string>& notes) {
  InputsRequest request(inputs.requested, dialect, architecture);
  std::vector<Layer> layers;
  size_t restored = 0;
  bool has_new_layer = false;
  bool drops_inputs = false;
  for (Layer& whole : whole_layers) {
    // The checkpoint may have held a stack whole, or each of its experts apart.
    const bool was_whole = restore_inputs(whole, inputs.loaded);
    restored += was_whole ? 1 : 0;
    for (Layer& layer : layers_to_store(whole, dialect, architecture)) {
      if (!was_whole && restore_inputs(layer, inputs.loaded)) {
        ++restored;
      } else if (!was_whole) {
        has_new_layer = true;
        request.apply(layer);
      }
      drops_inputs |= drop_unsayable_inputs(layer, dialect);
      layers.push_back(std::move(layer));
    }
  }
  if (drops_inputs) notes.emplace_back(kDroppedInputsNote);
  if (has_new_layer && restored < inputs.loaded.size())
    notes.emplace_back("layers whose name or format has changed are saved with unquantized activations");
  if (!request.refusal().empty()) notes.push_back(request.refusal());
  return layers;
}

}  // namespace

void check_holds(const Dialect& dialect, const std::string& name, const Shape& shape,
                 const Architecture& architecture) {
  if (!dialect.holds_embeddings && table_of(name, shape, architecture) == Table::kInputs)
    fail("the dialect {} cannot hold {:?}, which is an embedding; use compressed-tensors", dialect.name,
         name);
}

std::vector<Layer> layers_to_store(const Layer& given, const Dialect& dialect,
                                   const Architecture& architecture) {
  check_holds(dialect, given.name, given.weight.shape, architecture);
  const Layer layer = dialect.has_float16_scales ? with_float16_scales_if_exact(given) : given;
  std::vector<Layer> layers;
  if (!dialect.stacks_experts && !layer.input_scale) {
    for (const ExpertSlice& slice : expert_slices(layer.name, layer.weight.shape, architecture)) {
      layers.push_back({.name = slice.name,
                        .weight = rows_of(layer.weight, range_of(slice)),
                        .dtype = layer.dtype,
                        .inputs = layer.inputs});
    }
  }
  if (layers.empty()) layers.push_back(layer);
  for (Layer& each : layers) {
    merge_equal_global_scales(each.weight);
    if (const std::string objection = dialect.objection(each.weight); !objection.empty()) {
      fail("the dialect {} cannot hold {:?}, which is {} of shape {}: {}", dialect.name, each.name,
           name_of(each.weight.format), each.weight.shape, objection);
    }
  }
  return layers;
}

Json quantization_config(const Dialect& dialect, std::span<const Layer> layers, const Tensors& dense,
                         const Architecture& architecture) {
  std::set<std::string> modules;
  for (const std::string& head : tied_heads(architecture)) {
    const std::vector<models::ModulePath> paths = {models::path_of(head)};
    const auto is_head = [&](const Layer& layer) {
      return models::loaded_paths(module_of(layer.name), architecture) == paths;
    };
    if (std::ranges::none_of(layers, is_head)) modules.insert(head);
  }
  for (const auto& [name, tensor] : dense) {
    if (must_be_codes(name, tensor)) {
      fail(
          "{:?} is {}, which readers of a quantized model take for codes that lack their scales; cast it to "
          "bfloat16 first",
          name, name_of(tensor.dtype()));
    }
    // PyTorch's attention stores its q, k and v so, and some models make linear layers of them.
    if (name.ends_with(".in_proj_weight")) modules.insert(without_suffix(name, "_weight").value());
    if (!is_layer(name, tensor.shape())) continue;
    // A stack is a parameter of the module that holds the experts.
    modules.insert(name.ends_with(".weight") ? module_of(name) : name.substr(0, name.rfind('.')));
  }
  for (const Layer& layer : layers) modules.erase(module_of(layer.name));
  return dialect.configure({layers, {modules.begin(), modules.end()}, architecture});
}

Json cache_settings(const Json& old_config, const Dialect& dialect) {
  Json settings = Json::object();
  if (const Json cache = modelopt_cache_algorithm(old_config); &dialect == &kModelOpt && !cache.is_null())
    settings["kv_cache_quant_algo"] = cache;
  if (const Json& cache = member(old_config, "kv_cache_scheme");
      &dialect == &kCompressedTensors && member(old_config, "quant_method") == dialect.method &&
      !cache.is_null())
    settings["kv_cache_scheme"] = cache;
  return settings;
}

StoredModel store_model(const Checkpoint& model, std::string_view config, std::string_view dialect,
                        const ModelInputs& inputs) {
  const Json fields = parse_python_object(config, "config.json");
  const Architecture architecture(fields);
  Tensors dense;
  std::vector<Layer> whole_layers;
  for (const auto& [name, value] : model) {
    if (const auto* tensor = std::get_if<Tensor>(&value)) {
      dense[name] = *tensor;
      continue;
    }
    const Context context;
    Layer layer{.name = name,
                .weight = dense_parts({"save", {}, context}, name, std::get<QuantizedTensor>(value))};
    for (const DType dtype : {DType::kFloat32, DType::kFloat16}) {
      if (member(fields, "dtype") == name_of(dtype) || member(fields, "torch_dtype") == name_of(dtype))
        layer.dtype = dtype;
    }
    const auto scale = model.find(input_scale_name(layer));
    if (scale != model.end()) layer.input_scale = std::get<Tensor>(scale->second);
    whole_layers.push_back(layer);
  }
  if (whole_layers.empty()) fail("save: the model has no quantized layer");
  const bool has_zero_points = std::ranges::any_of(
      whole_layers, [](const Layer& layer) { return layer.weight.zero_points.has_value(); });
  const Dialect& chosen = (dialect.empty() ? dialect_for(whole_layers, architecture) : parse_dialect(dialect))
                              .version_for(has_zero_points);
  StoredModel stored;
  const std::vector<Layer> layers =
      with_inputs(std::move(whole_layers), inputs, chosen, architecture, stored.notes);
  for (const Layer& layer : layers) {
    if (layer.input_scale) dense.erase(input_scale_name(layer));
    for (const Fault& fault : faults_in_values({.name = layer.name, .weight = canonical(layer.weight)})) {
      fail("save: {:?} {}, so the checkpoint could not be loaded", fault.tensor, fault.cause);
    }
    for (auto& [name, tensor] : chosen.store(layer)) {
      if (dense.contains(name) || !stored.tensors.emplace(name, tensor).second) {
        fail("save: {:?} would be written twice, as itself and as part of a layer; rename it", name);
      }
    }
  }
  std::ranges::move(reader_notes(layers, dense, chosen, architecture), std::back_inserter(stored.notes));
  stored.quantization_config = dump(quantization_config(chosen, layers, dense, architecture));
  stored.tensors.merge(dense);
  return stored;
}

}  // namespace nybble::checkpoint
