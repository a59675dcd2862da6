// AutoAWQ's GEMM layout; qweight.hpp has the tensors. The scaling of channels that gives the method its name
// is already folded into the model's other weights.

#include "checkpoint/dialects/patterns.hpp"
#include "checkpoint/dialects/qweight.hpp"

namespace nybble::checkpoint {
namespace awq {
namespace {

std::optional<Layer> read(Parts& parts, const std::string& name, const Tensor& codes) {
  const bool is_awq = parts.qweight_config().layout == QweightConfig::Layout::kAwq;
  return is_awq ? read_qweight(parts, name, codes) : std::nullopt;
}

std::string objection(const QuantizedTensor& weight) {
  if (weight.format != Format::kInt4) return lacks_format(weight);
  if (weight.group_index) return "it has no act-order; use gptq";
  const std::string reason = qweight_objection(weight);
  return reason.empty() ? irregularity(weight) : reason;
}

Tensors store(const Layer& layer) {
  const QuantizedTensor q = canonical(layer.weight);
  const std::string module = module_of(layer.name);
  // Zero points are interleaved as the codes are, with groups in place of inputs.
  const Tensor zeros = awq_from_words(words_of(transposed_copy(zero_fields_by_group(q)), q.format));
  return {{module + ".qweight", awq_from_words(words_from_codes(q.codes, q.format))},
          {module + ".qzeros", narrowed(zeros, 0, 0, group_count(q))},
          {module + ".scales", scales_by_group(q)}};
}

Json scheme_of(const Layer& layer) { return {{"bits", 4}, {"group_size", layer.weight.block_size.cols}}; }

Json configure(const Contents& contents) {
  Json config = common_to_all(contents, kAwq, scheme_of);
  config.update({{"quant_method", kAwq.method},
                 {"version", "gemm"},
                 {"zero_point", true},
                 {"modules_to_not_convert", modules_to_skip(contents)}});
  return config;
}

}  // namespace
}  // namespace awq

const Dialect kAwq = {.name = "awq",
                      .method = "awq",
                      .has_float16_scales = true,
                      .read = awq::read,
                      .objection = awq::objection,
                      .store = awq::store,
                      .configure = awq::configure};

}  // namespace nybble::checkpoint
