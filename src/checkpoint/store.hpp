#pragma once

// From layers to the tensors and the config of one dialect. The command and `save_pretrained` both come here.

#include "checkpoint/dialect.hpp"
#include "checkpoint/roles.hpp"
#include "nybble/checkpoint.hpp"

namespace nybble::checkpoint {

/// Throws if the dialect has no place for this parameter, whatever its format.
void check_holds(const Dialect& dialect, const std::string& name, const Shape& shape,
                 const Architecture& architecture);

/// `layer`, or a layer for each expert if the dialect's readers want them so. Throws if it cannot hold them.
std::vector<Layer> layers_to_store(const Layer& layer, const Dialect& dialect,
                                   const Architecture& architecture);

/// The quantization config of a model with these layers and these other tensors.
nlohmann::json quantization_config(const Dialect& dialect, std::span<const Layer> layers,
                                   const Tensors& dense, const Architecture& architecture);

/// What `old_config` says of the KV cache, as entries for a new config of `dialect`. Only its own can be
/// carried.
nlohmann::json cache_settings(const nlohmann::json& old_config, const Dialect& dialect);

struct StoredModel {
  Tensors tensors;
  std::string quantization_config;  ///< JSON.
  std::vector<std::string> notes;   ///< For the user: see `reader_notes`.
};

/// What a model in memory has to say of its activations.
struct ModelInputs {
  /// The layers of the checkpoint that it came from. Of their weights only the format counts, and whether
  /// the global scale divides.
  ByName<Layer> loaded;
  Activations requested = Activations::kExact;  ///< For the layers that are not among those.
};

/// The inverse of `load`, for CPU tensors with at least one quantized layer. `config` is the text of the
/// model's config.json. An empty `dialect` means the usual one for the format.
StoredModel store_model(const Checkpoint& model, std::string_view config, std::string_view dialect = {},
                        const ModelInputs& inputs = {});

}  // namespace nybble::checkpoint
