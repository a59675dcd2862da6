#pragma once

// What the user asks of `quantize`, and what that means for a model's embeddings and heads.

#include "checkpoint/model.hpp"
#include "nybble/ops.hpp"

namespace nybble::checkpoint {

/// What `quantize` wants calibrated.
struct CalibrationOrder {
  fs::path source;
  /// A safetensors file to write. Each part of a weight is named as in "0.q_proj.weight.codes", and its
  /// activations' global scale, if that is wanted, as a part called "input_scale".
  fs::path result;
  ByName<Format> layers;  ///< By the names of the source's tensors.
  std::map<Format, QuantizeOptions> options;
  DType scale_dtype = DType::kBFloat16;  ///< Of integer formats.
};

struct Recipe {
  Format format = Format::kNvfp4;
  /// The block size, the scale rule, symmetry and double quantization. Other formats get their defaults.
  QuantizeOptions options;
  std::vector<models::FormatRule> rules;
  std::optional<Format> embeddings;
  std::optional<Format> head;
  const Dialect* dialect = nullptr;     ///< Null: the usual one.
  std::vector<std::string> skip;        ///< Patterns for `matches`.
  std::vector<std::string> components;  ///< Of a pipeline. Empty: its denoisers.
  Device device;
  std::function<void(const CalibrationOrder&)> calibrate;  ///< If set, it rounds the 4-bit layers.
  bool activation_scales = false;                          ///< Whether it records those for nvfp4 layers.
  Activations activations = Activations::kExact;  ///< What the config tells engines to round them to.
};

/// `source` itself, or the folders of the chosen components.
std::vector<fs::path> models_to_quantize(const fs::path& source, const Recipe& recipe);

/// Throws if a pattern or an option finds nothing in any of the models.
void check_recipe(const Recipe& recipe, std::span<const Model> models);

/// The embeddings and heads that the recipe packs.
struct Tables {
  ByName<Format> formats;
  std::set<std::string> dropped;  ///< Heads that only repeat the embedding that the config ties them to.
};

Tables tables_to_pack(const Model& model, const Recipe& recipe);

}  // namespace nybble::checkpoint
