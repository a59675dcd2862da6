#pragma once

// A pipeline of diffusers: model_index.json, and a folder for each of the models, tokenizers and schedulers
// that it lists.

#include "checkpoint/files/folder.hpp"

namespace nybble::checkpoint {

/// The names of its components' folders. None if `path` is no pipeline.
std::vector<std::string> components_of(const fs::path& path);

/// Those that hold a transformer or a U-Net, which is most of a pipeline's size and time.
std::vector<std::string> denoisers_of(const fs::path& pipeline);

/// Those whose config says that they are quantized.
std::vector<std::string> quantized_components_of(const fs::path& pipeline);

}  // namespace nybble::checkpoint
