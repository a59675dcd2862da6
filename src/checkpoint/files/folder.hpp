#pragma once

// A model as Hugging Face lays it out: config.json, one safetensors file or several with an index, and side
// files such as the tokenizer's.

#include <array>

#include "checkpoint/files/json.hpp"
#include "checkpoint/files/safetensors.hpp"

namespace nybble::checkpoint {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kModelOptConfigFile = "hf_quant_config.json";
inline constexpr const char* kGptqConfigFile = "quantize_config.json";
/// Where GPTQ, AWQ and auto-round repeat their config, or kept it before config.json had a place for it.
inline constexpr std::array kQweightConfigFiles = {kGptqConfigFile, "quant_config.json",
                                                   "quantization_config.json"};
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

/// Whether a file has a name that transformers gives weights: `kWeightsFile`, or that of a numbered shard.
bool is_weights_name(const fs::path& name);

/// Whether one of `kQweightConfigFiles` is there, and is such a config. Other files have the same names.
bool is_qweight_config(const fs::path& file);

struct ModelFiles {
  fs::path path;                 ///< The folder, or a lone safetensors file.
  fs::path config_file;          ///< Empty if there is none.
  Json config = Json::object();  ///< Without the quantization config.
  Json quantization;             ///< Null if there is none.
  Safetensors contents;          ///< Of all shards.
  std::vector<fs::path> shards;
  ByName<size_t> shard_of;
  Watch watch;  ///< Of every file above.

  /// The shard that holds `tensor`, or `path` if none does.
  [[nodiscard]] const fs::path& file_of(std::string_view tensor) const;
};

/// Its tensors are views of mapped files, which change if the files do: check `watch` after using them.
ModelFiles open_model(const fs::path& path);

/// Gives each tensor memory of its own, which no later change to the files can reach.
ModelFiles read_into_memory(ModelFiles files);

/// The files that a folder's index names, relative to the folder. None if it has no index that can be read.
std::set<fs::path> shards_in_index(const fs::path& folder);

/// Removes the quantization config from a model's config and returns it, or null.
Json take_quantization(Json& config);

}  // namespace nybble::checkpoint
