#include "checkpoint/commands/calibrated.hpp"

#include "checkpoint/views.hpp"
#include "ops/parts.hpp"

namespace nybble::checkpoint {

CalibratedWeights::CalibratedWeights(const Recipe& recipe, const CalibrationOrder& order) {
  recipe.calibrate(order);
  parts_ = read_safetensors(order.result).tensors;
}

std::optional<Layer> CalibratedWeights::find(const std::string& name, QuantizedTensor outline) const {
  const auto part_named = [&](std::string_view part) {
    const auto found = parts_.find(text("{}.{}", name, part));
    return found == parts_.end() ? std::nullopt : std::optional(found->second);
  };
  bool is_whole = true;
  for_each_part(outline, [&](std::string_view part, Tensor& wanted) {
    const std::optional<Tensor> found = part_named(part);
    is_whole = is_whole && found && found->numel() == wanted.numel() && found->dtype() == wanted.dtype();
    if (is_whole) wanted = view_as(*found, wanted.dtype(), wanted.shape());
  });
  if (!is_whole) return {};
  return Layer{.name = name, .weight = std::move(outline), .input_scale = part_named("input_scale")};
}

}  // namespace nybble::checkpoint
