#pragma once

// What the command does to whole models. Each streams, so memory does not grow with the model.

#include <functional>
#include <optional>

#include "checkpoint/commands/chunks.hpp"
#include "checkpoint/dialect.hpp"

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
  std::vector<std::string> notes;
  std::map<std::string, std::string> engine_notes;  ///< For each engine that cannot read the output.
  std::vector<Fault> faults;

  void add(const Layer& layer, const Dialect& dialect, std::optional<Deviation> deviation = {});
};

struct Destination {
  fs::path folder;
  bool overwrite = false;
  int64_t shard_bytes = 5'000'000'000;  ///< A shard is larger only to hold one layer.
};

struct Recipe {
  Format format = Format::kNvfp4;
  QuantizeOptions options;           ///< The block size, the scale rule, symmetry and double quantization.
  const Dialect* dialect = nullptr;  ///< Null: the usual one.
  std::vector<std::string> skip;     ///< Patterns for `matches`.
  Device device;
};

Report quantize_model(const fs::path& source, const Destination& destination, const Recipe& recipe,
                      const Context& context = {}, const Progress& progress = {});

/// Into another dialect, keeping codes and block scales; or, if `dialect` is null, into bfloat16.
Report convert_model(const fs::path& source, const Destination& destination, const Dialect* dialect,
                     const Context& context = {}, const Progress& progress = {});

/// Measures errors against `original`, unless that is empty.
Report inspect_model(const fs::path& path, const fs::path& original = {}, const Context& context = {},
                     const Progress& progress = {});

}  // namespace nybble::checkpoint
