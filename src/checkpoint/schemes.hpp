#pragma once

// What a quantization config says of each layer. A config may have a group for every layer, so it is read
// once, and each layer then costs one look-up.

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>

#include "nybble/quantized.hpp"

namespace nybble::checkpoint {

/// What the config's groups that may apply to a layer say, taken together.
struct Scheme {
  using Blocks = std::set<std::pair<int64_t, int64_t>>;

  Blocks blocks;                   ///< The rows and columns of each block size that they name.
  bool leaves_blocks_open = true;  ///< Whether there is no group, or one that names no block size.
  bool dynamic_inputs = false;     ///< Whether any quantizes activations without calibration.
  bool calibrated_inputs = false;  ///< Whether all of them need a stored scale for activations.
  bool wider_inputs = false;       ///< Whether any gives activations more bits than weights, as W4A8 does.
};

class Schemes {
 public:
  explicit Schemes(const nlohmann::json& quantization);

  /// From the groups that list `module` by name. If none does, from all groups with codes of this size:
  /// their patterns and class names can be matched only against a running model.
  [[nodiscard]] const Scheme& of(const std::string& module, int code_bits) const;

 private:
  /// By code size and module. The empty name stands for all modules.
  std::map<std::pair<int, std::string>, Scheme> schemes_;

  void add(int code_bits, const std::string& module, const Scheme& group);
  void add_group(const nlohmann::json& group);
  void add_algorithm(const std::string& module, const nlohmann::json& fields);
};

}  // namespace nybble::checkpoint
