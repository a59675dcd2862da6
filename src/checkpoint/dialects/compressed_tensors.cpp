// compressed-tensors, which llm-compressor writes and vLLM and transformers read. Global scales divide.
//
//   nvfp4        weight_packed, weight_scale, weight_global_scale, and input_global_scale if calibrated
//   mxfp4        weight_packed, weight_scale
//   fp8, mxfp8   weight, weight_scale, and input_scale if calibrated

#include <algorithm>
#include <set>

#include "checkpoint/dialects/common.hpp"

namespace nybble::checkpoint {
namespace compressed_tensors {
namespace {

std::string unsupported(const ModelFiles& files) {
  for (const Json& group : member(files.quantization, "config_groups")) {
    const Json& weights = member(group, "weights");
    const Json& bits = member(weights, "num_bits");
    if (weights.is_object() && (member(weights, "type") != "float" || (bits != 4 && bits != 8))) {
      return text("weights of type {} with num_bits {}", excerpt(member(weights, "type")), excerpt(bits));
    }
  }
  if (!member(files.quantization, "transform_config").empty()) return "weights rotated by a transform_config";
  const Json& sparsity = member(member(files.quantization, "sparsity_config"), "format");
  return sparsity.is_null() || sparsity == "dense" ? "" : text("the sparse format {}", excerpt(sparsity));
}

bool is_all_zero(const Tensor& tensor) {
  return std::all_of(tensor.data<char>(), tensor.data<char>() + tensor.nbytes(),
                     [](char byte) { return byte == 0; });
}

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (name.ends_with("weight_g_idx") || (name.ends_with("weight_zero_point") && !is_all_zero(codes))) {
    Parts::refuse(name, "changes what its layer computes, in a scheme that nybble cannot run");
  }
  std::optional<Layer> layer;
  if (const auto parameter = without_suffix(name, "_packed");
      parameter && is_layer(*parameter, codes.shape())) {
    if (codes.dtype() == DType::kInt32) {
      Parts::refuse(name, "holds integers (pack-quantized), and nybble has no integer formats");
    }
    layer = read_e2m1(parts, *parameter, name, *parameter + "_global_scale", true);
  } else if (holds_codes(name, codes, DType::kFloat8E4M3) &&
             (parts.find(name + "_scale") != nullptr || !parts.method().empty())) {
    layer = read_e4m3(parts, name, name + "_scale");
  }
  if (layer) layer->dynamic_inputs = parts.scheme_of(layer->name, layer->weight.format).dynamic_inputs;
  return layer;
}

std::string objection(const QuantizedTensor& weight) {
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

/// A config group, without its targets.
Json scheme_of(const Layer& layer) {
  const QuantizedTensor& q = layer.weight;
  Json weights = {
      {"type", "float"}, {"num_bits", code_bits(q.format)}, {"symmetric", true}, {"dynamic", false}};
  Json inputs = weights;
  std::string format = "float-quantized";
  if (q.format != Format::kFp8) {
    format = text("{}-{}quantized", name_of(q.format), code_bits(q.format) == 4 ? "pack-" : "");
    weights["strategy"] = is_mx(q.format) ? "group" : "tensor_group";
    weights["group_size"] = q.block_size.cols;
    weights["scale_dtype"] = is_mx(q.format) ? "torch.uint8" : "torch.float8_e4m3fn";
    inputs = weights;
    inputs["dynamic"] = is_mx(q.format) ? Json(true) : Json("local");
  } else {
    const Fp8Blocks blocks = fp8_blocks(q);
    weights["strategy"] = blocks == Fp8Blocks::kTensor ? "tensor"
                          : blocks == Fp8Blocks::kRow  ? "channel"
                                                       : "block";
    inputs["strategy"] = layer.input_scale ? "tensor" : blocks == Fp8Blocks::kRectangle ? "group" : "token";
    inputs["dynamic"] = !layer.input_scale;
    if (blocks == Fp8Blocks::kRectangle) weights["block_structure"] = {q.block_size.rows, q.block_size.cols};
    if (inputs["strategy"] == "group") inputs["group_size"] = q.block_size.cols;
  }
  const bool quantizes_inputs = layer.input_scale || (layer.dynamic_inputs && q.format != Format::kNvfp4);
  return {
      {"format", format}, {"weights", weights}, {"input_activations", quantizes_inputs ? inputs : Json()}};
}

/// Readers compare these with the names of loaded modules, which may have gained a prefix on the way.
Json ignored(const Contents& contents) {
  const QuantizedModules quantized(contents);
  Json names = Json::array();
  for (std::string module : contents.dense_modules) {
    names.push_back(module);
    constexpr std::string_view kOldPrefix = "language_model.model.";
    if (module.starts_with(kOldPrefix)) module.replace(0, kOldPrefix.size(), "language_model.");
    const bool is_plain =
        std::ranges::all_of(module, [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '.'; });
    if (!module.starts_with("model.") && module != "lm_head" && is_plain &&
        !quantized.any_ends_with("." + module)) {
      names.push_back(text(R"(re:.*\.{}$)", module));
    }
  }
  return names;
}

Json configure(const Contents& contents) {
  std::map<Json, std::vector<std::string>> targets;
  for (const Layer& layer : contents.layers) targets[scheme_of(layer)].push_back(module_of(layer.name));
  Json groups = Json::object();
  std::set<std::string> formats;
  for (const auto& [scheme, modules] : targets) {
    Json group = scheme;
    group["targets"] = targets.size() == 1 ? std::vector<std::string>{"Linear"} : modules;
    formats.insert(string_of(group["format"]));
    const std::string key = text("group_{}", groups.size());
    groups[key] = group;
  }
  return {{"quant_method", kCompressedTensors.method},
          {"quantization_status", "compressed"},
          {"format", formats.size() == 1 ? *formats.begin() : "mixed-precision"},
          {"config_groups", groups},
          {"ignore", ignored(contents)}};
}

}  // namespace
}  // namespace compressed_tensors

const Dialect kCompressedTensors = {.name = "compressed-tensors",
                                    .method = "compressed-tensors",
                                    .global_scale_divides = true,
                                    .unsupported = compressed_tensors::unsupported,
                                    .read = compressed_tensors::read,
                                    .objection = compressed_tensors::objection,
                                    .store = compressed_tensors::store,
                                    .configure = compressed_tensors::configure};

}  // namespace nybble::checkpoint
