#pragma once

// What nybble knows of particular models. A checkpoint records neither its modules' classes nor what their
// code does, so whatever names and shapes cannot tell is stated once, in the table in families.cpp.

#include <array>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace nybble::models {

/// What a model calls one expert's gate, up and down layers.
using ExpertLayers = std::array<std::string_view, 3>;

// The reasons to leave a matrix dense that both the general rules and the table give.
inline constexpr std::string_view kEmbedding = "embedding";
inline constexpr std::string_view kEmbeddingOrHead = "embedding or output head";
inline constexpr std::string_view kEncoder = "image or audio encoder";
inline constexpr std::string_view kFloat32 = "transformers keeps it in float32";
inline constexpr std::string_view kHead = "output head";
inline constexpr std::string_view kRouter = "router";
/// A layer with this reason is decoded on loading, if a checkpoint has it quantized all the same.
inline constexpr std::string_view kReadDirectly = "the model's code needs its values";

/// Matrices that stay dense although the general rules on names do not show why.
struct DenseLayers {
  std::string_view pattern;  ///< For `matches`.
  std::string_view reason;
};

/// The facts about one model, from every family that its config names. A vision-language model has several.
struct Architecture {
  std::string model_type;  ///< For a model of diffusers, its class.
  bool is_diffusers = false;
  int64_t vocabulary = 0;
  /// Whether the output head is the embedding. If the config does not say, the model's class decides.
  std::optional<bool> ties_head;

  /// Empty unless engines read its quantized experts one by one.
  ExpertLayers expert_layers;
  bool stacks_dense_experts = false;  ///< Whether engines read its unquantized experts only as stacks.
  bool transposes_experts = false;    ///< Whether its stacks are [experts, in, out].
  bool has_conv1d = false;            ///< Whether c_attn and its kin are [in, out], as in GPT-2.

  std::vector<DenseLayers> dense;

  // How plain transformers loads it.
  bool unstacks_experts = false;             ///< Whether each quantized expert keeps layers of its own.
  std::vector<std::string_view> misread_in;  ///< The formats and dialects in which loading fails.
  std::vector<std::string_view> tied_heads;  ///< Other than lm_head.
  /// Applied in order to a `ModulePath`. "a.b>c" puts c in place of the first run of the parts a and b.
  /// "^a>b" matches only at the start, "#" stands for a layer's number, and "a>b|c" makes two layers of one.
  std::vector<std::string_view> renames;

  Architecture() = default;
  explicit Architecture(const nlohmann::json& config);
};

/// Whether diffusers wrote this config.json, rather than transformers.
bool is_diffusers_config(const nlohmann::json& config);

}  // namespace nybble::models
