#pragma once

// What transformers calls a layer once it has loaded it. A quantization config must use these names, and for
// many families they are not the checkpoint's.

#include <string>
#include <vector>

#include "models/families.hpp"

namespace nybble::models {

/// The parts of a module's name, without "model" and "language_model". Readers add, drop and reorder those
/// two according to the class that they load.
using ModulePath = std::vector<std::string>;

ModulePath path_of(std::string_view module);

/// Whether a part of a name counts layers or experts.
bool is_index(std::string_view part);

/// The module's path after loading, or several if transformers cuts it into several layers.
std::vector<ModulePath> loaded_paths(std::string_view module, const Architecture& architecture);

/// Output heads that have no tensor of their own when they are tied to the embedding.
std::vector<std::string> tied_heads(const Architecture& architecture);

}  // namespace nybble::models
