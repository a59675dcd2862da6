#pragma once

// A new model folder. Its tensors are planned first and computed afterwards, one step at a time, straight
// into their shards.

#include <deque>

#include "checkpoint/commands/commands.hpp"
#include "checkpoint/files/privacy.hpp"
#include "checkpoint/files/staging.hpp"
#include "checkpoint/model.hpp"

namespace nybble::checkpoint {

class Output {
 public:
  using Step = std::function<void(SafetensorsWriter& shard)>;

  /// `source` must outlive it.
  Output(const Model& source, const Destination& destination);

  /// Plans a step that writes the tensors that `layout` describes. `weights` is its share of the work.
  void plan(const Tensors& layout, int64_t weights, Step step);

  /// Plans a copy of one of the source's dense tensors.
  void plan_copy(const std::string& name, std::string reason);

  /// Plans a step that writes what `compute` returns, which must have the types and shapes of `layer`.
  void plan_layer(const Layer& layer, const Dialect& dialect, std::function<Layer()> compute);

  [[nodiscard]] Report& report() { return report_; }

  /// Runs the steps, adds the configs and the source's side files, and puts the folder in its place.
  /// `quantization` replaces the config that the planned layers imply.
  Report write(const Progress& progress, const Json& quantization = {});

 private:
  struct Planned {
    std::function<Tensors()> layout;  // Made when needed, since it is the larger part of a plan.
    int64_t weights;
    Step step;
  };

  struct Shard {
    SafetensorsLayout layout;
    int64_t bytes = 0;
    size_t steps = 0;
  };

  const Model& source_;
  int64_t shard_bytes_;
  Staging staging_;
  Privacy privacy_;
  os::Audience audience_;  // Of the source's weights.
  Watch watch_;
  ByName<std::string> metadata_;
  std::deque<Planned> planned_;
  std::deque<Shard> shards_;
  std::map<std::string_view, size_t> shard_of_;  // The names are those in the shards' layouts.
  int64_t weights_ = 0;
  const Dialect* dialect_ = nullptr;
  std::vector<Layer> layers_;
  Tensors copied_;
  Report report_;

  void start_shard();
  void add_to_shard(const Tensors& layout);
  void divide_into_shards();
  [[nodiscard]] std::string shard_name(size_t shard) const;
  void write_index();
  void write_shards(const Progress& progress);
  void write_configs(Json quantization);
  void copy_side_files(const Progress& progress);
  void note_entries(std::string_view what, const std::vector<fs::path>& entries);
};

}  // namespace nybble::checkpoint
