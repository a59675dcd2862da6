#pragma once

// A model as Hugging Face lays it out: config.json, one safetensors file or several with an index, and side
// files such as the tokenizer's.

#include "checkpoint/files/json.hpp"
#include "checkpoint/files/safetensors.hpp"

namespace nybble::checkpoint {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kModelOptConfigFile = "hf_quant_config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";
inline constexpr const char* kIndexFile = "model.safetensors.index.json";

struct ModelFiles {
  fs::path path;                 ///< The folder, or a lone safetensors file.
  Json config = Json::object();  ///< Without the quantization config.
  Json quantization;             ///< Null if there is none.
  Safetensors contents;          ///< Of all shards.
  std::vector<fs::path> shards;
  ByName<size_t> shard_of;

  /// The shard that holds `tensor`, or `path` if none does.
  [[nodiscard]] const fs::path& file_of(std::string_view tensor) const;
};

ModelFiles open_model(const fs::path& path);

/// Removes the quantization config from a model's config and returns it, or null.
Json take_quantization(Json& config);

/// What lies in a model's folder beside the files that `open_model` read, relative to it. Hidden files are in
/// neither list.
struct SideFiles {
  std::vector<fs::path> wanted;
  std::vector<fs::path> unwanted;  ///< Other weights, folders that hold any, and whatever is not a file.
};

SideFiles side_files(const ModelFiles& model);

}  // namespace nybble::checkpoint
