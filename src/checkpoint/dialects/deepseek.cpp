// DeepSeek's block FP8: weight, and weight_scale_inv, which multiplies despite its name. DeepSeek's own
// inference code calls it `scale`.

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

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (!holds_codes(name, codes, DType::kFloat8E4M3)) return {};
  const bool has_inverse = parts.find(name + "_scale_inv") != nullptr;
  const bool declared = parts.method() == kDeepSeek.method && parts.find(name + "_scale") == nullptr;
  if (!declared && !has_inverse) return {};
  const std::string native = module_of(name) + ".scale";
  Layer layer =
      read_e4m3(parts, name, has_inverse || parts.find(native) == nullptr ? name + "_scale_inv" : native);
  layer.dynamic_inputs = true;
  return layer;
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

}  // namespace nybble::checkpoint
