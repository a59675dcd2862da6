#include <algorithm>

#include "checkpoint/commands/output.hpp"
#include "checkpoint/store.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

constexpr DType kDenseType = DType::kBFloat16;

/// One dense matrix from the layers that make up its rows.
Tensor decoded(const std::vector<QuantizedTensor>& pieces, bool transpose, const Context& context) {
  int64_t rows = 0;
  for (const QuantizedTensor& piece : pieces) rows += piece.shape.front();
  const int64_t cols = pieces.front().shape.back();
  const Tensor stored = Tensor::empty(kDenseType, transpose ? Shape{cols, rows} : Shape{rows, cols});
  int64_t first = 0;
  for (const QuantizedTensor& piece : pieces) {
    dequantize(piece, rows_of(transpose ? transposed(stored) : stored, {0, first, piece.shape.front()}),
               context);
    first += piece.shape.front();
    release_pages(piece);
  }
  return stored;
}

/// Plans the dense tensor `name` of `shape`, [out, in] or [experts, out, in].
void plan_dense(Output& output, const Model& model, const std::string& name, const Shape& shape,
                bool transpose, const Context& context,
                std::function<std::vector<QuantizedTensor>(int64_t matrix)> pieces_of) {
  const Tensor layout(nullptr, kDenseType, shape);
  const Shape stored = transpose ? transposed(layout).shape() : shape;
  output.plan(
      {{name, {nullptr, kDenseType, stored}}}, layout.numel(),
      [=, &model, &context, pieces_of = std::move(pieces_of)](SafetensorsWriter& shard) {
        for (int64_t matrix = 0; matrix < matrix_count(shape); ++matrix) {
          const Tensor values = decoded(pieces_of(matrix), transpose, context);
          if (count_non_finite(values) > 0) {
            model.raise({name, "decodes to NaN or infinity; `nybble inspect` checks its scales and codes"});
          }
          shard.append(name, values);
        }
      });
  output.report().dense.push_back({name, kDenseType, stored, "decoded"});
}

/// Plans the stack `name` from its experts' own layers, of which there are `count`.
void plan_stack(Output& output, const Model& model, const std::string& name, int64_t count, bool transpose,
                const Context& context) {
  const int64_t layers_each = name.ends_with("gate_up_proj") ? 2 : 1;
  const int64_t experts = ceil_div(count, layers_each);
  std::vector<QuantizedTensor> layers;
  for (const ExpertSlice& slice : expert_slices(name, {experts, layers_each, 1}, model.architecture)) {
    const auto found = model.layers.find(slice.name);
    if (found == model.layers.end() || found->second.weight.shape.size() != 2 ||
        (!layers.empty() && found->second.weight.shape != layers.front().shape)) {
      model.raise({slice.name, "is absent or unlike the other experts, so they cannot be stacked"});
    }
    layers.push_back(found->second.weight);
  }
  const Shape shape = {experts, layers_each * layers.at(0).shape[0], layers.at(0).shape[1]};
  plan_dense(output, model, name, shape, transpose, context, [=](int64_t expert) {
    return std::vector(layers.begin() + expert * layers_each, layers.begin() + (expert + 1) * layers_each);
  });
}

void plan_decoding(Output& output, const Model& model, const std::set<std::string>& recorded,
                   const Context& context) {
  const auto was_transposed = [&](const std::string& name) {
    return recorded.contains(name) || is_transposed(name, model.architecture, {});
  };
  ByName<int64_t> stacks;
  for (const auto& [name, layer] : model.layers) {
    if (const std::string stack = required_stack(name, model.architecture); !stack.empty()) {
      ++stacks[stack];
      continue;
    }
    const QuantizedTensor& q = layer.weight;
    plan_dense(output, model, name, q.shape, was_transposed(name), context,
               [&q](int64_t matrix) { return std::vector{rows_of(q, {matrix, 0, row_count(q.shape)})}; });
  }
  for (const auto& [name, count] : stacks)
    plan_stack(output, model, name, count, was_transposed(name), context);
  if (std::ranges::any_of(model.layers,
                          [](const auto& entry) { return entry.second.input_scale.has_value(); })) {
    output.report().notes.emplace_back(
        "the activation scales are left out, as a dense model has no use for them");
  }
}

void plan_translation(Output& output, const Model& model, const Dialect& dialect) {
  for (const auto& entry : model.layers) {
    for (const Layer& layer : layers_to_store(entry.second, dialect, model.architecture)) {
      output.plan_layer(layer, dialect, [layer] { return layer; });
      output.report().add(layer, dialect);
    }
  }
}

}  // namespace

Report convert_model(const fs::path& source, const Destination& destination, const Dialect* dialect,
                     const Context& context, const Progress& progress) {
  Model model = read_model(source);
  if (model.layers.empty()) fail_in(source, "it has no quantized layer to convert; use `nybble quantize`");
  // Another dialect inherits the record with the rest of the metadata.
  const std::set<std::string> recorded =
      dialect == nullptr ? take_transposed(model) : std::set<std::string>();
  Output output(model, destination);
  for (const auto& [name, tensor] : model.dense) output.plan_copy(name, why_dense(model, name));
  if (dialect == nullptr) {
    plan_decoding(output, model, recorded, context);
    return output.write(progress);
  }
  plan_translation(output, model, *dialect);
  const Json& old_config = model.files.quantization;
  if (member(old_config, "quant_method") == dialect->method && old_config.contains("config_groups")) {
    return output.write(progress, old_config);
  }
  const bool keeps_cache = dialect == &kModelOpt && !modelopt_cache_algorithm(old_config).is_null();
  if (!keeps_cache && (!member(old_config, "kv_cache_scheme").is_null() ||
                       !member(old_config, "kv_cache_quant_algo").is_null())) {
    output.report().notes.emplace_back(
        "the KV cache's scales keep their names, but the new config does not quantize the cache");
  }
  return output.write(progress);
}

}  // namespace nybble::checkpoint
