#include <algorithm>

#include "checkpoint/commands/commands.hpp"
#include "checkpoint/files/pipeline.hpp"
#include "checkpoint/health.hpp"
#include "checkpoint/model.hpp"
#include "core/shape.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {
namespace {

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

/// Whether transformers does without this tensor, and so may not have saved it.
bool is_redundant(const std::string& name, const Model& model) {
  const bool is_tied = member(model.files.config, "tie_word_embeddings") != false &&
                       std::ranges::count(tied_heads(model.architecture), module_of(name)) > 0;
  return is_tied ||
         std::ranges::any_of(std::array{"rotary_emb.inv_freq", "position_ids", "attn.bias", "masked_bias"},
                             [&](const char* buffer) { return matches(buffer, name); });
}

void check_nothing_lost(const Model& model, const Model& original, std::vector<Fault>& faults) {
  std::set<std::string> faulty;
  for (const Fault& fault : model.faults) faulty.insert(fault.tensor);
  const auto is_present = [&](const std::string& name) {
    const auto next = faulty.lower_bound(name);
    return model.layers.contains(name) || model.dense.contains(name) ||
           (next != faulty.end() && next->starts_with(name));
  };
  for (const auto& [name, tensor] : original.dense) {
    if (const auto kept = model.dense.find(name); kept != model.dense.end() &&
                                                  is_floating(kept->second.dtype()) &&
                                                  kept->second.shape() != tensor.shape()) {
      faults.push_back(
          {name, text("has shape {}, but {} in the original", kept->second.shape(), tensor.shape())});
    }
    if (is_present(name) || is_redundant(name, model)) continue;
    const std::vector<ExpertSlice> slices =
        tensor.numel() == 0 ? std::vector<ExpertSlice>()
                            : expert_slices(name, original.oriented(name).shape(), original.architecture);
    if (slices.empty()) faults.push_back({name, "is in the original, but absent here"});
    for (const ExpertSlice& slice : slices) {
      if (!is_present(slice.name)) faults.push_back({slice.name, "is in the original, but absent here"});
    }
  }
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

Report inspect_one(const fs::path& path, const fs::path& original, const Context& context,
                   const Progress& progress) {
  const Model model = assemble(open_model(path));
  const Model source = original.empty() ? Model() : read_model(original);
  if (!source.layers.empty())
    fail_in(original, "it is quantized, so it is no original; give --original the unquantized model");
  const Tensors originals = original_weights(source);
  Report report{.source_bytes = total_bytes(model.files.contents.tensors), .faults = model.faults};
  report.bytes = report.source_bytes;
  for (const auto& entry : model.layers) {
    const Layer& layer = entry.second;
    report.faults.insert(report.faults.end(), layer.hazards.begin(), layer.hazards.end());
    std::ranges::move(faults_in_values(layer), std::back_inserter(report.faults));
    report.add(layer, *layer.dialect,
               original.empty() ? std::nullopt : compare(layer.loaded(), originals, context, report.faults));
    layer.release();
    if (progress)
      progress(static_cast<double>(report.quantized.size()) / static_cast<double>(model.layers.size()));
  }
  check_fused_layers(model, report.faults);
  check_nothing_lost(model, source, report.faults);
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
  Watch both = model.files.watch;
  both.add(source.files.watch);
  both.check();
  return report;
}

}  // namespace

Report inspect_model(const fs::path& path, const fs::path& original, const Context& context,
                     const Progress& progress) {
  std::vector<std::string> components = quantized_components_of(path);
  if (components.empty()) components = denoisers_of(path);
  if (components.empty()) return inspect_one(path, original, context, progress);
  Report report;
  for (const std::string& name : components)
    report.add(inspect_one(path / to_path(name), original.empty() ? original : original / to_path(name),
                           context, progress),
               name);
  return report;
}

}  // namespace nybble::checkpoint
