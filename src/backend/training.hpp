#pragma once

// What fine-tuning asks of a back end. As in backend.hpp, arguments arrive checked and on the call's device.

#include <span>

#include "backend/backend.hpp"
#include "formats/updates.hpp"

namespace nybble {

/// A parameter, its gradient and its optimizer's state. Each is contiguous, and aligned to its element.
struct Trainable {
  void* values = nullptr;
  const void* gradients = nullptr;
  void* codes = nullptr;     ///< A byte for each moment of each element.
  float* scales = nullptr;   ///< One for each moment of each kMomentBlock elements.
  int64_t* steps = nullptr;  ///< How many it has taken. It counts even if there are no elements.
  int64_t numel = 0;
  uint32_t stream = 0;  ///< Of random numbers.
  DType dtype = DType::kFloat32;
};

class Training {
 public:
  virtual ~Training() = default;

  /// One step of an optimizer. No two parameters overlap.
  virtual void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
                      const Call& call) const = 0;
};

}  // namespace nybble
