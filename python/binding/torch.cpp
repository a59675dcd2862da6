#include "torch.hpp"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <set>
#include <string>

#include "core/fail.hpp"
#include "ops/operands.hpp"

namespace nybble::python {
namespace {

constexpr size_t kDTypeCount = static_cast<size_t>(DType::kComplex64) + 1;

/// The GPUs that PyTorch knows by one name.
struct TorchGpus {
  const char* name;
  nb::object raw_stream;  ///< From a device's index to its current `Context::stream`.
  nb::list devices;
};

/// Looked up once, because a small multiply spends more time on the host than on the GPU.
struct Torch {
  nb::object module = nb::module_::import_("torch");
  nb::object internals = nb::module_::import_("nybble._core.torch_internals");
  nb::object tensor_type = module.attr("Tensor");
  nb::object empty = module.attr("empty");
  nb::object get_num_threads = module.attr("get_num_threads");
  nb::object cpu = module.attr("device")("cpu");
  nb::object meta = module.attr("device")("meta");
  TorchGpus cuda{"cuda", internals.attr("current_raw_stream")};
  TorchGpus xpu{"xpu", internals.attr("current_raw_queue")};
  nb::set logged;  ///< The causes of slow paths, each of which is said once.
  DeviceType cuda_type = module.attr("version").attr("hip").is_none() ? DeviceType::kCuda : DeviceType::kHip;
  bool has_xpu = !module.attr("version").attr("xpu").is_none();
  std::array<nb::object, kDTypeCount> dtypes;

  nb::object data_ptr = interned("data_ptr");
  nb::object dtype = interned("dtype");
  nb::object get_device = interned("get_device");
  nb::object is_cpu = interned("is_cpu");
  nb::object is_cuda = interned("is_cuda");
  nb::object is_neg = interned("is_neg");
  nb::object is_xpu = interned("is_xpu");
  nb::object shape = interned("shape");
  nb::object stride = interned("stride");

  TorchGpus& gpus_of(Device device) { return device.type == DeviceType::kSycl ? xpu : cuda; }
};

// Never destroyed: the interpreter is gone by the time static destructors run.
Torch* torch = nullptr;

// MinGW frees a thread's variables before it destroys them, so this one must need no destructor.
thread_local detail::Overrides overrides;
static_assert(std::is_trivially_destructible_v<detail::Overrides>);

/// The deleter of memory that a torch tensor owns.
struct TorchMemory {
  nb::handle bytes;

  void operator()(void* /*data*/) const {
    const nb::gil_scoped_acquire acquire;
    bytes.dec_ref();
  }
};

Shape to_shape(const nb::object& sizes) {
  const auto tuple = nb::borrow<nb::tuple>(sizes);
  Shape shape(tuple.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = nb::cast<int64_t>(tuple[axis]);
  return shape;
}

nb::list from_shape(const Shape& shape) {
  nb::list sizes;
  for (const int64_t length : shape) sizes.append(length);
  return sizes;
}

Device device_of(std::string_view argument, nb::handle tensor) {
  const auto index = [&] { return nb::cast<int>(tensor.attr(torch->get_device)()); };
  if (nb::cast<bool>(tensor.attr(torch->is_cuda))) return {torch->cuda_type, index()};
  if (nb::cast<bool>(tensor.attr(torch->is_cpu))) return {};
  if (nb::cast<bool>(tensor.attr(torch->is_xpu))) return {DeviceType::kSycl, index()};
  fail("`{}` is on {}; move it to the CPU or a GPU", argument, nb::str(tensor.attr("device")).c_str());
}

void check_is_tensor(std::string_view argument, nb::handle tensor) {
  if (nb::isinstance(tensor, torch->tensor_type)) return;
  throw nb::type_error(text("`{}` is a {}; pass a tensor", argument, nb::inst_name(tensor).c_str()).c_str());
}

nb::object empty_on(DType dtype, const Shape& shape, nb::handle device) {
  using namespace nb::literals;
  return torch->empty(from_shape(shape), "dtype"_a = from_dtype(dtype), "device"_a = device);
}

std::shared_ptr<void> allocate(Device device, size_t size) {
  const nb::gil_scoped_acquire acquire;
  nb::object bytes = empty(DType::kUInt8, {static_cast<int64_t>(size)}, device);
  void* data = data_of(bytes);
  return {data, TorchMemory{bytes.release()}};
}

void log_slow_path(std::string_view cause) {
  const nb::gil_scoped_acquire acquire;
  const nb::str message(cause.data(), cause.size());
  if (torch->logged.contains(message)) return;
  torch->logged.add(message);
  nb::module_::import_("logging").attr("getLogger")("nybble").attr("warning")("%s", message);
}

/// A tensor over the same memory, which it keeps alive.
nb::object share(const Tensor& tensor) {
  const nb::capsule owner(new Tensor(tensor), [](void* kept) noexcept { delete static_cast<Tensor*>(kept); });
  nb::ndarray<nb::pytorch, uint8_t> bytes(tensor.data(), {static_cast<size_t>(tensor.nbytes())}, owner);
  return bytes.cast().attr("view")(from_dtype(tensor.dtype())).attr("view")(from_shape(tensor.shape()));
}

}  // namespace

void import_torch() {
  torch = new Torch;
  for (size_t i = 0; i < kDTypeCount; ++i) {
    torch->dtypes.at(i) = torch->module.attr(std::string(name_of(static_cast<DType>(i))).c_str());
  }
}

DType to_dtype(std::string_view argument, nb::handle dtype) {
  const auto* found = std::ranges::find_if(torch->dtypes, [&](const auto& known) { return known.is(dtype); });
  if (found == torch->dtypes.end()) {
    fail("`{}` has the type {}, which nybble does not take", argument, nb::repr(dtype).c_str());
  }
  return static_cast<DType>(found - torch->dtypes.begin());
}

nb::object from_dtype(DType dtype) { return torch->dtypes.at(static_cast<size_t>(dtype)); }

bool torch_reaches(Device device) {
  if (device.type == DeviceType::kSycl) return torch->has_xpu;
  return device.type == DeviceType::kCpu || device.type == torch->cuda_type;
}

nb::object from_device(Device device) {
  if (device.type == DeviceType::kCpu) return torch->cpu;
  TorchGpus& gpus = torch->gpus_of(device);
  while (gpus.devices.size() <= static_cast<size_t>(device.index)) {
    gpus.devices.append(torch->module.attr("device")(gpus.name, gpus.devices.size()));
  }
  return gpus.devices[device.index];
}

void* data_of(nb::handle tensor) {
  return reinterpret_cast<void*>(nb::cast<std::uintptr_t>(tensor.attr(torch->data_ptr)()));
}

Tensor to_tensor(std::string_view argument, nb::handle tensor) {
  check_is_tensor(argument, tensor);
  if (nb::cast<bool>(tensor.attr(torch->is_neg)())) {
    fail("`{}` is a lazily negated view; call resolve_neg() on it", argument);
  }
  const Device device = device_of(argument, tensor);
  return {data_of(tensor), to_dtype(argument, tensor.attr(torch->dtype)), to_shape(tensor.attr(torch->shape)),
          device, to_shape(tensor.attr(torch->stride)())};
}

std::optional<Tensor> to_optional_tensor(std::string_view argument, nb::handle tensor) {
  if (tensor.is_none()) return {};
  return to_tensor(argument, tensor);
}

Tensor to_outline(std::string_view argument, nb::handle tensor) {
  check_is_tensor(argument, tensor);
  return {nullptr, to_dtype(argument, tensor.attr(torch->dtype)), to_shape(tensor.attr(torch->shape))};
}

nb::object from_tensor(const Tensor& tensor, bool as_outline) {
  if (as_outline) return empty_on(tensor.dtype(), tensor.shape(), torch->meta);
  if (tensor.numel() == 0) return empty(tensor.dtype(), tensor.shape(), tensor.device());
  const auto* memory = std::get_deleter<TorchMemory>(tensor.owner());
  if (memory != nullptr && tensor.data() == tensor.owner().get() && tensor.is_contiguous()) {
    // Unlike `view(shape)`, this leaves autograd no base tensor to track.
    return memory->bytes.attr("view")(from_dtype(tensor.dtype())).attr("resize_")(from_shape(tensor.shape()));
  }
  if (tensor.owner() && tensor.device().type == DeviceType::kCpu && is_dense(tensor)) return share(tensor);
  nb::object copy = empty(tensor.dtype(), tensor.shape(), tensor.device());
  const Tensor target = to_tensor("copy", copy);
  run_on(tensor.device(),
         [&](const Context& context) { Operation("copy", tensor.device(), context).copy(tensor, target); });
  return copy;
}

nb::object empty(DType dtype, const Shape& shape, Device device) {
  return empty_on(dtype, shape, from_device(device));
}

Context torch_context(Device device) {
  Context context{.allocator = allocate, .overrides = overrides, .on_slow_path = log_slow_path};
  if (device.type == DeviceType::kCpu) {
    context.threads = nb::cast<int>(torch->get_num_threads());
  } else {
    const nb::object stream = torch->gpus_of(device).raw_stream(device.index);
    context.stream = reinterpret_cast<void*>(nb::cast<std::uintptr_t>(stream));
  }
  return context;
}

void set_overrides(std::string_view kernel, int split_k, bool serial_launches) {
  static std::set<std::string> names;  // Guarded by the interpreter's lock.
  overrides = {*names.emplace(kernel).first, split_k, serial_launches};
}

}  // namespace nybble::python
