// NVIDIA Model Optimizer's export, which TensorRT-LLM, vLLM and SGLang read. Global scales multiply.
//
//   nvfp4   weight, weight_scale, weight_scale_2, and input_scale if calibrated
//   fp8     weight, weight_scale, and input_scale if calibrated

#include "checkpoint/dialects/common.hpp"
#include "nybble/info.hpp"

namespace nybble::checkpoint {
namespace modelopt {
namespace {

std::string unsupported(const ModelFiles& files) {
  const std::string algorithm = string_of(member(files.quantization, "quant_algo"));
  for (const char* word : {"INT", "AWQ", "SQ", "SVD"}) {
    if (algorithm.find(word) != std::string::npos) return text("the algorithm {:?}", algorithm);
  }
  return {};
}

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  for (const char* suffix : {"pre_quant_scale", ".svdquant_lora_a", ".svdquant_lora_b"}) {
    if (name.ends_with(suffix)) refuse_other_scheme(name);
  }
  const bool declared = parts.method().starts_with(kModelOpt.method);
  if (parts.find(name + "_weight_scale") != nullptr) {
    Parts::refuse(name, "holds ModelOpt's transposed stack of experts, which nybble does not read");
  }
  if (holds_codes(name, codes, DType::kUInt8) &&
      (declared || parts.find(name + "_scale") != nullptr || parts.find(name + "_scale_2") != nullptr)) {
    return read_e2m1(parts, name, name, name + "_scale_2", false);
  }
  if (!declared || !holds_codes(name, codes, DType::kFloat8E4M3)) return {};
  Layer layer = read_e4m3(parts, name, name + "_scale");
  layer.inputs.are_dynamic = fp8_blocks(layer.weight) == Fp8Blocks::kRow;
  return layer;
}

std::string objection(const QuantizedTensor& weight) {
  if (weight.format == Format::kNvfp4) return irregularity(weight);
  if (weight.format != Format::kFp8) return lacks_format(weight);
  return fp8_blocks(weight) == Fp8Blocks::kRectangle ? "its fp8 has a scale for the tensor or for each row"
                                                     : "";
}

Tensors store(const Layer& layer) {
  const QuantizedTensor q = canonical(layer.weight);
  Tensors tensors = {{layer.name, q.codes}, {layer.name + "_scale", q.scales}};
  if (q.global_scale) {
    tensors[layer.name + "_scale_2"] = tensor_scale(*q.global_scale, q.global_scale_divides, {});
  } else {
    const Shape shape = leading(q.shape, fp8_blocks(q) == Fp8Blocks::kRow ? 1 : 2);
    tensors[layer.name + "_scale"] = view_as(widened(q.scales), DType::kFloat32, shape);
  }
  store_input_scale(layer, kModelOpt, {}, tensors);
  return tensors;
}

Json algorithm_of(const Layer& layer) {
  if (layer.weight.format == Format::kNvfp4) return layer.input_scale ? "NVFP4" : "W4A16_NVFP4";
  if (fp8_blocks(layer.weight) == Fp8Blocks::kRow) return "FP8_PER_CHANNEL_PER_TOKEN";
  if (!layer.input_scale) {
    fail(
        "modelopt's fp8 with one scale needs calibrated activations, which {:?} lacks; use "
        "compressed-tensors",
        layer.name);
  }
  return "FP8";
}

Json configure(const Contents& contents) {
  const Layer& first = contents.layers.front();
  Json weights = {{"type", "float"}, {"num_bits", code_bits(first.weight.format)}, {"dynamic", false}};
  if (first.weight.format == Format::kNvfp4) weights["group_size"] = Nvfp4::kBlockSize;
  Json group = {{"weights", weights}, {"targets", Json::array({"Linear"})}};
  if (first.input_scale) group["input_activations"] = weights;
  return {{"quant_method", kModelOpt.method},
          {"quant_algo", common_to_all(contents, kModelOpt, algorithm_of)},
          {"producer", {{"name", "modelopt"}, {"version", text("nybble {}", version())}}},
          {"config_groups", {{"group_0", group}}},
          {"ignore", contents.dense_modules}};
}

}  // namespace
}  // namespace modelopt

const Dialect kModelOpt = {.name = "modelopt",
                           .method = "modelopt",
                           .unsupported = modelopt::unsupported,
                           .read = modelopt::read,
                           .objection = modelopt::objection,
                           .store = modelopt::store,
                           .configure = modelopt::configure};

Json modelopt_cache_algorithm(const Json& quantization) {
  if (!string_of(member(quantization, "quant_method")).starts_with(kModelOpt.method)) return {};
  if (const Json& named = member(quantization, "kv_cache_quant_algo"); !named.is_null()) return named;
  const Json& scheme = member(quantization, "kv_cache_scheme");
  if (member(scheme, "type") == "float" && member(scheme, "num_bits") == 8) return "FP8";
  return scheme.is_string() ? scheme : Json();
}

Json modelopt_side_config(const Json& quantization) {
  Json fields = {{"quant_algo", member(quantization, "quant_algo")},
                 {"kv_cache_quant_algo", modelopt_cache_algorithm(quantization)},
                 {"exclude_modules", member(quantization, "ignore")}};
  if (string_of(fields["quant_algo"]).ends_with("NVFP4")) fields["group_size"] = Nvfp4::kBlockSize;
  return {{"producer", member(quantization, "producer")}, {"quantization", fields}};
}

}  // namespace nybble::checkpoint
