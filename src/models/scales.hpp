#pragma once

// How the scales of a model's weights are chosen.

#include <span>
#include <vector>

#include "nybble/ops.hpp"

namespace nybble::models {

/// The rule that moves real models' predictions least, as docs/accuracy.md measures it.
///
/// `quantize` on one tensor defaults to absmax instead. It also serves activations, which cannot wait for a
/// search, and absmax is the rule under which it gives other libraries' bits.
ScaleRule default_scale_rule(Format format);

/// The nvfp4 global scale of layers that engines fuse. Engines keep one scale for the fused matrix, and do
/// not rescale its parts. Stacks of experts have a scale for each expert.
class SharedScale {
 public:
  /// Makes room for a layer, given the largest magnitude in each of its matrices. False if any is not finite.
  [[nodiscard]] bool include(std::span<const float> largest);

  [[nodiscard]] bool empty() const { return largest_.empty(); }

  /// One for each matrix.
  [[nodiscard]] std::vector<float> values(bool divides) const;

 private:
  std::vector<float> largest_;
};

}  // namespace nybble::models
