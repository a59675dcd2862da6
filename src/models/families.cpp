#include "models/families.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

namespace nybble::models {
namespace {

/// Each text is a list of words with spaces between them. `Architecture` explains the fields.
struct Family {
  std::string_view types;  ///< Values of `model_type`. One that ends in * stands for all that start so.
  ExpertLayers expert_layers{};
  bool stacks_dense_experts = false;
  bool transposes_experts = false;
  bool has_conv1d = false;
  std::string_view embeddings{};
  std::string_view heads{};
  std::string_view read_directly{};
  std::string_view float32{};
};

constexpr ExpertLayers kNamedExperts = {"gate_proj", "up_proj", "down_proj"};
constexpr ExpertLayers kNumberedExperts = {"w1", "w3", "w2"};

// A type may be in several rows, and one that needs nothing special is in none. The sweep in
// tests/python/sweep compares this table with transformers' code, and names the layers that lack a row.
constexpr Family kFamilies[] = {
    // How experts and transposed layers are stored.
    {.types = "mixtral* minimax* phimoe*", .expert_layers = kNumberedExperts},
    {.types =
         "qwen2_moe* qwen3_moe* qwen3_next* qwen3_5_moe* qwen3_omni_moe* deepseek_v* glm4_moe* glm4v_moe* "
         "olmoe* ernie4_5_moe* hunyuan_v1_moe* dots1*",
     .expert_layers = kNamedExperts},
    {.types = "qwen3_vl_moe*", .expert_layers = kNamedExperts, .stacks_dense_experts = true},
    {.types = "llama4*",
     .expert_layers = kNamedExperts,
     .stacks_dense_experts = true,
     .transposes_experts = true},
    {.types = "gpt_oss* openai_privacy_filter* aria* ergo*", .transposes_experts = true},
    {.types = "gpt2 openai-gpt imagegpt decision_transformer clvp", .has_conv1d = true},

    // Layers whose weights the model's code reads.
    {.types = "mamba falcon_mamba jamba", .read_directly = "dt_proj"},
};

std::vector<std::string_view> words_of(std::string_view text) {
  std::vector<std::string_view> words;
  while (!text.empty()) {
    words.push_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(words.back().size() + 1, text.size()));
  }
  return words;
}

bool includes(const Family& family, const std::set<std::string>& types) {
  return std::ranges::any_of(words_of(family.types), [&](std::string_view word) {
    const bool is_prefix = word.ends_with('*');
    if (is_prefix) word.remove_suffix(1);
    const auto next = types.lower_bound(std::string(word));
    return next != types.end() && (is_prefix ? next->starts_with(word) : *next == word);
  });
}

/// The `model_type` of a config, and of those that it holds for the model's parts.
std::set<std::string> types_in(const nlohmann::json& config) {
  std::set<std::string> types;
  for (std::vector pending{&config}; !pending.empty();) {
    const nlohmann::json& part = *pending.back();
    pending.pop_back();
    if (!part.is_object()) continue;
    for (const auto& [key, value] : part.items()) {
      if (key == "model_type" && value.is_string()) types.insert(value.get<std::string>());
      pending.push_back(&value);
    }
  }
  return types;
}

void add(const Family& family, Architecture& to) {
  if (!family.expert_layers[0].empty()) to.expert_layers = family.expert_layers;
  to.stacks_dense_experts |= family.stacks_dense_experts;
  to.transposes_experts |= family.transposes_experts;
  to.has_conv1d |= family.has_conv1d;
  std::ranges::copy(words_of(family.embeddings), std::back_inserter(to.embeddings));
  std::ranges::copy(words_of(family.heads), std::back_inserter(to.heads));
  std::ranges::copy(words_of(family.read_directly), std::back_inserter(to.read_directly));
  std::ranges::copy(words_of(family.float32), std::back_inserter(to.float32));
}

}  // namespace

Architecture::Architecture(const nlohmann::json& config) {
  using Pointer = nlohmann::json::json_pointer;
  if (config.contains("model_type") && config["model_type"].is_string()) model_type = config["model_type"];
  for (const Pointer& size : {Pointer("/vocab_size"), Pointer("/text_config/vocab_size")}) {
    if (config.contains(size) && config[size].is_number_integer()) vocabulary = config[size];
  }
  const std::set<std::string> types = types_in(config);
  for (const Family& family : kFamilies) {
    if (includes(family, types)) add(family, *this);
  }
}

}  // namespace nybble::models
