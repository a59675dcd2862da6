#pragma once

#include <cmath>

namespace nybble::sim {

/// Blackwell's tensor cores are reported to round toward zero, which is also the harder case for a tolerance.
inline float truncated(double sum) {
  const auto nearest = static_cast<float>(sum);
  const bool grew = std::isfinite(nearest) && std::abs(nearest) > std::abs(sum);
  return grew ? std::nextafter(nearest, 0.0F) : nearest;
}

}  // namespace nybble::sim
