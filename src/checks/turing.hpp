#pragma once

// Turing's tensor cores take only float16.

#include "nybble/info.hpp"
#include "nybble/tensor.hpp"

namespace nybble::checks {

inline bool is_turing(const DeviceInfo& device) { return device.architecture == "sm_75"; }

/// For a test or benchmark that should reach the tensor cores.
inline DType usual_type(const DeviceInfo& device) {
  return is_turing(device) ? DType::kFloat16 : DType::kBFloat16;
}

}  // namespace nybble::checks
