#pragma once

// The weights and configs of one new model. Its tensors are planned first and computed afterwards, one step
// at a time, straight into their shards.

#include <deque>

#include "checkpoint/commands/commands.hpp"
#include "checkpoint/files/privacy.hpp"
#include "checkpoint/model.hpp"

namespace nybble::checkpoint {

class Output {
 public:
  using Step = std::function<void(SafetensorsWriter& shard)>;

  /// `source` and `privacy` must outlive it.
  Output(const Model& source, fs::path folder, int64_t shard_bytes, const Privacy& privacy);

  /// Plans a step that writes the tensors that `layout` describes. `weights` is its share of the work.
  void plan(const Tensors& layout, int64_t weights, Step step);

  /// Plans a copy of one of the source's dense tensors.
  void plan_copy(const std::string& name, std::string reason);

  /// Plans a step that writes what `compute` returns, which must have the types and shapes of `layer`.
  void plan_layer(const Layer& layer, const Dialect& dialect, std::function<Layer()> compute);

  [[nodiscard]] Report& report() { return report_; }

  /// To be written in place of the one that the planned layers imply.
  void keep_quantization_config() { quantization_ = source_.files.quantization; }

  /// Ends the planning.
  void write_configs_and_index();

  /// The sum over all the steps, once the planning has ended.
  [[nodiscard]] int64_t weights() const { return weights_; }

  /// Runs the steps, and tells `after_step` the weights of each.
  void write_shards(const std::function<void(int64_t weights)>& after_step);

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
  fs::path folder_;
  int64_t shard_bytes_;
  const Privacy& privacy_;
  os::Audience audience_;  // Of the source's weights.
  Json quantization_;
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
  void write_configs();
};

}  // namespace nybble::checkpoint
