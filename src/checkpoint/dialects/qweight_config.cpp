#include "checkpoint/dialects/qweight_config.hpp"

#include <algorithm>
#include <cctype>

#include "checkpoint/dialect.hpp"
#include "checkpoint/files/json.hpp"

namespace nybble::checkpoint {
namespace {

std::string lower_case(std::string word) {
  for (char& letter : word) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return word;
}

/// A setting under any of its spellings.
const Json& first_of(const Json& settings, const char* key, const char* older_key) {
  return member(settings, key).is_null() ? member(settings, older_key) : member(settings, key);
}

/// The different layouts that the config names, under all the keys that writers use for that.
std::set<std::string> layouts_named(const Json& config, std::initializer_list<const char*> keys) {
  std::set<std::string> names;
  for (const char* key : keys) {
    if (const Json& name = member(config, key); !name.is_null())
      names.insert(name.is_string() ? lower_case(string_of(name)) : excerpt(name));
  }
  return names;
}

/// Whether an entry of `meta.quantizer`, such as "gptqmodel:1.4.2", names GPTQModel 0.9 or later.
bool names_borrowing_writer(const Json& entry) {
  constexpr std::string_view kWriter = "gptqmodel:";
  const std::string name = lower_case(string_of(entry));
  if (!name.starts_with(kWriter)) return false;
  const std::string_view release = std::string_view(name).substr(kWriter.size());
  const bool is_number = !release.empty() && release[0] >= '0' && release[0] <= '9';
  const bool is_early =
      release.size() > 3 && release.starts_with("0.") && release[2] < '9' && release[3] == '.';
  return is_number && !is_early;
}

/// What these settings, for the model or for some layers, ask of activations and rotations.
std::string unsupported_in(const Json& settings) {
  for (const char* key : {"rotation", "rotation_config", "spinquant_config", "hadamard_config"}) {
    if (!member(settings, key).empty()) return text("weights that need a `{}` of their inputs", key);
  }
  if (const Json& type = member(settings, "data_type"); !type.is_null() && type != "int")
    return text("the data_type {}", excerpt(type));
  // auto-round packs such layers in another way.
  if (const Json& bits = member(settings, "act_bits"); bits.is_number() && bits < 16)
    return text("auto-round's layout for act_bits {}", excerpt(bits));
  return {};
}

}  // namespace

QweightConfig::QweightConfig(const Json& quantization) {
  const Json& method = member(quantization, "quant_method");
  if (method == kGptq.method) read_gptq(quantization);
  if (method == kAwq.method) read_awq(quantization);
  if (method == kAutoRound.method) read_auto_round(quantization);
  if (layout == Layout::kUnstated) return;

  const Json& usual_bits = first_of(quantization, "bits", "w_bit");
  if (!usual_bits.is_null() && usual_bits != 4 && (usual_bits != 8 || layout == Layout::kAwq)) {
    unsupported = text("{} with {} bits", layout == Layout::kAwq ? "AWQ" : "GPTQ", excerpt(usual_bits));
  }
  if (const Json& type = member(quantization, "pack_dtype"); !type.is_null() && type != "int32")
    unsupported = text("the pack_dtype {}", excerpt(type));
  if (!member(quantization, "adapter").empty()) unsupported = "weights that an `adapter` corrects";
  add_settings(quantization);
  for (const char* key : {"dynamic", "extra_config"}) {
    for (const Json& settings : member(quantization, key)) add_settings(settings);
  }
}

void QweightConfig::read_gptq(const Json& config) {
  std::set<std::string> names = layouts_named(config, {"checkpoint_format", "format"});
  if (member(config, "is_marlin_format") == true) names = {"marlin"};
  // GPTQModel keeps its own quant_method when it packs for AWQ's kernels.
  if (names == std::set<std::string>{"gemm"}) return read_awq(config);
  const std::string name = names.empty() ? "gptq" : *names.begin();
  if (names.size() > 1) {
    unsupported = text("the formats {:?} and {:?} at once", name, *names.rbegin());
  } else if (name != "gptq" && name != "gptq_v2") {
    unsupported = text("GPTQ's format {:?}", name);
  }
  layout = name == "gptq" ? Layout::kGptqV1 : Layout::kGptqV2;
  const Json& meta = member(config, "meta");
  borrows = std::ranges::any_of(member(meta, "quantizer"), names_borrowing_writer);
  has_static_groups = member(config, "static_groups") == true || member(meta, "static_groups") == true;
}

void QweightConfig::read_awq(const Json& config) {
  for (const std::string& name : layouts_named(config, {"version", "format", "checkpoint_format"})) {
    if (name != "gemm") unsupported = text("AWQ's version {:?}", name);
  }
  if (member(config, "backend") == "llm-awq") unsupported = "AWQ's backend \"llm-awq\"";
  // Quark can leave the outputs in order.
  if (const Json& order = member(config, "pack_method"); !order.is_null() && order != "reorder")
    unsupported = text("AWQ with the pack_method {}", excerpt(order));
  layout = Layout::kAwq;
}

void QweightConfig::read_auto_round(const Json& config) {
  const Json& name = first_of(config, "packing_format", "backend");
  if (name == "auto_round:auto_gptq" || name == "auto_round:gptq") {
    layout = Layout::kGptqV1;
  } else if (name == "auto_round" || name == "auto_round:gptqmodel") {
    layout = Layout::kGptqV2;
  } else if (name == "auto_round:auto_awq" || name == "auto_round:awq") {
    layout = Layout::kAwq;
  } else {
    unsupported = text("auto-round's packing_format {}", excerpt(name));
  }
}

void QweightConfig::add_settings(const Json& settings) {
  const Json& width = first_of(settings, "bits", "w_bit");
  if (width.is_number() && width >= 16) return;  // These layers are dense.
  if (unsupported.empty()) unsupported = unsupported_in(settings);
  if (width.is_number_integer()) bits.insert(width.get<int64_t>());
  if (const Json& size = first_of(settings, "group_size", "q_group_size"); size.is_number_integer())
    group_sizes.insert(size.get<int64_t>());
  if (const Json& has_zeros = member(settings, "zero_point"); has_zeros.is_boolean()) {
    symmetric.insert(has_zeros == false);
  } else if (const Json& sym = member(settings, "sym"); sym.is_boolean()) {
    symmetric.insert(sym == true);
  }
  if (const Json& order = member(settings, "desc_act"); order.is_boolean()) act_order.insert(order == true);
}

}  // namespace nybble::checkpoint
