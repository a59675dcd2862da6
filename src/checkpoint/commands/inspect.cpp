#include <algorithm>

#include "checkpoint/commands/commands.hpp"
#include "checkpoint/model.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

void check_values(const Layer& layer, std::vector<Fault>& faults) {
  const QuantizedTensor& q = layer.weight;
  const auto check_finite = [&](const std::optional<Tensor>& part, std::string_view what) {
    const int64_t count = part ? count_non_finite(*part) : 0;
    if (count > 0)
      faults.push_back(
          {layer.name, text("has NaN or infinity in {} of its {} {}", count, part->numel(), what)});
  };
  const auto check_positive = [&](const std::optional<Tensor>& part, std::string_view what) {
    const Tensor values = part ? widened(*part) : Tensor();
    for (int64_t i = 0; i < values.numel(); ++i) {
      const float value = values.data<float>()[i];
      if (is_finite(value) && value > 0) continue;
      faults.push_back(
          {layer.name, text("has {} as its {}, which must be finite and above zero", value, what)});
      return;
    }
  };
  if (q.codes.dtype() == DType::kFloat8E4M3) check_finite(q.codes, "codes");
  // Nested scales are bytes that stand for entries of the code book.
  check_finite(q.nested_scales ? rows_of(q, {0, 0, checked_numel(leading(q.shape, 1))}).scales : q.scales,
               "block scales");
  check_positive(q.global_scale, "global scale");
  check_positive(layer.input_scale, "activation scale");
}

/// Whether the config says that all activations of this format have calibrated scales.
bool needs_input_scale(const Json& quantization, Format format) {
  if (format != Format::kNvfp4 && format != Format::kFp8) return false;
  bool needed = member(quantization, "activation_scheme") == "static";
  for (const Json& group : member(quantization, "config_groups")) {
    if (member(member(group, "weights"), "num_bits") != code_bits(format)) continue;
    const Json& inputs = member(group, "input_activations");
    if (!inputs.is_object() || member(inputs, "dynamic") == true) return false;
    needed = true;
  }
  return needed;
}

void check_fused_layers(const Model& model, std::vector<Fault>& faults) {
  const auto global_scales = [](const Layer& layer) {
    const Tensor values = widened(layer.weight.global_scale.value());
    return std::vector(values.data<float>(), values.data<float>() + values.numel());
  };
  ByName<const Layer*> first_of_group;
  for (const auto& [name, layer] : model.layers) {
    if (!layer.weight.global_scale) continue;
    const Layer& first = *first_of_group.emplace(fused_group(name), &layer).first->second;
    if (&first == &layer || global_scales(first) == global_scales(layer)) continue;
    faults.push_back({name, text("has the global scale {}, but engines fuse it with {:?}, which has {}",
                                 fmt::join(global_scales(layer), ", "), first.name,
                                 fmt::join(global_scales(first), ", "))});
  }
}

/// Each weight of an unquantized model as [out, in], under every name that its layer might have.
Tensors original_weights(const Model& original) {
  Tensors weights;
  for (const auto& [name, tensor] : original.dense) {
    if (!is_floating(tensor.dtype())) continue;
    const Tensor values = weights[name] = original.oriented(name);
    if (values.numel() == 0) continue;
    for (const ExpertSlice& slice : expert_slices(name, values.shape(), original.architecture)) {
      weights[slice.name] = rows_of(values, range_of(slice));
    }
  }
  return weights;
}

std::optional<Deviation> compare(const Layer& layer, const Tensors& originals, const Context& context,
                                 std::vector<Fault>& faults) {
  const auto found = originals.find(layer.name);
  if (found == originals.end() || found->second.shape() != layer.weight.shape) {
    faults.push_back(
        {layer.name, text("has no unquantized weight of shape {} in the original", layer.weight.shape)});
    return {};
  }
  const Deviation result = deviation_in_chunks(found->second, layer.weight, context);
  release_pages(found->second);
  return result;
}

}  // namespace

Report inspect_model(const fs::path& path, const fs::path& original, const Context& context,
                     const Progress& progress) {
  const Model model = assemble(open_model(path));
  const Tensors originals = original.empty() ? Tensors() : original_weights(read_model(original));
  Report report{.source_bytes = total_bytes(model.files.contents.tensors), .faults = model.faults};
  report.bytes = report.source_bytes;
  for (const auto& [name, layer] : model.layers) {
    check_values(layer, report.faults);
    if (!layer.input_scale && needs_input_scale(model.files.quantization, layer.weight.format)) {
      report.faults.push_back(
          {input_scale_name(layer), "is absent, but the config says that activations are calibrated"});
    }
    report.add(layer, *layer.dialect,
               original.empty() ? std::nullopt : compare(layer, originals, context, report.faults));
    release_pages(layer.weight);
    if (progress)
      progress(static_cast<double>(report.quantized.size()) / static_cast<double>(model.layers.size()));
  }
  check_fused_layers(model, report.faults);
  for (const auto& [name, tensor] : model.dense) {
    report.dense.push_back({name, tensor.dtype(), tensor.shape(), why_dense(model, name)});
    const bool is_candidate =
        is_floating(tensor.dtype()) && reason_to_keep(name, tensor.shape(), model.architecture).empty();
    if (is_candidate && is_expert(name) && !model.layers.empty()) {
      report.faults.push_back({name, text("holds experts that were left in {}", name_of(tensor.dtype()))});
    }
  }
  if (model.layers.empty() && model.faults.empty() && !model.files.quantization.is_null()) {
    report.faults.push_back({kConfigFile, "has a quantization config, but no layer is quantized"});
  }
  return report;
}

}  // namespace nybble::checkpoint
