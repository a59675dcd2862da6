#include "checkpoint/commands/delivery.hpp"

#include "checkpoint/files/side_files.hpp"

namespace nybble::checkpoint {
namespace {

ModelFiles files_of_all(const fs::path& source, std::span<const Model> models) {
  ModelFiles files{.path = source};
  for (const Model& model : models) files.watch.add(model.files.watch);
  return files;
}

/// The name of the component of `source` that `model` is, or empty if it is `source` itself.
std::string component_name(const fs::path& source, const fs::path& model) {
  return model == source ? "" : to_text(model.filename());
}

/// What was appended to `folder` to make `file`. `lexically_relative` gives up on Windows' `\\?\C:\model`.
fs::path part_below(const fs::path& folder, const fs::path& file) {
  return fs::path(file.native().substr(folder.native().size())).relative_path();
}

}  // namespace

Delivery::Delivery(const fs::path& source, std::span<const Model> models, const Destination& destination)
    : models_(models),
      source_(files_of_all(source, models)),
      staging_(destination.folder, source_, destination.overwrite),
      privacy_(staging_.destination()) {
  for (const Model& model : models) {
    outputs_.emplace_back(model, staging_.folder() / to_path(component_name(source, model.files.path)),
                          destination.shard_bytes, privacy_);
  }
}

void Delivery::copy_side_files(const Progress& progress) {
  const fs::path& source = source_.path;
  if (!os::is_folder(source)) return;
  Spelling spelling(source);
  std::set<fs::path> used;
  for (const fs::path& file : source_.watch.paths()) used.insert(spelling.of(part_below(source, file)));
  std::set<fs::path> rewritten;
  for (const Model& model : models_)
    rewritten.insert(spelling.of(to_path(component_name(source, model.files.path))));
  const SideFiles sides = side_files(source);
  for (const std::string& fault : sides.faults)
    notes_.push_back(text("{}; mend it, since any code or folder that it names was not copied", fault));
  std::set<fs::path> copied_components;
  for (const fs::path& file : sides.files) {
    const bool is_weights = sides.component_weights.contains(file);
    if ((is_weights && rewritten.contains(*file.begin())) || !used.insert(file).second) continue;
    fs::path folder;
    for (const fs::path& part : file.parent_path()) {
      folder /= part;
      os::create_folders(staging_.folder() / folder);
      os::restrict_to(privacy_.audience_of(source / folder), staging_.folder() / folder);
    }
    source_.watch.add(source / file);
    copy_side_file(source / file, staging_.folder() / file, [&] {
      if (progress) progress(0);
    });
    os::restrict_to(privacy_.audience_of(source / file), staging_.folder() / file);
    if (!is_weights) continue;
    copied_components.insert(*file.begin());
    copied_bytes_ += os::File(staging_.folder() / file, os::File::Mode::kRead).version().size;
  }
  note_entries("copied as they are", {copied_components.begin(), copied_components.end()});
  std::vector<fs::path> left = other_entries(source, used);
  // What git and the hub's client keep for themselves is nobody's loss.
  std::erase_if(left, [](const fs::path& entry) {
    return entry == ".git" || entry == ".gitattributes" || entry == ".cache";
  });
  note_entries("not copied, as they are not among the model's own files", left);
}

void Delivery::write_weights(const Progress& progress) {
  // Often enough to stop soon after the source changes, and seldom enough to cost nothing.
  constexpr int64_t kWeightsBetweenChecks = int64_t{1} << 26;
  int64_t total = 0;
  for (const Output& output : outputs_) total += output.weights();
  int64_t done = 0;
  int64_t checked = 0;
  for (Output& output : outputs_) {
    output.write_shards([&](int64_t weights) {
      done += weights;
      if (done - checked >= kWeightsBetweenChecks) {
        source_.watch.check();
        checked = done;
      }
      if (progress) progress(static_cast<double>(done + 1) / static_cast<double>(total + 1));
    });
  }
}

void Delivery::note_entries(std::string_view what, const std::vector<fs::path>& entries) {
  std::vector<std::string> names;
  for (const fs::path& entry : entries) names.push_back(printable(to_text(entry)));
  if (!names.empty()) notes_.push_back(text("{}: {}", what, fmt::join(names, ", ")));
}

Report Delivery::write(const Progress& progress) {
  source_.watch.check_after([&] {
    os::restrict_to(privacy_.audience_of(source_.path), staging_.folder());
    // The weights go last, so that any other fault costs no time.
    for (Output& output : outputs_) output.write_configs_and_index();
    copy_side_files(progress);
    staging_.check();
    write_weights(progress);
  });
  note_entries("left as they were in the destination", staging_.commit());
  Report report;
  for (size_t i = 0; i < models_.size(); ++i)
    report.add(std::move(outputs_[i].report()), component_name(source_.path, models_[i].files.path));
  report.copied_bytes = copied_bytes_;
  report.notes.insert(report.notes.end(), notes_.begin(), notes_.end());
  return report;
}

}  // namespace nybble::checkpoint
