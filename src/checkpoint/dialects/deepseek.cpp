// DeepSeek's block FP8: weight, and weight_scale_inv, which multiplies despite its name. DeepSeek's own
// inference code calls it `scale`, and so do V4's checkpoints, where it may be exponents.
//
// Two more schemes use the same names, and are only read. V4's experts are mxfp4, two codes to an int8.
// MiniMax's models have the quant_method "mxfp8", and exponents stored as uint8.

#include "checkpoint/dialects/common.hpp"
#include "checkpoint/dialects/patterns.hpp"

namespace nybble::checkpoint {
namespace deepseek {
namespace {

std::string unsupported(const ModelFiles& files) {
  // GPTQModel uses the same quant_method and the same names.
  return member(files.quantization, "weight_scale_semantics").is_null()
             ? ""
             : "GPTQModel's fp8, whose weight_scale_inv divides";
}

/// Empty unless the files hold this weight's scales under one of this dialect's names.
std::string scales_of(const Parts& parts, const std::string& name) {
  if (parts.find(name + "_scale_inv") != nullptr) return name + "_scale_inv";
  if (parts.find(name + "_scale") != nullptr) return {};
  // Any module might have a parameter of the first name, so a config or its type must vouch for it. Quark
  // copies the layers that it leaves alone. The second name is Mistral's.
  const bool is_declared = parts.method() == kDeepSeek.method || parts.method() == kQuark.method;
  for (const char* leaf : {".scale", ".qscale_weight"}) {
    const Tensor* scales = parts.find(module_of(name) + leaf);
    if (scales != nullptr && (is_declared || scales->dtype() == DType::kFloat8E8M0))
      return module_of(name) + leaf;
  }
  return {};
}

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  const bool is_fp8 = holds_codes(name, codes, DType::kFloat8E4M3);
  if (!is_fp8 && !holds_codes(name, codes, DType::kInt8) && !holds_codes(name, codes, DType::kUInt8))
    return {};
  std::string scales = scales_of(parts, name);
  const bool is_declared = parts.method() == kDeepSeek.method || parts.method() == kMiniMax.method;
  // So that the fault names what is absent.
  if (scales.empty() && is_fp8 && is_declared && parts.find(name + "_scale") == nullptr)
    scales = name + "_scale_inv";
  if (scales.empty() || (!is_fp8 && is_floating(parts.find(scales)->dtype()))) return {};
  Layer layer = is_fp8 ? read_e4m3(parts, name, scales) : read_mxfp4(parts, name, scales);
  layer.inputs.are_dynamic = is_fp8;
  return layer;
}

std::optional<Layer> read_minimax(Parts& parts, const std::string& name, const Tensor& codes) {
  return parts.method() == kMiniMax.method ? read(parts, name, codes) : std::nullopt;
}

std::string objection(const QuantizedTensor& weight) {
  if (weight.format != Format::kFp8) return lacks_format(weight);
  return weight.block_size.rows > 0 && weight.block_size.cols > 0
             ? ""
             : "its blocks are rectangles, such as 128 x 128";
}

Tensors store(const Layer& layer) {
  const QuantizedTensor q = canonical(layer.weight);
  Tensors tensors = {{layer.name, q.codes}, {layer.name + "_scale_inv", widened(q.scales)}};
  store_input_scale(layer, kDeepSeek, {}, tensors);
  return tensors;
}

Json scheme_of(const Layer& layer) {
  return {{"weight_block_size", {layer.weight.block_size.rows, layer.weight.block_size.cols}},
          {"activation_scheme", layer.input_scale ? "static" : "dynamic"}};
}

Json configure(const Contents& contents) {
  Json config = common_to_all(contents, kDeepSeek, scheme_of);
  config["quant_method"] = kDeepSeek.method;
  config["fmt"] = "e4m3";
  config["modules_to_not_convert"] = modules_to_skip(contents);
  return config;
}

}  // namespace
}  // namespace deepseek

const Dialect kDeepSeek = {.name = "deepseek",
                           .method = "fp8",
                           .fp8_block_size = {128, 128},
                           .unsupported = deepseek::unsupported,
                           .read = deepseek::read,
                           .objection = deepseek::objection,
                           .store = deepseek::store,
                           .configure = deepseek::configure};

const Dialect kMiniMax = {.name = "mxfp8", .method = "mxfp8", .read = deepseek::read_minimax};

}  // namespace nybble::checkpoint
