#include "checkpoint/files/replacing.hpp"

#include <algorithm>

#include "checkpoint/files/privacy.hpp"
#include "checkpoint/files/side_files.hpp"
#include "os/glob.hpp"

namespace nybble::checkpoint {
namespace {

[[noreturn]] void refuse_changing(const fs::path& place, const ModelFiles& source) {
  fail_in(place, "writing here would change the source, {:?}; choose a folder apart from it",
          source.path.string());
}

/// Every file, folder and link that can be reached from the source, whether the model uses it or not.
std::set<os::FileId> reach_of(const ModelFiles& source) {
  std::set<os::FileId> reached;
  std::vector<fs::path> pending = source.watch.paths();
  pending.push_back(source.path);
  while (!pending.empty()) {
    const fs::path path = std::move(pending.back());
    pending.pop_back();
    const std::optional<os::FileId> id = os::id_of(path);
    if (!id || !reached.insert(*id).second) continue;
    std::error_code ignored;  // What cannot be listed or followed is out of reach.
    if (fs::is_symlink(path, ignored)) {
      pending.push_back(fs::canonical(fs::absolute(path).parent_path(), ignored) /
                        fs::read_symlink(path, ignored));
      continue;
    }
    for (const fs::directory_entry& entry : fs::directory_iterator(path, ignored))
      pending.push_back(entry.path());
  }
  return reached;
}

std::set<fs::path> old_model_files(const fs::path& folder) {
  const SideFiles sides = side_files(folder);
  // With the shards that earlier saves left behind.
  std::set<fs::path> files = sides.component_weights;
  for (const WeightNames& names : kWeightNames) {
    if (files.empty()) files = weight_files(folder, names);
  }
  if (files.empty())
    fail_in(folder, "it holds no model, and --force replaces nothing else; name a new folder");
  for (const char* config : {kConfigFile, kModelOptConfigFile}) {
    if (is_present(folder / config)) files.insert(config);
  }
  for (const char* config : kQweightConfigFiles) {
    if (is_qweight_config(folder / config)) files.insert(config);
  }
  for (const fs::path& file : sides.files) {
    // An adapter is somebody's training. A document goes only if the new model brings its own.
    if (!is_adapter(file) && !is_document(file)) files.insert(file);
  }
  return files;
}

/// Throws unless `file` and the folders that lead to it are plain parts of the destination.
void check_way_to(const fs::path& destination, const fs::path& file) {
  fs::path place = destination;
  for (const fs::path& part : file) {
    place /= part;
    if (!is_present(place)) return;
    if (os::is_mount_point(place))
      fail_in(place, "it is a mount, which --force leaves alone; name a new folder");
    const bool must_be_folder = place != destination / file;
    if (fs::is_directory(fs::symlink_status(place)) != must_be_folder) {
      fail_in(place, "a model needs a plain {} of this name; move it away, or name a new folder",
              must_be_folder ? "folder" : "file");
    }
  }
}

/// Whether a library or an engine that loads a folder's weights might take this file too.
bool is_read_with_weights(const fs::path& file, const fs::path& incoming) {
  const std::string name = file.filename();
  const bool is_in_a_model =
      !file.has_parent_path() ||
      (is_present(incoming / kPipelineFile) && is_present(incoming / file.parent_path() / kConfigFile));
  return is_in_a_model && !name.starts_with('.') &&
         (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json") || is_adapter(file) ||
          os::matches_glob("*pytorch_model*.bin", name));
}

}  // namespace

void check_apart(const fs::path& folder, const ModelFiles& source) {
  const std::optional<os::FileId> source_id = os::id_of(fs::canonical(source.path));
  if (source_id && ids_up_from(folder).contains(*source_id)) refuse_changing(folder, source);
  const std::optional<os::FileId> id = os::id_of(folder);
  if (!id) return;
  std::vector<fs::path> inputs = source.watch.paths();
  inputs.push_back(source.path);
  for (const fs::path& input : inputs) {
    if (ids_up_from(fs::weakly_canonical(fs::absolute(input))).contains(*id)) refuse_changing(folder, source);
  }
}

Replacement plan_replacement(const fs::path& destination, const fs::path& incoming,
                             const ModelFiles& source) {
  if (!fs::is_directory(destination)) {
    fail_in(destination, "it is a file, and --force replaces only a model's folder; name a new folder");
  }
  const std::set<os::FileId> reached = reach_of(source);
  Replacement plan{.replaced = old_model_files(destination)};
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(incoming)) {
    if (entry.is_directory()) continue;
    const fs::path file = entry.path().lexically_relative(incoming);
    check_way_to(destination, file);
    if (!is_present(destination / file) || plan.replaced.contains(file)) continue;
    // Nothing is lost with a broken link, or with a file that the new model brings along unchanged.
    if (!is_document(file) && fs::exists(destination / file) &&
        !have_same_bytes(entry.path(), destination / file)) {
      fail_in(destination / file,
              "--force replaces only the old model's own files, but the new model has another file of this "
              "name; move it away, or name a new folder");
    }
    plan.replaced.insert(file);
  }
  for (const fs::path& file : plan.replaced) {
    check_way_to(destination, file);
    if (reached.contains(os::id_of(destination / file).value_or(os::FileId{})))
      refuse_changing(destination / file, source);
  }
  plan.kept = other_entries(destination, plan.replaced);
  for (const fs::path& file : plan.kept) {
    if (!is_read_with_weights(file, incoming)) continue;
    fail_in(
        destination / file,
        "--force does not delete it, and loaders could mix it with the new model; move it away, or name a "
        "new folder");
  }
  return plan;
}

}  // namespace nybble::checkpoint
