// compressed-tensors, which llm-compressor writes and vLLM and transformers read. Global scales divide.
//
//   nvfp4        weight_packed, weight_scale, weight_global_scale, and input_global_scale if calibrated
//   mxfp4        weight_packed, weight_scale
//   fp8, mxfp8   weight, weight_scale, and input_scale if calibrated
//   int4, int8   see compressed_integers.hpp

#include <algorithm>
#include <set>

#include "checkpoint/dialects/compressed_integers.hpp"
#include "checkpoint/dialects/patterns.hpp"

namespace nybble::checkpoint {
namespace compressed_tensors {
namespace {

std::string unsupported(const ModelFiles& files) {
  for (const Json& group : member(files.quantization, "config_groups")) {
    const Json& weights = member(group, "weights");
    const Json& bits = member(weights, "num_bits");
    const Json& type = member(weights, "type");
    if (weights.is_object() && ((type != "float" && type != "int") || (bits != 4 && bits != 8)))
      return text("weights of type {} with num_bits {}", excerpt(type), excerpt(bits));
    if (const Json& strategy = member(weights, "strategy"); type == "int" && strategy == "block")
      return text("integers with the strategy {}", excerpt(strategy));
  }
  if (member(files.quantization, "format") == "marlin-24") return "the sparse format \"marlin-24\"";
  if (!member(files.quantization, "transform_config").empty()) return "weights rotated by a transform_config";
  const Json& sparsity = member(member(files.quantization, "sparsity_config"), "format");
  return sparsity.is_null() || sparsity == "dense" ? "" : text("the sparse format {}", excerpt(sparsity));
}

/// Refuses a part that only integers have, beside other codes or none.
void check_is_beside_integers(const Parts& parts, const std::string& name, const Tensor& tensor) {
  for (const std::string_view part : {"_g_idx", "_zero_point"}) {
    const auto parameter = without_suffix(name, part);
    if (!parameter || !parameter->ends_with("weight") || has_integers(parts, *parameter)) continue;
    const Tensor* codes = parts.find(*parameter);
    const bool is_quarks = parts.method() == kQuark.method && codes != nullptr &&
                           (codes->dtype() == DType::kInt8 || codes->dtype() == DType::kInt32);
    if (is_quarks && part == "_zero_point") continue;
    if (part == "_g_idx" || !all_within(tensor, 0)) refuse_other_scheme(name);
  }
}

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  check_is_beside_integers(parts, name, codes);
  std::optional<Layer> layer;
  const auto parameter = without_suffix(name, "_packed");
  if (codes.dtype() == (parameter ? DType::kInt32 : DType::kInt8) &&
      has_integers(parts, parameter.value_or(name))) {
    layer = read_integers(parts, parameter.value_or(name));
  } else if (parameter && is_layer(*parameter, codes.shape())) {
    layer = read_e2m1(parts, *parameter, name, *parameter + "_global_scale", true);
  } else if (holds_codes(name, codes, DType::kFloat8E4M3) &&
             (parts.find(name + "_scale") != nullptr || !parts.method().empty())) {
    layer = read_e4m3(parts, name, name + "_scale");
  }
  return layer;
}

std::string objection(const QuantizedTensor& weight) {
  if (has_integer_codes(weight.format)) return integer_objection(weight);
  if (weight.format == Format::kFp8) {
    const bool has_name = fp8_blocks(weight) != Fp8Blocks::kRectangle ||
                          (weight.block_size.rows > 0 && weight.block_size.cols > 0);
    return has_name ? "" : "its fp8 blocks are a tensor, a row or a rectangle";
  }
  if (weight.format != Format::kNvfp4 && weight.format != Format::kMxfp4 && weight.format != Format::kMxfp8) {
    return lacks_format(weight);
  }
  return irregularity(weight);
}

Tensors store(const Layer& layer) {
  if (has_integer_codes(layer.weight.format)) return store_integers(layer);
  const QuantizedTensor q = canonical(layer.weight);
  const bool one_scale = q.format == Format::kFp8 && fp8_blocks(q) == Fp8Blocks::kTensor;
  Tensors tensors = {{code_bits(q.format) == 4 ? layer.name + "_packed" : layer.name, q.codes},
                     {layer.name + "_scale",
                      one_scale ? view_as(q.scales, q.scales.dtype(), {q.scales.numel()}) : q.scales}};
  if (q.global_scale)
    tensors[layer.name + "_global_scale"] = tensor_scale(*q.global_scale, !q.global_scale_divides, {1});
  store_input_scale(layer, kCompressedTensors, {1}, tensors);
  return tensors;
}

/// vLLM and SGLang have kernels for fp8 experts only with fp8 activations, and refuse a config without them.
bool is_fp8_expert(const Layer& layer) {
  return layer.weight.format == Format::kFp8 && !experts_holding(module_of(layer.name)).empty();
}

/// A config group, without its targets.
Json scheme_of(const Layer& layer) {
  const QuantizedTensor& q = layer.weight;
  if (has_integer_codes(q.format)) return integer_scheme(layer);
  Json weights = {
      {"type", "float"}, {"num_bits", code_bits(q.format)}, {"symmetric", true}, {"dynamic", false}};
  Json inputs = weights;
  std::string format = "float-quantized";
  if (blocking_of(q.format) == Blocking::kAlongRows) {
    format = text("{}-{}quantized", name_of(q.format), code_bits(q.format) == 4 ? "pack-" : "");
    weights["strategy"] = facts_of(q.format).scale == ScaleKind::kE8M0 ? "group" : "tensor_group";
    weights["group_size"] = q.block_size.cols;
    weights["scale_dtype"] =
        facts_of(q.format).scale == ScaleKind::kE8M0 ? "torch.uint8" : "torch.float8_e4m3fn";
    inputs = weights;
    inputs["dynamic"] = facts_of(q.format).scale == ScaleKind::kE8M0 ? Json(true) : Json("local");
    if (layer.inputs.are_unlike_weights) inputs = input_scheme(layer);
  } else {
    const Fp8Blocks blocks = fp8_blocks(q);
    weights["strategy"] = blocks == Fp8Blocks::kTensor ? "tensor"
                          : blocks == Fp8Blocks::kRow  ? "channel"
                                                       : "block";
    const bool one_scale = layer.input_scale || (blocks == Fp8Blocks::kTensor && is_fp8_expert(layer));
    inputs["strategy"] = one_scale ? "tensor" : blocks == Fp8Blocks::kRectangle ? "group" : "token";
    inputs["dynamic"] = !layer.input_scale;
    if (blocks == Fp8Blocks::kRectangle) weights["block_structure"] = {q.block_size.rows, q.block_size.cols};
    if (inputs["strategy"] == "group") inputs["group_size"] = q.block_size.cols;
  }
  const bool quantizes_inputs = layer.input_scale || is_fp8_expert(layer) ||
                                (layer.inputs.are_dynamic && !facts_of(q.format).has_global_scale);
  return {
      {"format", format}, {"weights", weights}, {"input_activations", quantizes_inputs ? inputs : Json()}};
}

/// Engines ask for an expert's layers under the first three names, whatever the checkpoint calls them.
constexpr const char* kAllExperts = R"(re:(.*\.)?experts\.\d+\.(gate_proj|up_proj|down_proj|w1|w2|w3)$)";

bool is_among_all_experts(const std::string& module) {
  return !experts_holding(module).empty() &&
         std::ranges::any_of(std::array{".gate_proj", ".up_proj", ".down_proj", ".w1", ".w2", ".w3"},
                             [&](const char* leaf) { return module.ends_with(leaf); });
}

/// The target "Linear" catches no embedding, and in engines no output head either.
bool has_tables(const Contents& contents) {
  return std::ranges::any_of(contents.layers, [&](const Layer& layer) {
    const std::string_view role = reason_to_keep(layer.name, layer.weight.shape, contents.architecture);
    return role == models::kEmbedding || role == models::kHead || role == models::kEmbeddingOrHead;
  });
}

using Groups = std::map<Json, std::vector<std::string>>;

/// Replaces each group's modules with targets that catch them under any name that a reader gives them.
void make_targets(Groups& groups, const Contents& contents) {
  const auto has_experts = [](const auto& group) {
    return std::ranges::any_of(group.second, is_among_all_experts);
  };
  const bool experts_are_alike = std::ranges::count_if(groups, has_experts) == 1;
  const auto is_only_experts = [&](const auto& group) {
    return experts_are_alike && std::ranges::all_of(group.second, is_among_all_experts);
  };
  // Names are needed only to tell which blocks a layer has.
  const bool weights_are_alike = std::ranges::all_of(
      groups, [&](const auto& group) { return group.first["weights"] == groups.begin()->first["weights"]; });
  const bool needs_names =
      has_tables(contents) || (groups.size() > 1 && !(groups.size() == 2 && weights_are_alike &&
                                                      std::ranges::any_of(groups, is_only_experts)));
  const auto codes_of = [](const Json& scheme) {
    return std::pair(scheme["weights"]["type"], scheme["weights"]["num_bits"]);
  };
  std::map<std::pair<Json, Json>, int> groups_with_codes;
  for (const auto& group : groups) ++groups_with_codes[codes_of(group.first)];
  for (auto& group : groups) {
    std::vector<std::string> targets;
    if (groups.size() > 1 && experts_are_alike && has_experts(group)) targets.emplace_back(kAllExperts);
    if (!needs_names && targets.empty()) targets.emplace_back("Linear");
    // nybble runs no patterns, and needs plain names to tell apart groups with the same codes. Otherwise they
    // are left out, since compressed-tensors warns of each target that another one makes redundant.
    const bool has_rivals = groups_with_codes[codes_of(group.first)] > 1;
    for (size_t i = 0; needs_names && i < group.second.size(); ++i) {
      const std::string& module = group.second[i];
      const std::vector<std::string> patterns = is_among_all_experts(module)
                                                    ? std::vector<std::string>()
                                                    : patterns_for(module, contents.architecture);
      if (patterns.empty() || has_rivals) targets.push_back(module);
      for (const std::string& pattern : patterns) targets.push_back("re:" + pattern);
    }
    group.second = std::move(targets);
  }
}

std::vector<std::string> ignored(const Contents& contents) {
  std::vector<std::string> entries = contents.dense_modules;
  // Readers would take such a name for a pattern.
  std::erase_if(entries, [](const std::string& module) { return module.starts_with("re:"); });
  for (const std::string& pattern : dense_patterns(contents)) entries.push_back("re:" + pattern);
  return entries;
}

/// Only transformers reads the key `dequantize`. It has no kernels for these formats, so it decodes them in
/// any case. Left until the first call, that gives bfloat16 whatever the model's type, and comes too late for
/// models that touch `.weight` while they are built.
bool is_best_decoded_on_loading(const Contents& contents) {
  return std::ranges::none_of(contents.layers, [&](const Layer& layer) {
    return layer.weight.format == Format::kFp8 || layer.quantizes_inputs() ||
           models::loaded_paths(module_of(layer.name), contents.architecture).size() > 1;
  });
}

Json configure(const Contents& contents) {
  Groups targets;
  for (const Layer& layer : contents.layers) targets[scheme_of(layer)].push_back(module_of(layer.name));
  make_targets(targets, contents);
  Json groups = Json::object();
  std::set<std::string> formats;
  for (const auto& [scheme, modules] : targets) {
    Json group = scheme;
    group["targets"] = modules;
    formats.insert(string_of(group["format"]));
    const std::string key = text("group_{}", groups.size());
    groups[key] = group;
  }
  Json config = {{"quant_method", kCompressedTensors.method},
                 {"quantization_status", "compressed"},
                 {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
                 {"config_groups", groups},
                 {"ignore", ignored(contents)}};
  if (groups.size() == 1 && is_best_decoded_on_loading(contents)) config["dequantize"] = true;
  return config;
}

}  // namespace
}  // namespace compressed_tensors

const Dialect kCompressedTensors = {.name = "compressed-tensors",
                                    .method = "compressed-tensors",
                                    .global_scale_divides = true,
                                    .holds_embeddings = true,
                                    .unsupported = compressed_tensors::unsupported,
                                    .read = compressed_tensors::read,
                                    .objection = compressed_tensors::objection,
                                    .store = compressed_tensors::store,
                                    .configure = compressed_tensors::configure};

}  // namespace nybble::checkpoint
