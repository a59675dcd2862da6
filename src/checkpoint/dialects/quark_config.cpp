#include "checkpoint/dialects/quark_config.hpp"

#include <set>

#include "checkpoint/dialect.hpp"
#include "checkpoint/files/json.hpp"

namespace nybble::checkpoint {
namespace quark {
namespace {

std::vector<const Json*> kinds_of_layer(const Json& config) {
  if (member(config, "quant_method") != kQuark.method) return {};
  std::vector kinds = {&member(config, "global_quant_config")};
  for (const char* key : {"layer_type_quant_config", "layer_quant_config", "kv_cache_quant_config"}) {
    for (const Json& kind : member(config, key)) kinds.push_back(&kind);
  }
  return kinds;
}

/// A specification may be a list, whose later stages quantize the scales or the result of the first.
Json first_stage(const Json& specification) {
  return specification.is_array() && !specification.empty() ? specification.front() : specification;
}

/// The `type` and `num_bits` of a stage's codes. Null for any that nybble lacks.
Json codes_of(const Json& stage) {
  const Json& dtype = member(stage, "dtype");
  if (dtype == "fp8_e4m3" || dtype == "fp4") return {{"type", "float"}, {"num_bits", dtype == "fp4" ? 4 : 8}};
  if (dtype != "int8" && dtype != "int4" && dtype != "uint4") return {};
  return {{"type", "int"},
          {"num_bits", dtype == "int8" ? 8 : 4},
          {"signed", dtype != "uint4"},
          {"symmetric", member(stage, "symmetric") != false}};
}

/// Whether nybble reads weights of this specification, whose first stage has codes that it knows.
bool is_readable(const Json& specification) {
  const Json stage = first_stage(specification);
  const Json& dtype = member(stage, "dtype");
  const Json& scheme = member(stage, "qscheme");
  const Json& axis = member(stage, "ch_axis");
  const bool has_groups = scheme == "per_group" && (axis == 1 || axis == -1);
  if (specification.is_array() && specification.size() > 1) {
    const Json& scales = specification.back();
    return specification.size() == 2 && dtype == "fp4" && has_groups &&
           member(stage, "scale_format") != "e5m3" && member(scales, "is_scale_quant") == true &&
           member(scales, "dtype") == "fp8_e4m3" && member(scales, "qscheme") == "per_tensor";
  }
  if (member(stage, "scale_format") == "e5m3") return false;
  if (dtype == "int4" || dtype == "uint4") return has_groups;
  if (has_groups) return dtype != "int8" && member(stage, "scale_format") == "e8m0";
  if (scheme == "per_block") return dtype == "fp8_e4m3";
  return dtype != "fp4" && (scheme == "per_tensor" || (scheme == "per_channel" && axis == 0));
}

std::string unsupported_weights(const Json& specification) {
  const Json stage = first_stage(specification);
  const Json& dtype = member(stage, "dtype");
  if (stage.is_null() || dtype == "float16" || dtype == "bfloat16") return {};
  if (codes_of(stage).is_null()) return text("Quark's dtype {}", excerpt(dtype));
  if (is_readable(specification)) return {};
  if (specification.is_array() && specification.size() > 1)
    return text("Quark's {} with a second stage in {}", excerpt(dtype),
                excerpt(member(specification.back(), "dtype")));
  return text("Quark's {} with the qscheme {}, ch_axis {} and scale_format {}", excerpt(dtype),
              excerpt(member(stage, "qscheme")), excerpt(member(stage, "ch_axis")),
              excerpt(member(stage, "scale_format")));
}

}  // namespace
}  // namespace quark

std::string unsupported_in_quark(const Json& quantization) {
  if (member(quantization, "quant_method") != kQuark.method) return {};
  const Json& exported = member(quantization, "export");
  if (const Json& format = member(exported, "weight_format"); !format.is_null() && format != "real_quantized")
    return text("Quark's weight_format {}", excerpt(format));
  for (const Json& algorithm : member(quantization, "algo_config")) {
    if (member(algorithm, "r4") == true || member(algorithm, "online_r1_rotation") == true)
      return "weights that need a rotation of their inputs";
  }
  std::set<std::string> types;
  for (const Json* kind : quark::kinds_of_layer(quantization)) {
    if (!member(*kind, "bias").is_null()) return "Quark's quantized biases";
    const Json& weights = member(*kind, "weight");
    if (std::string scheme = quark::unsupported_weights(weights); !scheme.empty()) return scheme;
    types.insert(string_of(member(quark::first_stage(weights), "dtype")));
  }
  const size_t kinds_of_int4 = types.count("int4") + types.count("uint4");
  if (kinds_of_int4 == 2) return "Quark's int4 and uint4 at once, whose tensors look alike";
  if (const Json& order = member(exported, "pack_method"); kinds_of_int4 == 1 && order != "reorder")
    return text("Quark's integers with the pack_method {}", excerpt(order));
  return {};
}

Json quark_groups(const Json& quantization) {
  Json groups = Json::array();
  for (const Json* kind : quark::kinds_of_layer(quantization)) {
    const Json stage = quark::first_stage(member(*kind, "weight"));
    Json weights = quark::codes_of(stage);
    if (weights.is_null()) continue;
    const Json& scheme = member(stage, "qscheme");
    if (scheme == "per_tensor") weights["strategy"] = "tensor";
    if (scheme == "per_channel") weights["strategy"] = "channel";
    if (scheme == "per_group") weights["group_size"] = member(stage, "group_size");
    if (scheme == "per_block") weights["block_structure"] = member(stage, "block_size");
    const Json input_stage = quark::first_stage(member(*kind, "input_tensors"));
    Json inputs = quark::codes_of(input_stage);
    if (!inputs.is_null()) inputs["dynamic"] = member(input_stage, "is_dynamic");
    groups.push_back({{"weights", weights}, {"input_activations", inputs}});
  }
  return groups;
}

}  // namespace nybble::checkpoint
