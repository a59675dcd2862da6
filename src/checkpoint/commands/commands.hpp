#pragma once

// What the command does to whole models and pipelines. Each streams, so memory does not grow with the model.

#include <functional>
#include <optional>
#include <variant>

#include "checkpoint/commands/chunks.hpp"
#include "checkpoint/commands/recipe.hpp"

namespace nybble::checkpoint {

/// Called between tensors with the share of the work that is done. It may throw to cancel.
using Progress = std::function<void(double done)>;

struct Report {
  struct Quantized {
    std::string name;
    std::string_view dialect;
    Format format;
    Shape shape;
    BlockSize block_size;
    bool double_quant;
    bool has_zero_points;
    bool has_act_order;
    Activations activations;
    int64_t bytes;
    std::optional<Deviation> deviation;
  };

  struct Dense {
    std::string name;
    DType dtype;
    Shape shape;
    std::string reason;  ///< Why it is not quantized.
  };

  std::vector<Quantized> quantized;
  std::vector<Dense> dense;
  int64_t source_bytes = 0;  ///< Of the tensors that were read.
  int64_t bytes = 0;         ///< Of those that the report describes.
  int64_t copied_bytes = 0;  ///< Of the weights of a pipeline's other components.
  std::vector<std::string> notes;
  std::map<std::string, std::string> engine_notes;  ///< For each engine that cannot read the output.
  std::vector<Fault> faults;
  std::vector<std::string> uncalibrated;  ///< Layers that calibration was asked for, but did not reach.

  void add(const Layer& layer, const Dialect& dialect, std::optional<Deviation> deviation = {});
  /// Takes in the report on a pipeline's component, or on the whole model if `component` is empty.
  void add(Report part, const std::string& component);
};

struct Destination {
  fs::path folder;
  bool overwrite = false;
  int64_t shard_bytes = 5'000'000'000;  ///< A shard is larger only to hold one layer.
};

Report quantize_model(const fs::path& source, const Destination& destination, const Recipe& recipe,
                      const Context& context = {}, const Progress& progress = {});

/// What `convert_model` writes: another dialect, with the same codes and block scales, or a floating type.
using Target = std::variant<const Dialect*, DType>;

Report convert_model(const fs::path& source, const Destination& destination, Target target,
                     const Context& context = {}, const Progress& progress = {});

/// Measures errors against `original`, unless that is empty.
Report inspect_model(const fs::path& path, const fs::path& original = {}, const Context& context = {},
                     const Progress& progress = {});

}  // namespace nybble::checkpoint
