#include "checkpoint/files/replacing.hpp"

#include <algorithm>
#include <cctype>

#include "checkpoint/files/privacy.hpp"
#include "checkpoint/files/side_files.hpp"
#include "os/glob.hpp"

namespace nybble::checkpoint {
namespace {

[[noreturn]] void refuse_changing(const fs::path& place, const ModelFiles& source) {
  fail_in(place, "writing here would change the source, {:?}; choose a folder apart from it",
          to_text(source.path));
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
    try {
      if (os::kind_of(path) == os::Kind::kLink) {
        pending.push_back(folder_of(path) / os::link_target(path));
      } else if (os::is_folder(path)) {
        for (const fs::path& name : os::entries_of(path)) pending.push_back(path / name);
      }
      // NOLINTNEXTLINE(bugprone-empty-catch): what cannot be listed or followed is out of reach.
    } catch (const Error&) {
    }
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
  return Spelling(folder).of(files);
}

/// Relative to `root`.
std::set<fs::path> files_below(const fs::path& root, const fs::path& folder = {}) {
  std::set<fs::path> files;
  for (const fs::path& name : os::entries_of(root / folder)) {
    files.merge(os::is_folder(root / folder / name) ? files_below(root, folder / name)
                                                    : std::set<fs::path>{folder / name});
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
    if ((os::kind_of(place) == os::Kind::kFolder) != must_be_folder) {
      fail_in(place, "a model needs a plain {} of this name; move it away, or name a new folder",
              must_be_folder ? "folder" : "file");
    }
  }
}

/// Whether a library or an engine that loads a folder's weights might take this file too.
bool is_read_with_weights(const fs::path& file, const fs::path& incoming) {
  std::string name = to_text(file.filename());
  // Where a file system ignores case, so do they.
  std::ranges::transform(name, name.begin(), [](unsigned char each) { return std::tolower(each); });
  const bool is_in_a_model =
      !file.has_parent_path() ||
      (is_present(incoming / kPipelineFile) && is_present(incoming / file.parent_path() / kConfigFile));
  return is_in_a_model && !name.starts_with('.') &&
         (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json") ||
          is_adapter(to_path(name)) || os::matches_glob("*pytorch_model*.bin", name));
}

}  // namespace

void check_apart(const fs::path& folder, const ModelFiles& source) {
  const std::optional<os::FileId> source_id = os::id_of(os::resolved(source.path));
  if (source_id && ids_up_from(folder).contains(*source_id)) refuse_changing(folder, source);
  const std::optional<os::FileId> id = os::id_of(folder);
  if (!id) return;
  std::vector<fs::path> inputs = source.watch.paths();
  inputs.push_back(source.path);
  for (const fs::path& input : inputs) {
    if (ids_up_from(os::resolved(input)).contains(*id)) refuse_changing(folder, source);
  }
}

Replacement plan_replacement(const fs::path& destination, const fs::path& incoming,
                             const ModelFiles& source) {
  if (!os::is_folder(destination)) {
    fail_in(destination, "it is a file, and --force replaces only a model's folder; name a new folder");
  }
  const std::set<os::FileId> reached = reach_of(source);
  Replacement plan{.replaced = old_model_files(destination)};
  Spelling spelling(destination);
  for (const fs::path& arrival : files_below(incoming)) {
    check_way_to(destination, arrival);
    const fs::path file = spelling.of(arrival);
    if (!is_present(destination / file) || plan.replaced.contains(file)) continue;
    // Nothing is lost with a broken link, or with a file that the new model brings along unchanged.
    if (!is_document(arrival) && os::target_kind_of(destination / file) != os::Kind::kAbsent &&
        !have_same_bytes(incoming / arrival, destination / file)) {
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
