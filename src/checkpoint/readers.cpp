#include "checkpoint/readers.hpp"

#include <algorithm>

#include "checkpoint/dialects/compressed_integers.hpp"
#include "checkpoint/dialects/patterns.hpp"
#include "models/loaded_names.hpp"

namespace nybble::checkpoint {
namespace {

/// Whether any run of the weight's rows, with the same run of each other part, is a weight too.
bool has_only_row_parts(const QuantizedTensor& q) {
  return !q.global_scale && !has_integer_codes(q.format) && q.block_size.rows == 1 &&
         blocking_of(q.format) != Blocking::kFlat;
}

bool is_of_expert(const Layer& layer) { return !experts_holding(module_of(layer.name)).empty(); }

bool is_embedding(const Layer& layer, const Architecture& architecture) {
  return table_of(layer.name, layer.weight.shape, architecture) == Table::kInputs;
}

/// transformers decodes the experts of most families into one stack, with code of its own.
std::string_view trouble_with_expert(const Layer& layer, const Dialect& dialect) {
  const QuantizedTensor& q = layer.weight;
  if (has_integer_codes(q.format)) {
    const bool is_plain = !q.zero_points && !layer.quantizes_inputs();
    return is_plain ? "" : "misreads experts with zero points or quantized activations";
  }
  if (&dialect == &kBitsandbytes || q.global_scale) return "misreads experts in this format and dialect";
  // For codes of 8 bits, that code multiplies by the stored scales as they lie.
  const bool has_blocks = q.block_size.cols != BlockSize::kWhole;
  if (&dialect == &kCompressedTensors && code_bits(q.format) == 8 && has_blocks)
    return "misreads experts in this dialect if they have 8 bits and are in blocks";
  return {};
}

std::string_view trouble_with(const Layer& layer, const Dialect& dialect, const Architecture& architecture,
                              bool has_dense_experts) {
  if (&dialect == &kModelOpt) return "does not read the modelopt dialect";
  if (is_embedding(layer, architecture)) return "does not load a quantized embedding";
  // It hands these to GPTQModel.
  if (dialect.method == kGptq.method || &dialect == &kAwq) return {};
  if (layer.weight.shape.size() == 3) {
    if (!dialect.stacks_experts) return "has no layout for these stacked experts";
    return architecture.model_type == "gpt_oss" ? "" : "reads this dialect only for gpt-oss";
  }
  if (&dialect != &kBitsandbytes && is_transposed(layer.name, architecture, {}))
    return "reads quantized Conv1D layers only as nf4 or fp4";
  const Format format = layer.weight.format;
  if (std::ranges::count(architecture.misread_in, dialect.name) > 0)
    return "cannot load this family in this dialect";
  if (std::ranges::count(architecture.misread_in, name_of(format)) > 0)
    return "cannot load this family in this format";
  const std::string module = module_of(layer.name);
  if (models::loaded_paths(module, architecture).size() > 1) {
    if (!has_only_row_parts(layer.weight))
      return "cuts some of this model's layers apart, and not their scales";
    if (facts_of(format).has_byte_scales() && layer.dtype != DType::kBFloat16)
      return "decodes this model only to bfloat16";
  }
  if (architecture.unstacks_experts && &dialect != &kDeepSeek)
    return has_dense_experts ? "drops this family's unquantized experts from a quantized model" : "";
  if (has_dense_experts && &dialect == &kCompressedTensors &&
      (code_bits(format) == 4 || has_integer_codes(format)))
    return "drops unquantized experts from a model with layers of 4 bits or of integers";
  return experts_holding(module).empty() ? "" : trouble_with_expert(layer, dialect);
}

std::string_view trouble_in_vllm(const Layer& layer, const Dialect& dialect,
                                 const Architecture& architecture) {
  const QuantizedTensor& q = layer.weight;
  if (&dialect == &kBitsandbytes) return "no longer reads the bitsandbytes dialect";
  if (q.shape.size() == 3 && !dialect.stacks_experts) return "has no layout for these stacked experts";
  if (is_embedding(layer, architecture) &&
      (!has_integer_codes(q.format) || q.zero_points || architecture.ties_head != false))
    return "reads a quantized embedding only in symmetric integers, with a head of its own";
  if (q.group_index) return "no longer reads act-order";
  if (q.zero_points && dialect.method == kGptq.method) return "reads GPTQ only without zero points";
  if (has_integer_codes(q.format) && q.block_size.rows != 1 && !layer.quantizes_inputs())
    return "reads integers only in groups or rows";
  if (has_integer_codes(q.format) && layer.quantizes_inputs() && is_of_expert(layer)) {
    if (layer.input_type() == Activations::kFp8 && (q.shape[0] % 256 != 0 || q.shape[1] % 256 != 0))
      return "reads int4 experts with fp8 activations only if their sides are multiples of 256";
    if (layer.input_type() == Activations::kInt8 &&
        (q.format != Format::kInt8 || !compressed_tensors::has_byte_codes(layer) || q.block_size.rows != 1))
      return "reads experts with int8 activations only in symmetric int8 rows";
  }
  // It transposes whatever is called `weight` there, codes included.
  if (is_transposed(layer.name, architecture, {}) && dialect.store(layer).contains(layer.name))
    return "misreads these Conv1D layers";
  return {};
}

std::string_view trouble_in_sglang(const Layer& layer, const Dialect& dialect,
                                   const Architecture& /*unused*/) {
  const QuantizedTensor& q = layer.weight;
  if (&dialect != &kCompressedTensors) return {};
  if (layer.quantizes_inputs() && has_integer_codes(q.format)) {
    const bool is_w8a8 = q.format == Format::kInt8 && compressed_tensors::has_byte_codes(layer);
    if (!is_of_expert(layer))
      return is_w8a8 ? "" : "reads dense integer layers with 8-bit activations only in symmetric int8 rows";
    const bool is_w4a8 = q.format == Format::kInt4 && q.block_size.cols == 128 && !q.zero_points;
    return is_w4a8 ? "" : "reads integer experts with 8-bit activations only in symmetric int4 groups of 128";
  }
  if (q.format == Format::kMxfp8 && is_of_expert(layer)) return "does not read mxfp8 experts";
  if (layer.quantizes_inputs()) return {};
  if (q.format == Format::kMxfp8) return "does not read mxfp8 weights with 16-bit activations";
  if (q.format == Format::kFp8 && fp8_blocks(q) == Fp8Blocks::kRectangle && !is_of_expert(layer))
    return "reads fp8 rectangles only in the deepseek dialect";
  return {};
}

}  // namespace

std::map<std::string, std::string> engine_notes(const std::vector<Layer>& layers, const Dialect& dialect,
                                                const Architecture& architecture) {
  std::map<std::string, std::string> notes;
  const auto check = [&](const char* engine, auto trouble_in, std::string_view remedy) {
    for (const Layer& layer : layers) {
      const std::string_view trouble = trouble_in(layer, dialect, architecture);
      if (trouble.empty()) continue;
      notes[engine] = text("{} {}{}", engine, trouble, remedy);
      return;
    }
  };
  check("vLLM", trouble_in_vllm, "; serve this with `--quantization nybble`");
  check("SGLang", trouble_in_sglang, "");
  // It looks for their layout at the top of the config, which then says "mixed-precision".
  const auto is_w4a8_expert = [](const Layer& layer) {
    return layer.weight.format == Format::kInt4 && layer.quantizes_inputs() && is_of_expert(layer);
  };
  const auto has_other_layout = [](const Layer& layer) {
    return !has_integer_codes(layer.weight.format) || compressed_tensors::has_byte_codes(layer);
  };
  if (std::ranges::any_of(layers, is_w4a8_expert) && std::ranges::any_of(layers, has_other_layout))
    notes.emplace("SGLang", "SGLang does not read int4 experts with 8-bit activations beside other formats");
  return notes;
}

std::vector<std::string> reader_notes(const std::vector<Layer>& layers, const Tensors& dense,
                                      const Dialect& dialect, const Architecture& architecture) {
  // It has a reader for bitsandbytes alone, which cannot tell Flux's last proj_out from those in its blocks.
  if (architecture.is_diffusers) return {"call nybble.enable() before diffusers loads this"};
  // In the form that transformers loses: apart where it would stack them, or the reverse.
  const bool has_dense_experts = std::ranges::any_of(dense, [&](const auto& entry) {
    const auto& [name, tensor] = entry;
    if (!is_layer(name, tensor.shape())) return false;
    return architecture.unstacks_experts ? tensor.shape().size() == 3
                                         : !experts_holding(module_of(name)).empty();
  });
  for (const Layer& layer : layers) {
    const std::string_view trouble = trouble_with(layer, dialect, architecture, has_dense_experts);
    if (!trouble.empty()) return {text("transformers {}; load this with nybble.from_pretrained", trouble)};
  }
  return {};
}

}  // namespace nybble::checkpoint
