#include "checkpoint/files/folder.hpp"

#include <algorithm>
#include <set>

#include "models/families.hpp"
#include "os/glob.hpp"

namespace nybble::checkpoint {
namespace {

Json read_watched(ModelFiles& model, const fs::path& file) {
  model.watch.add(file);
  return read_json(file);
}

void add_shard(ModelFiles& model, const fs::path& file) {
  model.watch.add(file);
  Safetensors shard = read_safetensors(file, model.mode);
  for (const auto& [name, tensor] : shard.tensors) {
    if (!model.shard_of.emplace(name, model.shards.size()).second) {
      fail_in(file, "tensor {:?} is also in {:?}", name, to_text(model.file_of(name).filename()));
    }
  }
  model.shards.push_back(file);
  model.contents.tensors.merge(shard.tensors);
  model.contents.metadata.merge(shard.metadata);
  model.contents.sub_byte.merge(shard.sub_byte);
}

void add_indexed_shards(ModelFiles& model, const fs::path& index_file) {
  const Json index = read_watched(model, index_file);
  const Json& weight_map = member(index, "weight_map");
  if (!weight_map.is_object() || weight_map.empty())
    fail_in(index_file, "it has no \"weight_map\" of tensors");
  std::set<fs::path> opened;
  for (const auto& [tensor, shard] : weight_map.get_ref<const Json::object_t&>()) {
    const fs::path name = to_path(string_of(shard));
    if (!stays_in_folder(name)) {
      fail_in(index_file, "it puts tensor {:?} in {}, which is not a file inside the model's folder", tensor,
              excerpt(shard));
    }
    const fs::path file = model.path / name.lexically_normal();
    if (opened.insert(file).second) {
      if (!is_present(file)) fail_in(file, "this shard is missing; the index puts tensor {:?} in it", tensor);
      add_shard(model, file);
    }
    if (!model.shard_of.contains(tensor))
      fail_in(file, "the index puts tensor {:?} here, but it is absent", tensor);
  }
}

/// The files that an index names, relative to its folder. None if it cannot be read.
std::set<fs::path> shards_in_index(const fs::path& file) {
  std::set<fs::path> shards;
  try {
    const Json index = is_present(file) ? read_json(file) : Json();
    for (const Json& shard : member(index, "weight_map")) {
      const fs::path name = to_path(string_of(shard));
      if (stays_in_folder(name)) shards.insert(name.lexically_normal());
    }
  } catch (const Error&) {
    return {};
  }
  return shards;
}

/// A folder whose weights have another name than their library gives them.
void add_other_weights(ModelFiles& model) {
  std::vector<fs::path> indexes;
  std::vector<fs::path> files;
  for (const fs::path& name : os::entries_of(model.path)) {
    if (to_text(name).starts_with('.')) continue;
    if (to_text(name).ends_with(".safetensors.index.json")) indexes.push_back(model.path / name);
    if (name.extension() == ".safetensors") files.push_back(model.path / name);
  }
  if (files.size() > 1) std::erase(files, model.path / kAdapterFile);
  if (indexes.size() == 1) return add_indexed_shards(model, indexes[0]);
  if (files.size() != 1 && is_present(model.path / kPipelineFile))
    fail_in(model.path,
            "it is a pipeline of several models; give the folder of one, such as its transformer");
  if (files.empty()) {
    fail_in(model.path, "it holds no .safetensors file; save pickled or other weights as safetensors first");
  }
  const std::string name = to_text(files[0].filename());
  if (files.size() > 1 ||
      (name.find("-of-0") != std::string::npos && !name.ends_with("-of-00001.safetensors"))) {
    fail_in(model.path, "it holds shards such as {:?}, but {} is missing", name,
            model.weight_names().index());
  }
  add_shard(model, files[0]);
}

void read_configs(ModelFiles& model, const fs::path& folder) {
  if (is_present(folder / kConfigFile)) {
    model.config_file = folder / kConfigFile;
    model.config = read_watched(model, model.config_file);
  }
  model.quantization = take_quantization(model.config);
  if (!model.quantization.is_null() && !model.quantization.is_object()) {
    fail_in(folder / kConfigFile, "its quantization_config is {}, not an object",
            excerpt(model.quantization));
  }
  const bool may_be_modelopt = model.quantization.is_null() ||
                               string_of(member(model.quantization, "quant_method")).starts_with("modelopt");
  if (!may_be_modelopt || !is_present(folder / kModelOptConfigFile)) return;
  const Json older = read_watched(model, folder / kModelOptConfigFile);
  const Json& fields = member(older, "quantization").is_object() ? member(older, "quantization") : older;
  if (model.quantization.is_null()) {
    model.quantization = fields;
    model.quantization["quant_method"] = "modelopt";
  } else if (const Json& cache = member(fields, "kv_cache_quant_algo"); !cache.is_null()) {
    model.quantization["kv_cache_quant_algo"] = cache;
  }
}

/// Completes the quantization config from the files of GPTQ, AWQ and auto-round. Other libraries use the same
/// names, so these count only beside such weights.
void read_qweight_configs(ModelFiles& model, const fs::path& folder) {
  const auto is_qweight = [](const auto& entry) { return entry.first.ends_with(".qweight"); };
  if (std::ranges::none_of(model.contents.tensors, is_qweight)) return;
  const auto format_in = [](const Json& config) {
    return member(config, config.contains("checkpoint_format") ? "checkpoint_format" : "format");
  };
  for (const char* name : kQweightConfigFiles) {
    if (!is_present(folder / name)) continue;
    Json fields = read_watched(model, folder / name);
    if (!fields.contains("quant_method")) {
      const bool is_awq = fields.contains("w_bit") || fields.contains("zero_point");
      fields["quant_method"] = fields.value("method", Json(is_awq ? "awq" : "gptq"));
    }
    const Json method = member(model.quantization, "quant_method");
    if (!method.is_null() && method != fields["quant_method"]) continue;
    // Some readers prefer one file and some the other, and the wrong version gives wrong weights.
    if (const Json format = format_in(model.quantization);
        !format.is_null() && !format_in(fields).is_null() && format != format_in(fields)) {
      fail_in(folder / name, "it names the format {}, but {} names {}; correct the one that is wrong",
              excerpt(format_in(fields)), kConfigFile, excerpt(format));
    }
    for (const auto& [key, value] : fields.items()) {
      if (member(model.quantization, key).is_null()) model.quantization[key] = value;
    }
  }
}

/// The file that config.json names in `transformers_weights`, which transformers takes before any other.
void add_named_weights(ModelFiles& model, const Json& name) {
  const std::string given = string_of(name);
  const fs::path file = to_path(given);
  if (stays_in_folder(file) && given.ends_with(".safetensors")) return add_shard(model, model.path / file);
  if (stays_in_folder(file) && given.ends_with(".safetensors.index.json")) {
    return add_indexed_shards(model, model.path / file);
  }
  fail_in(model.path / kConfigFile,
          "its transformers_weights is {}, not a safetensors file or index in its folder", excerpt(name));
}

/// Saving in shards over a single file leaves both. transformers then loads the single one, which is stale.
void check_no_other_save(const ModelFiles& single) {
  const WeightNames& names = single.weight_names();
  const std::set<fs::path> shards = shards_in_index(single.path / names.index());
  if (shards.empty() || shards.contains(names.single()) ||
      !std::ranges::all_of(shards, [&](const fs::path& shard) { return is_present(single.path / shard); })) {
    return;
  }
  ModelFiles sharded{.path = single.path};
  add_indexed_shards(sharded, single.path / names.index());
  const auto is_same = [](const auto& one, const auto& other) {
    return one.first == other.first && are_same_tensor(one.second, other.second);
  };
  if (std::ranges::equal(single.contents.tensors, sharded.contents.tensors, is_same)) return;
  fail_in(single.path,
          "it holds two different models, {} and the shards of {}; delete the one that is out of date",
          names.single(), names.index());
}

}  // namespace

std::string WeightNames::shard(size_t number, size_t count) const {
  return text("{}-{:05}-of-{:05}.safetensors", stem, number, count);
}

bool WeightNames::holds_tensors(const fs::path& name) const {
  return name == single() ||
         os::matches_glob(text("{0}-{1}-of-{1}.safetensors", stem, "[0-9][0-9][0-9][0-9][0-9]"),
                          to_text(name));
}

std::set<fs::path> weight_files(const fs::path& folder, const WeightNames& names) {
  std::set<fs::path> files;
  for (const fs::path& name : os::entries_of(folder)) {
    if (names.holds_tensors(name)) files.insert(name);
  }
  for (const fs::path& shard : shards_in_index(folder / names.index())) {
    if (shard.extension() == ".safetensors" && is_present(folder / shard)) files.insert(shard);
  }
  // An index alone is no model.
  if (!files.empty() && is_present(folder / names.index())) files.insert(names.index());
  return files;
}

const WeightNames& ModelFiles::weight_names() const {
  return models::is_diffusers_config(config) ? kDiffusersNames : kTransformersNames;
}

bool is_qweight_config(const fs::path& file) {
  try {
    const Json fields = is_present(file) ? read_json(file) : Json();
    return fields.contains("bits") || fields.contains("w_bit");
  } catch (const Error&) {
    return false;
  }
}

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

ModelFiles open_model(const fs::path& path, os::Mapping::Mode mode) {
  ModelFiles model{.path = path, .mode = mode};
  if (!is_present(path)) {
    fail_in(path,
            "there is no such folder or file; a model on a hub must be downloaded first, unless the command "
            "is given it as OWNER/NAME");
  }
  if (!os::is_folder(path)) {
    add_shard(model, path);
    const fs::path name = listed_name(path);
    const auto is_usual = [&](const WeightNames& names) { return names.holds_tensors(name); };
    if (std::ranges::none_of(kWeightNames, is_usual)) return model;
    read_configs(model, path.parent_path());
    read_qweight_configs(model, path.parent_path());
    return model;
  }
  read_configs(model, path);
  const WeightNames& names = model.weight_names();
  // In the order that transformers looks.
  if (const Json name = member(model.config, "transformers_weights"); !name.is_null()) {
    add_named_weights(model, name);
    model.config.erase("transformers_weights");  // Output has the usual names.
  } else if (is_present(path / names.single())) {
    add_shard(model, path / names.single());
    check_no_other_save(model);
  } else if (is_present(path / names.index())) {
    add_indexed_shards(model, path / names.index());
  } else {
    add_other_weights(model);
  }
  read_qweight_configs(model, path);
  return model;
}

ModelFiles read_into_memory(ModelFiles files) {
  std::optional<os::File> shard;
  for (auto& [name, tensor] : files.contents.tensors) {
    if (!shard || shard->path() != files.file_of(name))
      shard.emplace(files.file_of(name), os::File::Mode::kRead);
    tensor = read_copy(*shard, tensor);
  }
  files.watch.check();
  return files;
}

}  // namespace nybble::checkpoint
