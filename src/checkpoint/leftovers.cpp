#include "checkpoint/leftovers.hpp"

#include <algorithm>

#include "checkpoint/dialects/common.hpp"

namespace nybble::checkpoint {
namespace {

bool names_a_scale(std::string_view words) {
  return std::ranges::any_of(std::array{"scale", "absmax", "quant_map", "quant_state"},
                             [&](const char* word) { return words.find(word) != std::string_view::npos; });
}

bool has_scale_beside_it(const Parts& parts, const std::string& name) {
  const std::string prefix = name.ends_with(".weight") ? module_of(name) + "." : name;
  for (auto next = parts.tensors().lower_bound(prefix);
       next != parts.tensors().end() && next->first.starts_with(prefix); ++next) {
    if (names_a_scale(next->first.substr(prefix.size()))) return true;
  }
  return false;
}

/// FP8 may also be a plain type, to which weights were cast without scaling. Scaling shows in the values,
/// because it takes the largest of them to the top of the type's range.
bool reaches_top_of_range(const Tensor& tensor) {
  if (tensor.dtype() != DType::kFloat8E4M3 && tensor.dtype() != DType::kFloat8E5M2) return false;
  const uint32_t top = tensor.dtype() == DType::kFloat8E4M3 ? E4M3::kMaxCode : E5M2::kMaxCode;
  const bool reaches =
      std::ranges::any_of(std::span(tensor.data<uint8_t>(), static_cast<size_t>(tensor.numel())),
                          [&](uint8_t code) { return (code & 0x7FU) == top; });
  release_pages(tensor);
  return reaches;
}

}  // namespace

bool must_be_codes(const std::string& name, const Tensor& tensor) {
  if (is_floating(tensor.dtype()) || tensor.dtype() == DType::kFloat64) return false;
  return is_layer(name, tensor.shape()) || name.ends_with(".weight") || name.ends_with(".weight_packed");
}

std::optional<std::string> parameter_scaled_by(const Parts& parts, const std::string& name) {
  if (const auto module = without_suffix(name, ".scale_weight")) {
    return parts.find(*module + ".weight") == nullptr ? std::nullopt : std::optional(*module + ".weight");
  }
  // A parameter is called `weight`, except that stacks of experts end in `_weight` or `_proj`.
  for (const std::string_view ending : {"weight", "_proj"}) {
    const size_t at = name.rfind(ending);
    if (at == std::string::npos) continue;
    std::string stem = name.substr(0, at + ending.size());
    const std::string rest = name.substr(stem.size());
    const bool is_weight = stem == "weight" || stem.ends_with(".weight");
    const bool is_suffix = rest.starts_with('_') ? rest.find('.') == std::string::npos
                                                 : rest.starts_with('.') && (is_weight || rest == ".scales");
    const bool is_for_inputs = rest.starts_with("_input") || rest.starts_with("_activation");
    if (is_suffix && names_a_scale(rest) && !is_for_inputs && (is_weight || is_expert(stem))) return stem;
  }
  return {};
}

void refuse_unused_scale(const Parts& parts, const std::string& name, const std::string& parameter) {
  const Tensor* scaled = parts.find(parameter);
  if (scaled == nullptr && parts.find(parameter + "_packed") == nullptr) {
    Parts::refuse(name, text("has no codes to scale: {:?} is absent", parameter));
  }
  const std::string reason = scaled != nullptr && is_floating(scaled->dtype())
                                 ? text("is {}, not codes", name_of(scaled->dtype()))
                                 : "is in no format that has such a scale";
  Parts::refuse(name, text("would be left unused: {:?} {}; remove it if the weight does not need it",
                           parameter, reason));
}

void check_not_codes(const Parts& parts, const std::string& name, bool model_is_quantized) {
  const Tensor& tensor = parts.tensors().at(name);
  if (is_floating(tensor.dtype()) || tensor.dtype() == DType::kFloat64) return;
  const bool is_weight = must_be_codes(name, tensor);
  const bool may_be_codes = is_weight || (size_of(tensor.dtype()) == 1 && tensor.shape().size() > 1);
  if ((is_weight && (model_is_quantized || reaches_top_of_range(tensor))) ||
      (may_be_codes && has_scale_beside_it(parts, name))) {
    Parts::refuse(
        name, text("is {} of shape {}: misshapen, without its scales, or in a scheme that nybble cannot run",
                   name_of(tensor.dtype()), tensor.shape()));
  }
}

}  // namespace nybble::checkpoint
