#pragma once

// What Turing (sm_75) lacks of later GPUs: tensor cores that take bfloat16, and asynchronous copies. A kernel
// that needs either says so in a member `suits(code)`. It is then not compiled for other targets, and its
// plan must decline them.

#include <type_traits>

#include "gpu/runtime.hpp"

namespace nybble::gpu {

constexpr bool is_turing(device::Target code) {
  return code.vendor == device::Vendor::kNvidia && !code.at_least(device::sm(80));
}

constexpr bool has_async_copies(device::Target code) { return !is_turing(code); }

/// Of the two 16-bit types, as is the next.
constexpr bool tensor_cores_take(device::Target code, DType dtype) {
  return dtype == DType::kFloat16 || !is_turing(code);
}

template <class T>
constexpr bool tensor_cores_take(device::Target code) {
  return tensor_cores_take(code, std::is_same_v<T, Float16> ? DType::kFloat16 : DType::kBFloat16);
}

template <class Kernel>
constexpr bool is_compiled_for(device::Target code) {
  if constexpr (requires { Kernel::suits(code); })
    return code.is_host() || Kernel::suits(code);
  else
    return true;
}

}  // namespace nybble::gpu
