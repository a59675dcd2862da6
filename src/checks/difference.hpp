#pragma once

#include <optional>
#include <string>

#include "nybble/quantized.hpp"

namespace nybble::checks {

/// What is wrong with a result, if anything.
using Fault = std::optional<std::string>;

enum class Match : std::uint8_t {
  kBytes,
  kBits,    ///< All NaNs are alike.
  kValues,  ///< So are both zeros.
};

/// Of tensors on any device. Their shapes may differ, as long as their sizes do not.
Fault difference(const Tensor& found, const Tensor& wanted, Match match = Match::kBits);
Fault difference(const QuantizedTensor& found, const QuantizedTensor& wanted, Match match = Match::kBits);

}  // namespace nybble::checks
