#pragma once

// PyTorch as nybble sees it. Everything goes through its Python interface, so that one build serves every
// version. Each function here needs the GIL.

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>

#include "nybble/quantized.hpp"

namespace nybble::python {

namespace nb = nanobind;

/// An attribute's name, in the form that is quickest to look up.
inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

/// Called once, when the module loads.
void import_torch();

DType to_dtype(std::string_view argument, nb::handle dtype);
nb::object from_dtype(DType dtype);

/// A build of PyTorch has CUDA's devices or ROCm's, and calls either "cuda". It calls SYCL's "xpu".
bool torch_reaches(Device device);
nb::object from_device(Device device);

void* data_of(nb::handle tensor);

/// A view that does not keep `tensor` alive.
Tensor to_tensor(std::string_view argument, nb::handle tensor);
std::optional<Tensor> to_optional_tensor(std::string_view argument, nb::handle tensor);
/// Only the type and shape, so `tensor` may be on the meta device.
Tensor to_outline(std::string_view argument, nb::handle tensor);

/// Shares memory that a `torch_context` allocated or that has an owner on the CPU, and copies any other.
/// `as_outline` gives a meta tensor instead.
nb::object from_tensor(const Tensor& tensor, bool as_outline = false);
nb::object empty(DType dtype, const Shape& shape, Device device);

/// torch's current stream, allocator and thread count. The allocator takes the GIL by itself.
Context torch_context(Device device);

/// Applies to the calling thread's later contexts.
void set_overrides(std::string_view kernel, int split_k, bool serial_launches);

/// Runs `work(context)` without the GIL.
template <class Work>
auto run_on(Device device, Work&& work) {
  const Context context = torch_context(device);
  const nb::gil_scoped_release release;
  return work(context);
}

/// Defines a function of `kCount` arguments, any of which may be None.
template <size_t kCount, class Function>
void define(nb::module_& module, const char* name, Function function) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    module.def(name, function, (static_cast<void>(kIndex), nb::arg().none())...);
  }(std::make_index_sequence<kCount>());
}

}  // namespace nybble::python
