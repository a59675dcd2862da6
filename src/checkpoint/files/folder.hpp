#pragma once

// A model as Hugging Face lays it out: config.json, one safetensors file or several with an index, and side
// files such as the tokenizer's.

#include <array>

#include "checkpoint/files/json.hpp"
#include "checkpoint/files/safetensors.hpp"

namespace nybble::checkpoint {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kPipelineFile = "model_index.json";
inline constexpr const char* kModelOptConfigFile = "hf_quant_config.json";
inline constexpr const char* kGptqConfigFile = "quantize_config.json";
/// Where GPTQ, AWQ and auto-round repeat their config, or kept it before config.json had a place for it.
inline constexpr std::array kQweightConfigFiles = {kGptqConfigFile, "quant_config.json",
                                                   "quantization_config.json"};
inline constexpr const char* kAdapterFile = "adapter_model.safetensors";

/// What a library calls the files of a model's weights.
struct WeightNames {
  std::string_view stem;

  [[nodiscard]] std::string single() const { return text("{}.safetensors", stem); }
  [[nodiscard]] std::string index() const { return single() + ".index.json"; }
  /// `number` counts from 1.
  [[nodiscard]] std::string shard(size_t number, size_t count) const;
  /// Whether `name` is `single()` or a shard's.
  [[nodiscard]] bool holds_tensors(const fs::path& name) const;
};

inline constexpr WeightNames kTransformersNames = {"model"};
inline constexpr WeightNames kDiffusersNames = {"diffusion_pytorch_model"};
inline constexpr std::array kWeightNames = {kTransformersNames, kDiffusersNames};

/// The files in `folder` that have these names or are in their index, relative to it.
std::set<fs::path> weight_files(const fs::path& folder, const WeightNames& names);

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
  Watch watch;                                        ///< Of every file above.
  os::Mapping::Mode mode = os::Mapping::Mode::kRead;  ///< How the shards are mapped.

  /// Those that the config's library looks for.
  [[nodiscard]] const WeightNames& weight_names() const;

  /// The shard that holds `tensor`, or `path` if none does.
  [[nodiscard]] const fs::path& file_of(std::string_view tensor) const;
};

/// Its tensors are views of mapped files, which change if the files do: check `watch` after using them.
ModelFiles open_model(const fs::path& path, os::Mapping::Mode mode = os::Mapping::Mode::kRead);

/// Gives each tensor memory of its own, which no later change to the files can reach.
ModelFiles read_into_memory(ModelFiles files);

/// Removes the quantization config from a model's config and returns it, or null.
Json take_quantization(Json& config);

}  // namespace nybble::checkpoint
