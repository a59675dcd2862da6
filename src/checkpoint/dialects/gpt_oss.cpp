// gpt-oss: stacks of experts in mxfp4, as <name>_blocks [E, N, K / 32, 16] and <name>_scales [E, N, K / 32].
// OpenAI's own files have a dot in place of the underscore.

#include "checkpoint/dialects/common.hpp"
#include "checkpoint/dialects/patterns.hpp"

namespace nybble::checkpoint {
namespace gpt_oss {
namespace {

Shape blocks_shape(const QuantizedTensor& q) { return appended(q.scales.shape(), Mxfp4::kBlockSize / 2); }

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  if (codes.dtype() != DType::kUInt8 || !(name.ends_with("_blocks") || name.ends_with(".blocks"))) return {};
  const Shape& stored = codes.shape();
  if (stored.size() < 3 || stored.size() > 4 || codes.numel() == 0) {
    Parts::refuse(name, text("has shape {}, not [experts, rows, blocks, 16]", stored));
  }
  const Shape shape = appended(leading(stored, 2), stored[stored.size() - 2] * Mxfp4::kBlockSize);
  const std::string stem = without_suffix(name, "blocks").value();
  QuantizedTensor q = outline("load", Format::kMxfp4, shape, DType::kFloat32, {});
  q.codes =
      view_as(parts.take(name, {nullptr, DType::kUInt8, blocks_shape(q)}), DType::kUInt8, q.codes.shape());
  q.scales = parts.take(stem + "scales", q.scales);
  return Layer{.name = stem.substr(0, stem.size() - 1), .weight = q};
}

std::string objection(const QuantizedTensor& weight) {
  if (weight.format != Format::kMxfp4) return lacks_format(weight);
  return weight.shape.size() == 3 ? irregularity(weight) : "it holds only stacks of experts";
}

Tensors store(const Layer& layer) {
  const QuantizedTensor q = canonical(layer.weight);
  const std::string stem = layer.name + (layer.name.ends_with("_weight") ? "." : "_");
  return {{stem + "blocks", view_as(q.codes, DType::kUInt8, blocks_shape(q))}, {stem + "scales", q.scales}};
}

Json configure(const Contents& contents) {
  return {{"quant_method", kGptOss.method}, {"modules_to_not_convert", modules_to_skip(contents)}};
}

}  // namespace
}  // namespace gpt_oss

const Dialect kGptOss = {.name = "gpt-oss",
                         .method = "mxfp4",
                         .stacks_experts = true,
                         .read = gpt_oss::read,
                         .objection = gpt_oss::objection,
                         .store = gpt_oss::store,
                         .configure = gpt_oss::configure};

}  // namespace nybble::checkpoint
