#include "checkpoint/readers.hpp"

#include <algorithm>

#include "checkpoint/dialects/common.hpp"
#include "checkpoint/dialects/patterns.hpp"
#include "models/loaded_names.hpp"

namespace nybble::checkpoint {
namespace {

bool matches_one_of(const std::vector<std::string_view>& patterns, const Layer& layer) {
  return std::ranges::any_of(patterns,
                             [&](std::string_view pattern) { return matches(pattern, layer.name); });
}

/// Whether any run of the weight's rows, with the same run of each other part, is a weight too.
bool has_only_row_parts(const QuantizedTensor& q) {
  return !q.global_scale && q.block_size.rows == 1 && blocking_of(q.format) != Blocking::kFlat;
}

/// transformers decodes the experts of most families into one stack, with code of its own.
std::string_view trouble_with_expert(const Layer& layer, const Dialect& dialect, bool some_are_dense) {
  const QuantizedTensor& q = layer.weight;
  if (&dialect == &kBitsandbytes || q.global_scale) return "misreads experts in this format and dialect";
  if (&dialect != &kCompressedTensors) return {};
  if (q.format != Format::kFp8 ? code_bits(q.format) == 8 : fp8_blocks(q) == Fp8Blocks::kRectangle)
    return "misreads experts in blocks of this size and dialect";
  if (some_are_dense && code_bits(q.format) == 4) return "drops unquantized experts when others have 4 bits";
  return {};
}

std::string_view trouble_with(const Layer& layer, const Dialect& dialect, const Architecture& architecture,
                              bool has_dense_experts) {
  if (&dialect == &kModelOpt) return "does not read the modelopt dialect";
  if (layer.weight.shape.size() == 3) {
    if (!dialect.stacks_experts) return "has no layout for these stacked experts";
    return architecture.model_type == "gpt_oss" ? "" : "reads this dialect only for gpt-oss";
  }
  if (&dialect != &kBitsandbytes && is_transposed(layer.name, architecture, {}))
    return "reads quantized Conv1D layers only as nf4 or fp4";
  if (&dialect != &kCompressedTensors && matches_one_of(architecture.linear_subclasses, layer))
    return "reads this model's subclass of Linear only in the compressed-tensors dialect";
  if (matches_one_of(architecture.misread, layer))
    return "cannot load or run some of this model's layers quantized";
  const std::string module = module_of(layer.name);
  if (!has_only_row_parts(layer.weight) && models::loaded_paths(module, architecture).size() > 1)
    return "cuts some of this model's layers apart, and not their scales";
  const bool stays_apart = architecture.unstacks_experts && &dialect == &kCompressedTensors;
  if (experts_holding(module).empty() || stays_apart) return {};
  return trouble_with_expert(layer, dialect, has_dense_experts);
}

}  // namespace

std::vector<std::string> reader_notes(const std::vector<Layer>& layers, const Tensors& dense,
                                      const Dialect& dialect, const Architecture& architecture) {
  const bool has_dense_experts = std::ranges::any_of(dense, [](const auto& entry) {
    return is_layer(entry.first, entry.second.shape()) && !experts_holding(module_of(entry.first)).empty();
  });
  for (const Layer& layer : layers) {
    const std::string_view trouble = trouble_with(layer, dialect, architecture, has_dense_experts);
    if (!trouble.empty()) return {text("transformers {}; load this with nybble.from_pretrained", trouble)};
  }
  return {};
}

}  // namespace nybble::checkpoint
