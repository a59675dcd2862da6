#include <algorithm>
#include <span>
#include <utility>

#include "checkpoint/commands/delivery.hpp"
#include "checkpoint/files/pipeline.hpp"
#include "checkpoint/health.hpp"
#include "checkpoint/inputs.hpp"
#include "checkpoint/store.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

/// How layers are decoded.
struct Decoding {
  DType dtype;
  const Context& context;
};

/// One dense matrix from the layers that make up its rows.
Tensor decoded(const std::vector<QuantizedTensor>& pieces, bool transpose, Decoding decoding) {
  int64_t rows = 0;
  for (const QuantizedTensor& piece : pieces) rows += piece.shape.front();
  const int64_t cols = pieces.front().shape.back();
  const Tensor stored = Tensor::empty(decoding.dtype, transpose ? Shape{cols, rows} : Shape{rows, cols});
  int64_t first = 0;
  for (const QuantizedTensor& piece : pieces) {
    dequantize(piece, rows_of(transpose ? transposed(stored) : stored, {0, first, piece.shape.front()}),
               decoding.context);
    first += piece.shape.front();
    release_pages(piece);
  }
  return stored;
}

/// Plans the dense tensor `name` of `shape`, [out, in] or [experts, out, in].
void plan_dense(Output& output, const Model& model, const std::string& name, const Shape& shape,
                bool transpose, Decoding decoding,
                std::function<std::vector<QuantizedTensor>(int64_t matrix)> pieces_of) {
  const Tensor layout(nullptr, decoding.dtype, shape);
  const Shape stored = transpose ? transposed(layout).shape() : shape;
  output.plan({{name, {nullptr, decoding.dtype, stored}}}, layout.numel(),
              [=, &model, pieces_of = std::move(pieces_of)](SafetensorsWriter& shard) {
                for (int64_t matrix = 0; matrix < matrix_count(shape); ++matrix) {
                  const Tensor values = decoded(pieces_of(matrix), transpose, decoding);
                  if (count_non_finite(values) > 0) {
                    model.raise({name, text("decodes to NaN or infinity; its scales are too large for {}",
                                            name_of(decoding.dtype))});
                  }
                  shard.append(name, values);
                }
              });
  output.report().dense.push_back({name, decoding.dtype, stored, "decoded"});
}

/// Plans the stack `name` from its experts' own layers, of which there are `count`.
void plan_stack(Output& output, const Model& model, const std::string& name, int64_t count, bool transpose,
                Decoding decoding) {
  const int64_t layers_each = name.ends_with("gate_up_proj") ? 2 : 1;
  const int64_t experts = ceil_div(count, layers_each);
  std::vector<const Layer*> layers;
  for (const ExpertSlice& slice : expert_slices(name, {experts, layers_each, 1}, model.architecture)) {
    const auto found = model.layers.find(slice.name);
    if (found == model.layers.end() || found->second.weight.shape.size() != 2 ||
        (!layers.empty() && found->second.weight.shape != layers.front()->weight.shape)) {
      model.raise({slice.name, "is absent or unlike the other experts, so they cannot be stacked"});
    }
    layers.push_back(&found->second);
  }
  const Shape& each = layers.at(0)->weight.shape;
  plan_dense(output, model, name, {experts, layers_each * each[0], each[1]}, transpose, decoding,
             [=](int64_t expert) {
               std::vector<QuantizedTensor> pieces;
               for (const Layer* layer :
                    std::span(layers.begin() + expert * layers_each, static_cast<size_t>(layers_each))) {
                 pieces.push_back(layer->loaded().weight);
               }
               return pieces;
             });
}

void plan_decoding(Output& output, const Model& model, const std::set<std::string>& recorded,
                   Decoding decoding) {
  const auto was_transposed = [&](const std::string& name) {
    return recorded.contains(name) || is_transposed(name, model.architecture, {});
  };
  ByName<int64_t> stacks;
  for (const auto& [name, layer] : model.layers) {
    if (const std::string stack = required_stack(name, model.architecture); !stack.empty()) {
      ++stacks[stack];
      continue;
    }
    // The first matrix loads the layer and the last lets it go.
    plan_dense(output, model, name, layer.weight.shape, was_transposed(name), decoding,
               [stored = &layer, held = std::make_shared<QuantizedTensor>()](int64_t matrix) {
                 if (matrix == 0) *held = stored->loaded().weight;
                 const QuantizedTensor q =
                     matrix + 1 == matrix_count(held->shape) ? std::exchange(*held, {}) : *held;
                 return std::vector{rows_of(q, {matrix, 0, row_count(q.shape)})};
               });
  }
  for (const auto& [name, count] : stacks)
    plan_stack(output, model, name, count, was_transposed(name), decoding);
  if (std::ranges::any_of(model.layers,
                          [](const auto& entry) { return entry.second.input_scale.has_value(); })) {
    output.report().notes.emplace_back(
        "the activation scales are left out, as a dense model has no use for them");
  }
}

void plan_translation(Output& output, const Model& model, const Dialect& dialect) {
  for (const auto& entry : model.layers) {
    const std::vector<Layer> planned = layers_to_store(entry.second, dialect, model.architecture);
    release_pages(entry.second.scale_values());
    // A stack is loaded once for all its experts, and each is let go when it has been written.
    const auto loaded = std::make_shared<std::vector<Layer>>();
    for (size_t i = 0; i < planned.size(); ++i) {
      output.plan_layer(planned[i], dialect, [&entry, &model, &dialect, loaded, i] {
        if (loaded->empty()) *loaded = layers_to_store(entry.second.loaded(), dialect, model.architecture);
        return std::exchange(loaded->at(i), {});
      });
      output.report().add(planned[i], dialect);
    }
  }
}

/// Whether the source's config would describe the output too. It may say more than a new one would. Integers
/// can be stored in several ways, of which the output may have another.
bool keeps_config(const Model& model, const Dialect& dialect) {
  const Json& config = model.files.quantization;
  return member(config, "quant_method") == dialect.method && config.contains("config_groups") &&
         std::ranges::all_of(model.layers, [&](const auto& entry) {
           return !entry.second.repack && !has_integer_codes(entry.second.weight.format);
         });
}

/// float16 is for devices that lack bfloat16, so none of that may remain.
void plan_float16_copy(Output& output, const Model& model, const std::string& name) {
  constexpr int64_t kPiece = int64_t{1} << 20;
  const Tensor& tensor = model.dense.at(name);
  const auto write = [&model, &tensor, name](SafetensorsWriter& shard) {
    for (int64_t first = 0; first < tensor.numel(); first += kPiece) {
      const Tensor piece = elements_of(tensor, first, {lesser(kPiece, tensor.numel() - first)});
      const Tensor values = rounded_to(piece, DType::kFloat16);
      if (count_non_finite(values) > count_non_finite(piece))
        model.raise({name, "has values too large for float16; convert to bfloat16 instead"});
      shard.append(name, values);
      release_pages(piece);
    }
  };
  output.plan({{name, {nullptr, DType::kFloat16, tensor.shape()}}}, tensor.numel(), write);
  output.report().dense.push_back({name, DType::kFloat16, tensor.shape(), why_dense(model, name)});
}

/// In the config, and in those that it holds for the model's parts.
void declare_float16(Json& config) {
  for (const auto& [key, value] : config.items()) {
    if (value.is_object()) declare_float16(value);
    if ((key == "dtype" || key == "torch_dtype") && value.is_string()) value = "float16";
  }
}

void plan_dialect(Output& output, Model& model, const Dialect& target) {
  const Dialect& dialect = target.version_for(std::ranges::any_of(
      model.layers, [](const auto& entry) { return entry.second.weight.zero_points.has_value(); }));
  if (keeps_config(model, dialect)) {
    output.keep_quantization_config();
    return plan_translation(output, model, dialect);
  }
  bool drops_inputs = false;
  for (auto& entry : model.layers) drops_inputs |= drop_unsayable_inputs(entry.second, dialect);
  if (drops_inputs) output.report().notes.emplace_back(kDroppedInputsNote);
  plan_translation(output, model, dialect);
  const Json& old_config = model.files.quantization;
  const bool keeps_cache = !cache_settings(old_config, dialect).empty();
  if (!keeps_cache && (!member(old_config, "kv_cache_scheme").is_null() ||
                       !member(old_config, "kv_cache_quant_algo").is_null())) {
    output.report().notes.emplace_back(
        "the KV cache's scales keep their names, but the new config does not quantize the cache");
  }
}

std::vector<Model> models_to_convert(const fs::path& source) {
  std::vector<Model> models;
  if (components_of(source).empty()) models.push_back(read_model(source));
  for (const std::string& name : quantized_components_of(source))
    models.push_back(read_model(source / to_path(name)));
  std::erase_if(models, [](const Model& model) { return model.layers.empty(); });
  if (models.empty()) fail_in(source, "it has no quantized layer to convert; use `nybble quantize`");
  return models;
}

}  // namespace

Report convert_model(const fs::path& source, const Destination& destination, Target target,
                     const Context& context, const Progress& progress) {
  std::vector<Model> models = models_to_convert(source);
  const DType* dtype = std::get_if<DType>(&target);
  const bool is_float16 = target == Target(DType::kFloat16);
  // Another dialect inherits the record of transposed layers with the rest of the metadata.
  std::vector<std::set<std::string>> recorded;
  for (Model& model : models) {
    if (dtype != nullptr) recorded.push_back(take_transposed(model));
    if (is_float16) declare_float16(model.files.config);
  }
  Delivery delivery(source, models, destination);
  for (size_t i = 0; i < models.size(); ++i) {
    Model& model = models[i];
    Output& output = delivery.output_for(i);
    for (const auto& [name, tensor] : model.dense) {
      if (is_float16 && tensor.dtype() == DType::kBFloat16) {
        plan_float16_copy(output, model, name);
      } else {
        output.plan_copy(name, why_dense(model, name));
      }
    }
    if (dtype != nullptr) {
      plan_decoding(output, model, recorded[i], {*dtype, context});
    } else {
      plan_dialect(output, model, *std::get<const Dialect*>(target));
    }
  }
  return delivery.write(progress);
}

}  // namespace nybble::checkpoint
