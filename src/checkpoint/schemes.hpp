#pragma once

// What a quantization config says of each layer. A config may have a group for every layer, so it is read
// once, and each layer then costs one look-up.

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>

#include "checkpoint/dialects/qweight_config.hpp"
#include "nybble/ops.hpp"

namespace nybble::checkpoint {

/// How engines are to quantize a layer's activations.
struct Inputs {
  bool are_dynamic = false;                ///< Whether they are quantized without calibration.
  bool are_asymmetric = false;             ///< Whether they have zero points.
  bool are_unlike_weights = false;         ///< Whether they have another format than the weights, as in W4A8.
  Activations type = Activations::kExact;  ///< That format, if it has 8 bits and is certain.
  int32_t group_size = 0;                  ///< How many share a dynamic scale. 0: a token's.
  /// Whether the config's groups that may apply disagree. Each flag above is then set if any group sets it.
  bool are_uncertain = false;
};

/// What the config's groups that may apply to a layer say, taken together.
struct Scheme {
  using Blocks = std::set<std::pair<int64_t, int64_t>>;

  Blocks blocks;                   ///< The rows and columns of each block size that they name.
  bool leaves_blocks_open = true;  ///< Whether there is no group, or one that names no block size.
  Inputs inputs;
  bool calibrated_inputs = false;  ///< Whether all of them need a stored scale for activations.

  // For integers.
  bool is_stated = false;             ///< Whether there is a group at all.
  bool has_unsigned_codes = false;    ///< Whether they are Quark's uint4.
  bool may_have_zero_points = false;  ///< Whether any is asymmetric.
  bool needs_zero_points = false;     ///< Whether all are.
  bool needs_group_index = false;     ///< Whether all reorder the columns.
};

class Schemes {
 public:
  explicit Schemes(const nlohmann::json& quantization);

  /// From the groups that list `module` by name. If none does, from all groups with codes of this size and
  /// kind: their patterns and class names can be matched only against a running model.
  [[nodiscard]] const Scheme& of(const std::string& module, Format format) const;

  [[nodiscard]] const QweightConfig& qweight_config() const { return qweight_config_; }

 private:
  /// What a config can tell apart without a layer's tensors.
  enum class Codes : uint8_t { kFloat4, kFloat8, kInt4, kInt8 };

  /// By codes and module. The empty name stands for all modules.
  std::map<std::pair<Codes, std::string>, Scheme> schemes_;
  QweightConfig qweight_config_;

  static Codes codes_of(bool is_integer, int bits);
  void add(Codes codes, const std::string& module, const Scheme& group);
  void add_group(const nlohmann::json& group);
  void add_algorithm(const std::string& module, const nlohmann::json& fields);
};

}  // namespace nybble::checkpoint
