#include "models/choice.hpp"

#include <algorithm>
#include <map>

#include "core/fail.hpp"
#include "core/shape.hpp"
#include "formats/block_formats.hpp"
#include "models/roles.hpp"

namespace nybble::models {
namespace {

/// The layers that engines fuse with `leaf`, itself included.
std::string fused_with(std::string_view leaf) {
  using Group = std::initializer_list<std::string_view>;
  for (const Group group : std::initializer_list<Group>{
           // OLMo-hybrid adds g_proj; Kimi-Linear, the next three; MiniMax-M3, the last two.
           {"q_proj", "k_proj", "v_proj", "g_proj", "b_proj", "f_a_proj", "g_a_proj", "index_q_proj",
            "index_k_proj"},
           {"wq", "wk", "wv"},
           {"query", "key", "value"},
           {"to_q", "to_k", "to_v"},
           {"add_q_proj", "add_k_proj", "add_v_proj"},
           {"q_a_proj", "kv_a_proj_with_mqa"},
           {"wq_a", "wkv"},
           {"in_proj_qkv", "in_proj_z"},
           {"in_proj_b", "in_proj_a"},
           {"gate_proj", "up_proj"},
           {"w1", "w3"},
           {"c_fc_0", "c_fc_1"}}) {
    if (std::ranges::count(group, leaf) > 0) return text("{{{}}}", fmt::join(group, ","));
  }
  return std::string(leaf);
}

std::string fused_group_among(const Candidate& layer, const std::map<std::string, Shape>& shapes) {
  const auto [parent, leaf] = parent_and_leaf(layer.name);
  // w2 is usually the down layer. In Qwen 1 it is the gate, which shows in its shape and in the lack of a w3.
  const auto w1 = shapes.find(parent + "w1");
  const bool is_gate =
      leaf == "w2" && w1 != shapes.end() && w1->second == layer.shape && !shapes.contains(parent + "w3");
  return text("{} {}", fused_group(is_gate ? w1->first : layer.name), leading(layer.shape, 2));
}

/// Equal for the layers that are quantized together or not at all.
std::string kernel_group(const Candidate& layer) {
  constexpr std::string_view kExperts = ".experts.";
  const std::string dotted = "." + layer.name;
  const size_t at = dotted.rfind(kExperts);
  // Beside the stacks there may be a matrix of another kind, such as a norm with a row for each expert.
  const bool is_beside =
      layer.shape.size() == 2 && ("." + parent_and_leaf(layer.name).first).ends_with(kExperts);
  return at == std::string::npos || is_beside ? layer.fused_group : dotted.substr(0, at + kExperts.size());
}

}  // namespace

std::string fused_group(std::string_view name) {
  const auto [parent, leaf] = parent_and_leaf(name);
  return parent + fused_with(leaf);
}

void choose_layers(std::span<Candidate> candidates, const Architecture& architecture,
                   std::span<const std::string> skip) {
  std::vector<Candidate*> layers;
  std::map<std::string, Shape> shapes;
  for (Candidate& each : candidates) {
    if (const std::string_view role = reason_to_keep(each.name, each.shape, architecture); !role.empty()) {
      each.reason_to_keep = role;
    } else if (std::ranges::any_of(skip, [&](const auto& pattern) { return matches(pattern, each.name); })) {
      each.reason_to_keep = "--skip";
    }
    if (!is_layer(each.name, each.shape)) continue;
    layers.push_back(&each);
    shapes[module_of(each.name)] = each.shape;
  }
  std::map<std::string, std::string> obstacles;
  for (Candidate* layer : layers) {
    layer->fused_group = fused_group_among(*layer, shapes);
    if (layer->reason_to_keep.empty()) continue;
    obstacles.emplace(kernel_group(*layer), text("engines run it together with {:?}, which stays dense ({})",
                                                 parent_and_leaf(layer->name).second, layer->reason_to_keep));
  }
  for (Candidate* layer : layers) {
    const auto obstacle = obstacles.find(kernel_group(*layer));
    if (layer->reason_to_keep.empty() && obstacle != obstacles.end())
      layer->reason_to_keep = obstacle->second;
  }
}

void check_rules(std::span<const FormatRule> rules, std::span<const std::string> layers) {
  for (const FormatRule& rule : rules) {
    if (std::ranges::any_of(layers, [&](const auto& name) { return matches(rule.pattern, name); })) continue;
    fail(
        "the pattern {:?} for {} matches no layer that is quantized; give whole parts of a name, as in "
        "layers.0 or mlp.*_proj. Embeddings and heads have options of their own",
        rule.pattern, name_of(rule.format));
  }
}

std::vector<Format> choose_formats(std::vector<Candidate> candidates, const Architecture& architecture,
                                   Format usual, std::span<const FormatRule> rules,
                                   std::span<const std::string> skip) {
  std::vector<Format> formats(candidates.size(), usual);
  if (rules.empty()) return formats;
  choose_layers(candidates, architecture, skip);
  std::map<std::string, size_t> first_of_group;
  for (size_t i = 0; i < candidates.size(); ++i) {
    const Candidate& layer = candidates[i];
    if (!layer.reason_to_keep.empty()) continue;
    for (const FormatRule& rule : rules) {
      if (matches(rule.pattern, layer.name)) formats[i] = rule.format;
    }
    const size_t first = first_of_group.emplace(kernel_group(layer), i).first->second;
    if (formats[first] == formats[i]) continue;
    fail("{:?} would be {} and {:?} {}, but engines run them together; give a pattern that matches both",
         candidates[first].name, name_of(formats[first]), layer.name, name_of(formats[i]));
  }
  return formats;
}

bool takes_any_rectangle(Format format) {
  return blocking_of(format) == Blocking::kRectangles && facts_of(format).block_lengths.least == 0;
}

int64_t usual_group_size(Format format, std::span<const Candidate> candidates,
                         const Architecture& architecture) {
  const BlockLengths lengths = facts_of(format).block_lengths;
  if (!has_integer_codes(format) || lengths.usual == 0) return 0;
  std::map<int64_t, double, std::greater<>> weights_in_whole_groups;
  for (int64_t size = lengths.least; size <= lengths.usual; size *= 2) weights_in_whole_groups[size] = 0;
  for (const Candidate& each : candidates) {
    if (!reason_to_keep(each.name, each.shape, architecture).empty()) continue;
    for (auto& [size, weights] : weights_in_whole_groups) {
      if (each.shape.back() % size == 0) weights += static_cast<double>(checked_numel(each.shape));
    }
  }
  // A twentieth of the weights in 16 bits costs about as much as halving the groups.
  const double enough = 0.95 * weights_in_whole_groups.at(lengths.least);
  return std::ranges::find_if(weights_in_whole_groups,
                              [&](const auto& entry) { return entry.second >= enough; })
      ->first;
}

std::string partial_blocks(const QuantizedTensor& outline) {
  // Every reader lets a rectangle end short at the edge.
  if (takes_any_rectangle(outline.format) || outline.block_size.cols == BlockSize::kWhole ||
      outline.shape.back() % outline.block_size.cols == 0)
    return {};
  return text("its rows are not whole blocks of {}", outline.block_size.cols);
}

}  // namespace nybble::models
