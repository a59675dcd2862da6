#include "checkpoint/inputs.hpp"

#include "checkpoint/dialects/common.hpp"

namespace nybble::checkpoint {
namespace {

constexpr std::string_view kPermitLater =
    "permit them where the model runs: from_pretrained takes `activations`, and nybble's plug-in for vLLM "
    "`nybble_activations`";

bool can_say_inputs(const Layer& layer, const Dialect& dialect) {
  const Format format = layer.weight.format;
  if (!has_integer_codes(format) && !layer.inputs.are_unlike_weights) return true;
  if (&dialect != &kCompressedTensors || layer.input_type() == Activations::kExact) return false;
  if (has_integer_codes(format)) return layer.quantizes_inputs();
  return format == Format::kMxfp4 && layer.input_type() == Activations::kFp8 && layer.inputs.are_dynamic;
}

/// Why neither vLLM nor SGLang reads such weights with these activations, and the remedy. Empty if one does.
std::string objection_to_pair(const QuantizedTensor& q, Activations type) {
  if (q.format == Format::kNvfp4)
    return text("no engine's config pairs nvfp4 with them; use mxfp4 or int4, or {}", kPermitLater);
  if (type == Activations::kInt8) {
    if (!has_integer_codes(q.format)) return "engines pair them only with int4 and int8; use one of those";
    const bool has_one_scale = q.block_size.rows != 1;
    return has_one_scale && (q.format == Format::kInt4 || q.zero_points)
               ? "engines need a scale for each row or group; use one of those block sizes"
               : "";
  }
  if (q.format == Format::kInt4) {
    return q.block_size == BlockSize{1, 128} && !q.zero_points
               ? ""
               : "engines need symmetric groups of 128 beside them; use those, or int8 activations";
  }
  return q.format == Format::kFp8 || q.format == Format::kMxfp8 || q.format == Format::kMxfp4
             ? ""
             : "engines pair them only with fp8, mxfp8, mxfp4 and int4; use one of those";
}

/// DeepSeek's blocks and ModelOpt's rows have dynamic activations in any case.
bool holds_dynamic_inputs(const Dialect& dialect, const QuantizedTensor& q) {
  return &dialect == &kCompressedTensors || &dialect == &kDeepSeek ||
         (&dialect == &kModelOpt && fp8_blocks(q) == Fp8Blocks::kRow);
}

}  // namespace

bool drop_unsayable_inputs(Layer& layer, const Dialect& dialect) {
  if (can_say_inputs(layer, dialect)) return false;
  const bool had_any = layer.quantizes_inputs() || layer.inputs.are_unlike_weights;
  layer.input_scale.reset();
  layer.input_zero_point.reset();
  layer.inputs = {};
  return had_any;
}

void InputsRequest::apply(Layer& layer) {
  const QuantizedTensor& q = layer.weight;
  if (type_ == Activations::kExact || table_of(layer.name, q.shape, architecture_) != Table::kNone) return;
  std::string objection = objection_to_pair(q, type_);
  if (objection.empty() && !holds_dynamic_inputs(dialect_, q)) {
    // Engines read no stack of experts from compressed-tensors.
    objection = text("the dialect {} cannot say so; {}", dialect_.name,
                     dialect_.stacks_experts ? kPermitLater : "use compressed-tensors");
  }
  if (objection.empty()) {
    layer.inputs = {.are_dynamic = true, .are_unlike_weights = code_bits(q.format) == 4, .type = type_};
    is_granted_ = true;
  } else if (refusal_.empty()) {
    refusal_ = text("{} activations cannot be recorded for {:?}, which is {}: {}", name_of(type_), layer.name,
                    name_of(q.format), objection);
  }
}

}  // namespace nybble::checkpoint
