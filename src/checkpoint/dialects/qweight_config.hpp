#pragma once

// The configs of GPTQ, AWQ and auto-round, whose layers all have a tensor called qweight.
//
// They override their settings for some layers with regular expressions. nybble runs none of those: a layer's
// tensors show its bits and groups, and the config only has to list the possibilities.

#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>

namespace nybble::checkpoint {

struct QweightConfig {
  enum class Layout : uint8_t {
    kUnstated,
    kGptqV1,  ///< Stores each zero point less 1.
    kGptqV2,
    kAwq,
  };

  /// Empty for a config of another method.
  explicit QweightConfig(const nlohmann::json& quantization);

  /// What it names that nybble cannot run. If this is not empty, the rest means nothing.
  std::string unsupported;
  Layout layout = Layout::kUnstated;
  /// Whether the writer is known to store a zero point of 0, in GPTQ v1, by borrowing from the next field.
  bool borrows = false;
  /// Whether a layer's columns may be in order although it has `desc_act`.
  bool has_static_groups = false;

  // The values that the default or any override gives.
  std::set<int64_t> bits;
  std::set<int64_t> group_sizes;
  std::set<bool> symmetric;
  std::set<bool> act_order;

 private:
  void read_gptq(const nlohmann::json& config);
  void read_awq(const nlohmann::json& config);
  void read_auto_round(const nlohmann::json& config);
  void add_settings(const nlohmann::json& settings);
};

}  // namespace nybble::checkpoint
