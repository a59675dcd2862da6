#pragma once

// A new folder, made from a model or a pipeline. It gets an `Output` for each model that is rewritten, and a
// copy of whatever else belongs to the source.

#include "checkpoint/commands/output.hpp"
#include "checkpoint/files/staging.hpp"

namespace nybble::checkpoint {

class Delivery {
 public:
  /// `models` are `source` itself, or components of it. They must outlive this.
  Delivery(const fs::path& source, std::span<const Model> models, const Destination& destination);

  [[nodiscard]] Output& output_for(size_t model) { return outputs_[model]; }

  /// A place for a large file, which is removed with this. Nothing may have it mapped by then.
  [[nodiscard]] fs::path scratch_file() const { return staging_.scratch_folder() / "weights"; }

  /// Writes all that the outputs have planned, and puts the folder in its place.
  Report write(const Progress& progress);

 private:
  std::span<const Model> models_;
  ModelFiles source_;  // Only its path, and a watch on the files of all the models.
  Staging staging_;
  Privacy privacy_;
  std::deque<Output> outputs_;
  std::vector<std::string> notes_;
  int64_t copied_bytes_ = 0;

  void copy_side_files(const Progress& progress);
  void write_weights(const Progress& progress);
  void note_entries(std::string_view what, const std::vector<fs::path>& entries);
};

}  // namespace nybble::checkpoint
