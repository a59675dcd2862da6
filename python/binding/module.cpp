// nybble._native: the operations on torch tensors, with positional arguments and no autograd.

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "blocks.hpp"
#include "calibration.hpp"
#include "checkpoint.hpp"
#include "core/shape.hpp"
#include "formats.hpp"
#include "nybble/nybble.hpp"
#include "ops/packing.hpp"
#include "quantized.hpp"
#include "slicing.hpp"
#include "training.hpp"

namespace nybble::python {
namespace {

/// The host half of a packed weight.
struct Layout {
  QuantizedTensor parts;
  PackHints hints;
};

// Hints never outlive the build that made them, so Python holds their bytes and knows nothing of them.
static_assert(std::is_trivially_copyable_v<PackHints>);

Layout to_layout(nb::handle outline, const nb::bytes& hints) {
  Layout layout{check_parts("pack", "q", to_quantized("q", outline, to_outline))};
  if (hints.size() == sizeof(PackHints)) std::memcpy(&layout.hints, hints.data(), sizeof(PackHints));
  return layout;
}

/// `given` holds the options that are tensors, in the order of Python's `Given`. `read` converts each.
QuantizeOptions to_options(nb::handle given, decltype(to_tensor)* read, nb::handle block_size,
                           std::string_view scale_rule, bool scale_divides, bool double_quant,
                           nb::handle scale_layout, bool symmetric) {
  const auto tensor = [&](int index, std::string_view name) {
    const nb::object value = given[index];
    return value.is_none() ? std::nullopt : std::optional(read(name, value));
  };
  return {.block_size = to_block_size(block_size),
          .scale_rule = parse_scale_rule(scale_rule),
          .global_scale = tensor(0, "global_scale"),
          .global_scale_divides = scale_divides,
          .double_quant = double_quant,
          .scale_layout = to_scale_layout(scale_layout),
          .scales = tensor(1, "scales"),
          .symmetric = symmetric,
          .zero_points = tensor(2, "zero_points"),
          .group_index = tensor(3, "group_index")};
}

/// Of `x`, or of silu(x) * up. With `out`, returns nothing.
nb::object quantize_tensor(nb::handle x, nb::handle up, nb::handle given, std::string_view format_name,
                           nb::handle block_size, std::string_view scale_rule, bool scale_divides,
                           bool double_quant, nb::handle scale_layout, bool symmetric, nb::handle out) {
  const Tensor values = to_tensor(up.is_none() ? "x" : "gate", x);
  const std::optional<Tensor> factors = to_optional_tensor("up", up);
  const Format format = parse_format(format_name);
  QuantizeOptions options = to_options(given, to_tensor, block_size, scale_rule, scale_divides, double_quant,
                                       scale_layout, symmetric);
  if (!out.is_none()) options.out = to_quantized("out", out);
  const QuantizedTensor q = run_on(values.device(), [&](const Context& context) {
    return factors ? silu_mul_quantize(values, *factors, format, options, context)
                   : quantize(values, format, options, context);
  });
  if (options.out) return nb::none();
  return from_quantized(q);
}

/// What `quantize_tensor` would return, on the meta device.
nb::dict outline_of(const Shape& shape, nb::handle dtype, nb::handle given, std::string_view format,
                    nb::handle block_size, std::string_view scale_rule, bool scale_divides, bool double_quant,
                    nb::handle scale_layout, bool symmetric) {
  const QuantizeOptions options = to_options(given, to_outline, block_size, scale_rule, scale_divides,
                                             double_quant, scale_layout, symmetric);
  return from_quantized(outline("quantize", parse_format(format), shape, to_dtype("x", dtype), options),
                        true);
}

template <class Weight>
nb::object dequantize_weight(const Weight& w, Device device, nb::handle dtype, nb::handle out) {
  if (out.is_none()) {
    const DType type = to_dtype("dtype", dtype);
    return from_tensor(run_on(device, [&](const Context& context) { return dequantize(w, type, context); }));
  }
  const Tensor target = to_tensor("out", out);
  run_on(device, [&](const Context& context) { dequantize(w, target, context); });
  return nb::borrow(out);
}

/// The storage, the outline of the parts, and the hints.
nb::tuple pack_tensor(nb::handle q) {
  const QuantizedTensor parts = to_quantized("q", q);
  const PackedWeight w =
      run_on(parts.codes.device(), [&](const Context& context) { return pack(parts, context); });
  const detail::Packing& packing = w.packing();
  return nb::make_tuple(from_tensor(packing.storage), from_quantized(packing.parts, true),
                        nb::bytes(&packing.view.hints, sizeof(PackHints)));
}

template <class Input>
nb::object multiply(const Input& x, const Shape& x_shape, DType default_dtype, const PackedWeight& w,
                    nb::handle offsets, nb::handle bias, nb::handle out, nb::handle out_dtype,
                    Activations activations = Activations::kExact) {
  LinearOptions options{.activations = activations};
  if (!out_dtype.is_none()) options.out_dtype = to_dtype("out_dtype", out_dtype);
  const DType dtype = options.out_dtype.value_or(default_dtype);
  nb::object result = nb::borrow(out);
  // Allocating the result in its final type and shape is quicker than giving bytes a type afterwards.
  if (out.is_none() && !x_shape.empty() && is_floating(dtype)) {
    result = empty(dtype, appended(leading(x_shape, 1), w.packing().view.quantized.rows), w.device());
  }
  options.out = to_optional_tensor("out", result);
  const std::optional<Tensor> ends = to_optional_tensor("offsets", offsets);
  const std::optional<Tensor> addend = to_optional_tensor("bias", bias);
  run_on(w.device(), [&](const Context& context) {
    ends ? grouped_linear(x, w, *ends, addend, options, context) : linear(x, w, addend, options, context);
  });
  return result;
}

nb::object multiply_plain(nb::handle a, nb::handle b, nb::handle scale_a, nb::handle scale_b, int split_k,
                          nb::handle out, nb::handle out_dtype) {
  const Tensor left = to_tensor("a", a);
  const Tensor right = to_tensor("b", b);
  GemmOptions options{to_optional_tensor("scale_a", scale_a), to_optional_tensor("scale_b", scale_b), split_k,
                      to_optional_tensor("out", out)};
  if (!out_dtype.is_none()) options.out_dtype = to_dtype("out_dtype", out_dtype);
  const Tensor result =
      run_on(left.device(), [&](const Context& context) { return gemm(left, right, options, context); });
  return out.is_none() ? from_tensor(result) : nb::borrow(out);
}

nb::list list_devices() {
  nb::list all;
  for (const DeviceInfo& info : devices()) {
    nb::list kernels;
    for (const KernelInfo& kernel : info.kernels) kernels.append(kernel.name);
    if (torch_reaches(info.device)) all.append(nb::make_tuple(nb::str(from_device(info.device)), kernels));
  }
  return all;
}

void translate_error(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const ArgumentError& bad_argument) {
    PyErr_SetString(PyExc_ValueError, bad_argument.what());
  }
}

void define_operations(nb::module_& module) {
  const nb::class_<PackedWeight> packed(module, "PackedWeight");
  nb::class_<Layout>(module, "Layout").def("assemble", [](const Layout& layout, nb::handle storage) {
    return detail::assemble(layout.parts, layout.hints, to_tensor("storage", storage));
  });
  module.def("layout", to_layout);
  module.def("check", [](std::string_view operation, std::string_view argument, nb::handle q) {
    return from_quantized(check_parts(operation, argument, to_quantized(argument, q, to_outline)), true);
  });
  module.def("pack", pack_tensor);
  module.def("unpack", [](const PackedWeight& w) {
    return from_quantized(run_on(w.device(), [&](const Context& context) { return unpack(w, context); }));
  });
  define<11>(module, "quantize", quantize_tensor);
  define<10>(module, "outline", outline_of);
  define<3>(module, "dequantize", [](nb::handle q, nb::handle dtype, nb::handle out) {
    const QuantizedTensor parts = to_quantized("q", q);
    return dequantize_weight(parts, parts.codes.device(), dtype, out);
  });
  define<3>(module, "dequantize_packed", [](const PackedWeight& w, nb::handle dtype, nb::handle out) {
    return dequantize_weight(w, w.device(), dtype, out);
  });
  define<7>(module, "linear",
            [](nb::handle x, const PackedWeight& w, nb::handle offsets, nb::handle bias, nb::handle out,
               nb::handle out_dtype, nb::handle activations) {
              const Tensor values = to_tensor("x", x);
              return multiply(values, values.shape(), values.dtype(), w, offsets, bias, out, out_dtype,
                              to_activations(activations));
            });
  define<6>(module, "linear_quantized",
            [](nb::handle x, const PackedWeight& w, nb::handle offsets, nb::handle bias, nb::handle out,
               nb::handle out_dtype) {
              const QuantizedTensor parts = to_quantized("x", x);
              return multiply(parts, parts.shape, DType::kBFloat16, w, offsets, bias, out, out_dtype);
            });
  define<7>(module, "gemm", multiply_plain);
  module.def("set_overrides", set_overrides);
  module.def("devices", list_devices);
  module.def("version", version);
}

}  // namespace
}  // namespace nybble::python

NB_MODULE(_native, module) {
  using namespace nybble::python;
  // Models commonly live until the interpreter exits, and their weights are no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  import_torch();
  define_formats(module);
  define_operations(module);
  define_blocks(module);
  define_slicing(module);
  define_checkpoints(module);
  define_training(module);
  define_calibration(module);
}
