#include "checkpoint/files/folder.hpp"

#include <algorithm>
#include <set>

namespace nybble::checkpoint {
namespace {

/// True of a broken link too, so that opening it reports the fault.
bool is_present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

bool is_hidden(const fs::path& path) { return path.filename().native().starts_with('.'); }

bool holds_weights(const fs::path& file) {
  constexpr auto kExtensions =
      std::to_array<std::string_view>({".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5",
                                       ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite", ".mlmodel"});
  return file.native().ends_with(".index.json") ||
         std::ranges::count(kExtensions, file.extension().native()) > 0;
}

std::set<fs::path> visible_entries(const fs::path& folder) {
  std::set<fs::path> entries;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (!is_hidden(entry.path())) entries.insert(entry.path());
  }
  if (error) fail_in(folder, "cannot list it: {}", error.message());
  return entries;
}

void add_shard(ModelFiles& model, const fs::path& file) {
  Safetensors shard = read_safetensors(file);
  for (const auto& [name, tensor] : shard.tensors) {
    if (!model.shard_of.emplace(name, model.shards.size()).second) {
      fail_in(file, "tensor {:?} is also in {:?}", name, model.file_of(name).filename().native());
    }
  }
  model.shards.push_back(file);
  model.contents.tensors.merge(shard.tensors);
  model.contents.metadata.merge(shard.metadata);
  model.contents.sub_byte.merge(shard.sub_byte);
}

/// Judges the name and not its target, since in the Hugging Face cache every file is a link out of its
/// folder.
bool stays_in_folder(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

void add_indexed_shards(ModelFiles& model, const fs::path& index_file) {
  const Json index = read_json(index_file);
  const Json& weight_map = member(index, "weight_map");
  if (!weight_map.is_object() || weight_map.empty())
    fail_in(index_file, "it has no \"weight_map\" of tensors");
  std::set<fs::path> opened;
  for (const auto& [tensor, shard] : weight_map.get_ref<const Json::object_t&>()) {
    if (!stays_in_folder(string_of(shard))) {
      fail_in(index_file, "it puts tensor {:?} in {}, which is not a file inside the model's folder", tensor,
              excerpt(shard));
    }
    const fs::path file = model.path / string_of(shard);
    if (opened.insert(file).second) {
      if (!is_present(file)) fail_in(file, "this shard is missing; the index puts tensor {:?} in it", tensor);
      add_shard(model, file);
    }
    if (!model.shard_of.contains(tensor))
      fail_in(file, "the index puts tensor {:?} here, but it is absent", tensor);
  }
}

/// A folder whose weights have another name than transformers gives them.
void add_other_weights(ModelFiles& model) {
  std::vector<fs::path> indexes;
  std::vector<fs::path> files;
  for (const fs::path& entry : visible_entries(model.path)) {
    if (entry.native().ends_with(".safetensors.index.json")) indexes.push_back(entry);
    if (entry.extension() == ".safetensors") files.push_back(entry);
  }
  if (indexes.size() == 1) return add_indexed_shards(model, indexes[0]);
  if (files.empty()) {
    fail_in(model.path, "it holds no .safetensors file; save pickled or other weights as safetensors first");
  }
  const std::string name = files[0].filename();
  if (files.size() > 1 ||
      (name.find("-of-0") != std::string::npos && !name.ends_with("-of-00001.safetensors"))) {
    fail_in(model.path, "it holds shards such as {:?}, but {} is missing", name, kIndexFile);
  }
  add_shard(model, files[0]);
}

void read_configs(ModelFiles& model, const fs::path& folder) {
  if (is_present(folder / kConfigFile)) model.config = read_json(folder / kConfigFile);
  model.quantization = take_quantization(model.config);
  if (!model.quantization.is_null() && !model.quantization.is_object()) {
    fail_in(folder / kConfigFile, "its quantization_config is {}, not an object",
            excerpt(model.quantization));
  }
  const bool may_be_modelopt = model.quantization.is_null() ||
                               string_of(member(model.quantization, "quant_method")).starts_with("modelopt");
  if (!may_be_modelopt || !is_present(folder / kModelOptConfigFile)) return;
  const Json older = read_json(folder / kModelOptConfigFile);
  const Json& fields = member(older, "quantization").is_object() ? member(older, "quantization") : older;
  if (model.quantization.is_null()) {
    model.quantization = fields;
    model.quantization["quant_method"] = "modelopt";
  } else if (const Json& cache = member(fields, "kv_cache_quant_algo"); !cache.is_null()) {
    model.quantization["kv_cache_quant_algo"] = cache;
  }
}

/// Adds `entry`, or every file below it. False if any is unwanted.
bool list_plain_files(const fs::path& entry, std::vector<fs::path>& files) {
  if (fs::is_directory(fs::symlink_status(entry))) {
    return std::ranges::all_of(visible_entries(entry),
                               [&](const fs::path& child) { return list_plain_files(child, files); });
  }
  files.push_back(entry);
  std::error_code ignored;
  return fs::is_regular_file(entry, ignored) && !holds_weights(entry);
}

}  // namespace

const fs::path& ModelFiles::file_of(std::string_view tensor) const {
  const auto found = shard_of.find(tensor);
  return found == shard_of.end() ? path : shards[found->second];
}

Json take_quantization(Json& config) {
  Json quantization;
  const auto take_from = [&](Json& object) {
    for (const char* key : {"compression_config", "quantization_config"}) {
      if (!member(object, key).is_null()) quantization = member(object, key);
      object.erase(key);
    }
  };
  if (member(config, "text_config").is_object()) take_from(config["text_config"]);
  take_from(config);
  return quantization;
}

ModelFiles open_model(const fs::path& path) {
  ModelFiles model{.path = path};
  if (!is_present(path)) {
    fail_in(path, "there is no such folder or file; a model on a hub must be downloaded first");
  }
  if (std::error_code ignored; !fs::is_directory(path, ignored)) {
    add_shard(model, path);
    if (path.filename() == kWeightsFile) read_configs(model, path.parent_path());
    return model;
  }
  read_configs(model, path);
  // In the order that transformers looks.
  if (is_present(path / kWeightsFile)) {
    add_shard(model, path / kWeightsFile);
  } else if (is_present(path / kIndexFile)) {
    add_indexed_shards(model, path / kIndexFile);
  } else {
    add_other_weights(model);
  }
  return model;
}

SideFiles side_files(const ModelFiles& model) {
  SideFiles sides;
  if (!fs::is_directory(model.path)) return sides;
  std::set<fs::path> read(model.shards.begin(), model.shards.end());
  for (const char* name : {kConfigFile, kModelOptConfigFile, kIndexFile}) read.insert(model.path / name);
  for (const fs::path& entry : visible_entries(model.path)) {
    if (read.contains(entry)) continue;
    std::vector<fs::path> files;
    if (!list_plain_files(entry, files)) {
      sides.unwanted.push_back(entry.filename());
      continue;
    }
    for (const fs::path& file : files) sides.wanted.push_back(file.lexically_relative(model.path));
  }
  return sides;
}

}  // namespace nybble::checkpoint
