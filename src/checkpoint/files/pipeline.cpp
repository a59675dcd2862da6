#include "checkpoint/files/pipeline.hpp"

namespace nybble::checkpoint {

std::vector<std::string> components_of(const fs::path& path) {
  if (!os::is_file(path / kPipelineFile)) return {};
  for (const WeightNames& names : kWeightNames) {
    if (is_present(path / kConfigFile) && !weight_files(path, names).empty()) return {};
  }
  const Json index = read_json(path / kPipelineFile);
  std::vector<std::string> components;
  // A component's entry is its library and its class, which are null if the pipeline does without it.
  for (const auto& [name, entry] : index.items()) {
    const fs::path folder = to_path(name);
    const bool is_plain_name = !name.starts_with('.') && !folder.has_parent_path();
    if (entry.is_array() && !entry.empty() && entry.front().is_string() && is_plain_name &&
        stays_in_folder(folder) && os::is_folder(path / folder)) {
      components.push_back(name);
    }
  }
  return components;
}

std::vector<std::string> denoisers_of(const fs::path& pipeline) {
  std::vector<std::string> components = components_of(pipeline);
  std::erase_if(components, [](const std::string& name) {
    return name.find("transformer") == std::string::npos && name.find("unet") == std::string::npos;
  });
  return components;
}

std::vector<std::string> quantized_components_of(const fs::path& pipeline) {
  std::vector<std::string> components = components_of(pipeline);
  std::erase_if(components, [&](const std::string& name) {
    const fs::path file = pipeline / to_path(name) / kConfigFile;
    Json config = is_present(file) ? read_json(file) : Json::object();
    return take_quantization(config).is_null();
  });
  return components;
}

}  // namespace nybble::checkpoint
