#include "models/roles.hpp"

#include <algorithm>
#include <optional>

#include "core/fail.hpp"
#include "os/glob.hpp"

namespace nybble::models {
namespace {

using Patterns = std::initializer_list<std::string_view>;

bool matches_any(Patterns patterns, std::string_view name) {
  return std::ranges::any_of(patterns, [&](std::string_view pattern) { return matches(pattern, name); });
}

std::string leaf_of(std::string_view name) { return parent_and_leaf(name).second; }

bool is_one_of(Patterns words, std::string_view word) { return std::ranges::count(words, word) > 0; }

bool is_gated_stack(std::string_view name) {
  return matches_any({"experts.gate_up_proj", "experts.down_proj"}, name);
}

/// As "blocks.7.attn.to_q" is, but not a numbered step such as "time_projection.1" or
/// "t_embedder.mlp.0.proj".
bool is_in_a_block(std::string_view name) {
  const std::string_view outermost = name.substr(0, name.find('.'));
  return matches("[0-9]*", parent_and_leaf(name).first) && outermost.find("emb") == std::string_view::npos &&
         outermost.find("final") == std::string_view::npos;
}

/// Ergo's checkpoints hold stacks of experts in the block itself, with no module for them.
bool is_bare_stack(std::string_view name) {
  return name.ends_with(".feed_forward.up_proj") || name.ends_with(".feed_forward.down_proj");
}

/// Whether the gated stacks under `parent` are transposed, if their shapes say. [E, H, 2I] and [E, I, H]
/// cannot be mistaken for [E, 2I, H] and [E, H, I], whatever H and I are.
std::optional<bool> transposed_by_shape(const std::string& parent, const Tensors& dense) {
  const auto up = dense.find(parent + "gate_up_proj");
  const auto down = dense.find(parent + "down_proj");
  if (up == dense.end() || down == dense.end() || up->second.shape().size() != 3) return {};
  const Shape& shape = up->second.shape();
  if (down->second.shape() == Shape{shape[0], shape[2] / 2, shape[1]}) return true;
  if (down->second.shape() == Shape{shape[0], shape[2], shape[1] / 2}) return false;
  return {};
}

}  // namespace

std::string module_of(std::string_view name) {
  constexpr std::string_view kSuffix = ".weight";
  return std::string(name.ends_with(kSuffix) ? name.substr(0, name.size() - kSuffix.size()) : name);
}

std::pair<std::string, std::string> parent_and_leaf(std::string_view name) {
  const std::string module = module_of(name);
  const size_t start = module.rfind('.') + 1;
  return {module.substr(0, start), module.substr(start)};
}

bool matches(std::string_view pattern, std::string_view name) {
  return os::matches_glob(text("*.{}.*", pattern), text(".{}.", name));
}

bool is_layer(std::string_view name, const Shape& shape) {
  if (shape.size() == 3 && is_bare_stack(name)) return true;
  if (shape.size() == 3) return is_expert(name) && !matches_any({"*bias", "*scale*", "*_packed"}, name);
  return shape.size() == 2 && (name == "weight" || name.ends_with(".weight"));
}

bool is_expert(std::string_view name) {
  return matches_any({"experts", "block_sparse_moe.*put_linear", "moe.*_proj", "mlp[12]_weight"}, name);
}

std::string_view reason_to_keep(std::string_view name, const Shape& shape, const Architecture& architecture) {
  if (!is_layer(name, shape)) return "not a linear layer";
  for (const DenseLayers& layers : architecture.dense) {
    if (matches(layers.pattern, name)) return layers.reason;
  }
  // The layers around the blocks are few, small and sensitive.
  if (architecture.is_diffusers && !is_in_a_block(name)) return "outside the model's blocks";
  const std::string leaf = leaf_of(name);
  if (matches_any({"*lm_head", "cls.predictions", "shared_head.head"}, name) ||
      is_one_of({"embed_out", "classifier", "score", "qa_outputs"}, leaf)) {
    return kHead;
  }
  if (leaf.find("emb") != std::string::npos || leaf.ends_with("relative_attention_bias") ||
      is_one_of({"wte", "wpe", "shared", "position_encoding", "codebook"}, leaf) ||
      matches_any({"embed_tokens", "*embeddings.[0-9]*"}, name)) {
    return kEmbedding;
  }
  if (shape[0] == architecture.vocabulary && !matches("[0-9]*", name)) return kEmbeddingOrHead;
  if (leaf.ends_with("norm")) return "normalization";
  if (is_one_of({"gate", "shared_expert_gate", "wg"}, leaf) || matches("router", name)) return kRouter;
  if (matches_any({"visual", "vision_tower", "vision_model", "audio_tower", "multi_modal_projector"}, name)) {
    return kEncoder;
  }
  if (matches("DenseReluDense.wo", name)) return kFloat32;
  if (matches_any({"indexer.weights_proj", "eh_proj"}, name)) return "engines take it only unquantized";
  return {};
}

Table table_of(std::string_view name, const Shape& shape, const Architecture& architecture) {
  if (shape.size() != 2 || shape[0] != architecture.vocabulary) return Table::kNone;
  const std::string_view role = reason_to_keep(name, shape, architecture);
  if (role == kHead || role == kEmbeddingOrHead) return Table::kOutputs;
  // A table of positions may have as many rows by chance.
  const bool holds_tokens =
      matches_any({"embed_tokens*", "*word_embedding*", "tok*_embed*", "wte"}, name) ||
      is_one_of({"shared", "embed", "embed_in", "embedding", "embeddings"}, leaf_of(name));
  return role == kEmbedding && holds_tokens ? Table::kInputs : Table::kNone;
}

bool shows_conv1d(const Tensors& dense) {
  return std::ranges::any_of(dense, [](const auto& entry) {
    const Shape& shape = entry.second.shape();
    return shape.size() == 2 && shape[0] > 0 && shape[1] == 3 * shape[0] && leaf_of(entry.first) == "c_attn";
  });
}

bool is_transposed(std::string_view name, const Architecture& architecture, const Tensors& dense) {
  const auto [parent, leaf] = parent_and_leaf(name);
  if (is_one_of({"c_attn", "q_attn", "c_proj", "c_fc"}, leaf)) return architecture.has_conv1d;
  if (architecture.transposes_experts)
    return is_gated_stack(name) || is_bare_stack(name) ||
           matches_any({"experts.up_proj", "experts.fc[12]"}, name);
  return is_gated_stack(name) && transposed_by_shape(parent, dense).value_or(false);
}

bool has_known_axes(std::string_view name, const Architecture& architecture, const Tensors& dense) {
  if (is_transposed(name, architecture, dense)) return true;
  if (is_gated_stack(name)) {
    return !architecture.expert_layers[0].empty() ||
           transposed_by_shape(parent_and_leaf(name).first, dense).has_value();
  }
  // Names that only stacks of [experts, out, in] bear.
  return matches_any({"input_linear", "output_linear", "mlp[12]_weight", "w13_weight", "w2_weight",
                      "moe.gate_proj.weight", "moe.up_proj.weight", "moe.down_proj.weight"},
                     name);
}

std::vector<ExpertSlice> expert_slices(std::string_view name, const Shape& shape,
                                       const Architecture& architecture) {
  const ExpertLayers& names = architecture.expert_layers;
  const auto [parent, leaf] = parent_and_leaf(name);
  if (names[0].empty() || shape.size() != 3 || !parent.ends_with("experts.")) return {};
  std::vector<std::string_view> layers;
  if (leaf == "gate_up_proj" && shape[1] % 2 == 0) layers = {names[0], names[1]};
  if (leaf == "down_proj") layers = {names[2]};
  std::vector<ExpertSlice> slices;
  for (int64_t expert = 0; expert < shape[0] && !layers.empty(); ++expert) {
    const int64_t rows = shape[1] / std::ssize(layers);
    for (size_t i = 0; i < layers.size(); ++i) {
      slices.push_back(
          {text("{}{}.{}.weight", parent, expert, layers[i]), expert, static_cast<int64_t>(i) * rows, rows});
    }
  }
  return slices;
}

std::string required_stack(std::string_view name, const Architecture& architecture) {
  constexpr std::string_view kExperts = ".experts.";
  if (!architecture.stacks_dense_experts || !matches("experts.[0-9]*.*_proj.weight", name)) return {};
  const size_t at = name.rfind(kExperts);
  if (at == std::string_view::npos) return {};
  return text("{}{}", name.substr(0, at + kExperts.size()),
              leaf_of(name) == "down_proj" ? "down_proj" : "gate_up_proj");
}

}  // namespace nybble::models
