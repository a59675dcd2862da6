#pragma once

// The weights that `Recipe::calibrate` rounds, as `quantize` asks for them while it writes a model.

#include "checkpoint/commands/recipe.hpp"

namespace nybble::checkpoint {

class CalibratedWeights {
 public:
  /// Runs the recipe's calibration, which takes minutes.
  CalibratedWeights(const Recipe& recipe, const CalibrationOrder& order);

  /// The source's tensor `name`, with the parts that `outline` describes. Nothing if it was not calibrated.
  [[nodiscard]] std::optional<Layer> find(const std::string& name, QuantizedTensor outline) const;

 private:
  Tensors parts_;
};

}  // namespace nybble::checkpoint
