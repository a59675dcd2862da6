#include "checkpoint/schemes.hpp"

#include <algorithm>
#include <utility>

#include "checkpoint/dialects/quark_config.hpp"
#include "checkpoint/files/json.hpp"
#include "formats/block_formats.hpp"

namespace nybble::checkpoint {
namespace {

void allow_block(Scheme& scheme, int64_t rows, int64_t cols) {
  scheme.blocks.emplace(rows, cols);
  scheme.leaves_blocks_open = false;
}

/// Does nothing unless `value` is two lengths.
void allow_block(Scheme& scheme, const Json& value) {
  const auto sizes = sizes_of(value);
  if (sizes && sizes->size() == 2 && std::ranges::min(*sizes) > 0)
    allow_block(scheme, (*sizes)[0], (*sizes)[1]);
}

void add_integer_settings(Scheme& scheme, const Json& weights) {
  scheme.is_stated = true;
  scheme.has_unsigned_codes = member(weights, "signed") == false;
  scheme.may_have_zero_points = scheme.needs_zero_points = member(weights, "symmetric") == false;
  const Json& order = member(weights, "actorder");
  scheme.needs_group_index = order == "group" || order == "dynamic" || order == true;
}

Inputs inputs_of(const Json& weights, const Json& inputs) {
  if (!inputs.is_object()) return {};
  const bool are_integers = member(inputs, "type") == "int";
  const bool have_8_bits = member(inputs, "num_bits") == 8;
  Inputs result{.are_dynamic = member(inputs, "dynamic") == true,
                .are_asymmetric = member(inputs, "symmetric") == false,
                .are_unlike_weights = are_integers != (member(weights, "type") == "int") ||
                                      have_8_bits != (member(weights, "num_bits") == 8)};
  if (have_8_bits) result.type = are_integers ? Activations::kInt8 : Activations::kFp8;
  const auto group = sizes_of(Json::array({member(inputs, "group_size")}));
  if (group && std::in_range<int32_t>(group->front()))
    result.group_size = static_cast<int32_t>(group->front());
  return result;
}

void merge(Inputs& all, const Inputs& more) {
  all.are_uncertain |= all.type != more.type || all.are_dynamic != more.are_dynamic;
  all.are_dynamic |= more.are_dynamic;
  all.are_asymmetric |= more.are_asymmetric;
  all.are_unlike_weights |= more.are_unlike_weights;
  if (all.are_uncertain) all.type = Activations::kExact;
  if (all.group_size != more.group_size) all.group_size = 0;
}

}  // namespace

Schemes::Schemes(const Json& quantization) : qweight_config_(quantization) {
  const Json& groups = member(quantization, "config_groups");
  for (const Json& group : groups) add_group(group);
  for (const Json& group : quark_groups(quantization)) add_group(group);
  if (const Json& layers = member(quantization, "quantized_layers"); layers.is_object()) {
    for (const auto& [module, fields] : layers.items()) add_algorithm(module, fields);
  } else if (groups.empty()) {
    add_algorithm("", quantization);
  }

  Scheme fp8{.calibrated_inputs = member(quantization, "activation_scheme") == "static"};
  allow_block(fp8, member(quantization, "weight_block_size"));
  // These are embeddings, which have one scale whatever blocks the linear layers have.
  if (!member(quantization, "modules_to_convert").empty())
    fp8.blocks.emplace(BlockSize::kWhole, BlockSize::kWhole);
  if (fp8.calibrated_inputs || !fp8.leaves_blocks_open) add(Codes::kFloat8, "", fp8);
}

Schemes::Codes Schemes::codes_of(bool is_integer, int bits) {
  if (is_integer) return bits == 4 ? Codes::kInt4 : Codes::kInt8;
  return bits == 4 ? Codes::kFloat4 : Codes::kFloat8;
}

const Scheme& Schemes::of(const std::string& module, Format format) const {
  static const Scheme kUnstated;
  const Codes codes = codes_of(has_integer_codes(format), code_bits(format));
  auto found = schemes_.find({codes, module});
  if (found == schemes_.end()) found = schemes_.find({codes, ""});
  return found == schemes_.end() ? kUnstated : found->second;
}

void Schemes::add(Codes codes, const std::string& module, const Scheme& group) {
  if (!module.empty()) add(codes, "", group);
  Scheme& all = schemes_.try_emplace({codes, module}, group).first->second;
  all.blocks.insert(group.blocks.begin(), group.blocks.end());
  all.leaves_blocks_open |= group.leaves_blocks_open;
  merge(all.inputs, group.inputs);
  all.calibrated_inputs &= group.calibrated_inputs;
  all.may_have_zero_points |= group.may_have_zero_points;
  all.needs_zero_points &= group.needs_zero_points;
  all.needs_group_index &= group.needs_group_index;
}

/// An entry of `config_groups`, as compressed-tensors and ModelOpt write them.
void Schemes::add_group(const Json& group) {
  const Json& weights = member(group, "weights");
  const Json& inputs = member(group, "input_activations");
  if (member(weights, "num_bits") != 4 && member(weights, "num_bits") != 8) return;
  const int bits = member(weights, "num_bits").get<int>();
  Scheme scheme{.inputs = inputs_of(weights, inputs)};
  scheme.calibrated_inputs = inputs.is_object() && !scheme.inputs.are_dynamic;
  const bool is_integer = member(weights, "type") == "int";
  if (is_integer) add_integer_settings(scheme, weights);
  if (member(weights, "strategy") == "tensor") {
    allow_block(scheme, BlockSize::kWhole, BlockSize::kWhole);
  } else if (member(weights, "strategy") == "channel") {
    allow_block(scheme, 1, BlockSize::kWhole);
  } else {
    allow_block(scheme, member(weights, "block_structure"));
    allow_block(scheme, Json::array({1, member(weights, "group_size")}));
  }
  add(codes_of(is_integer, bits), "", scheme);
  for (const Json& target : member(group, "targets"))
    add(codes_of(is_integer, bits), string_of(target), scheme);
}

/// ModelOpt's own description of a model, or of one layer in a model of mixed precision.
void Schemes::add_algorithm(const std::string& module, const Json& fields) {
  const std::string algorithm = string_of(member(fields, "quant_algo"));
  if (algorithm.find("FP4") == std::string::npos) return;
  Scheme scheme;
  if (algorithm.starts_with("W4A8")) scheme.inputs = {.are_unlike_weights = true, .type = Activations::kFp8};
  allow_block(scheme, Json::array({1, member(fields, "group_size")}));
  add(Codes::kFloat4, module, scheme);
}

}  // namespace nybble::checkpoint
