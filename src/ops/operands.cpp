#include "ops/operands.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/fail.hpp"
#include "core/shape.hpp"

namespace nybble {
namespace {

bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data()) % static_cast<size_t>(size_of(tensor.dtype())) == 0;
}

/// The first byte, and one past the last.
std::pair<int64_t, int64_t> address_range(const Tensor& tensor) {
  const int64_t size = size_of(tensor.dtype());
  const auto start = reinterpret_cast<std::intptr_t>(tensor.data());
  std::pair<int64_t, int64_t> range{start, start + size};
  for (size_t axis = 0; axis < tensor.shape().size(); ++axis) {
    const int64_t reach = (tensor.shape()[axis] - 1) * tensor.strides()[axis] * size;
    (reach < 0 ? range.first : range.second) += reach;
  }
  return range;
}

/// Conservative: each stride must clear everything that the smaller ones reach.
bool may_repeat_elements(const Tensor& tensor) {
  if (tensor.is_contiguous()) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < tensor.shape().size(); ++axis) {
    if (tensor.shape()[axis] > 1) axes.emplace_back(std::abs(tensor.strides()[axis]), tensor.shape()[axis]);
  }
  std::ranges::sort(axes);
  int64_t reach = 0;
  for (const auto& [stride, length] : axes) {
    if (stride <= reach) return true;
    reach += stride * (length - 1);
  }
  return false;
}

}  // namespace

bool is_dense(const Tensor& tensor) { return tensor.is_contiguous() && is_aligned(tensor); }

std::optional<Rows> as_rows(const Tensor& tensor) {
  const Shape& shape = tensor.shape();
  const Shape& strides = tensor.strides();
  if (!is_aligned(tensor)) return {};
  if (tensor.is_contiguous()) return Rows{tensor.data(), tensor.dtype(), shape.back()};
  if (shape.back() > 1 && strides.back() != 1) return {};
  int64_t stride = 0;
  int64_t rows = 1;
  for (size_t axis = shape.size() - 1; axis-- > 0; rows *= shape[axis]) {
    if (rows == 1) stride = strides[axis];
    if (shape[axis] > 1 && strides[axis] != stride * rows) return {};
  }
  if (stride < shape.back()) return {};
  return Rows{tensor.data(), tensor.dtype(), stride};
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.numel() == 0 || b.numel() == 0) return false;
  const auto [a_begin, a_end] = address_range(a);
  const auto [b_begin, b_end] = address_range(b);
  return a_begin < b_end && b_begin < a_end;
}

void Operation::check_present(std::string_view argument, const Tensor& tensor) const {
  if (tensor.device() != call.device) {
    fail("{}: `{}` is on {}, but the operation runs on {}; move them to one device", name, argument,
         name_of(tensor.device()), name_of(call.device));
  }
  if (tensor.data() == nullptr && tensor.numel() > 0) {
    fail("{}: `{}` has shape {} but a null pointer; give it memory", name, argument, tensor.shape());
  }
}

void Operation::check_floating(std::string_view argument, DType dtype) const {
  if (!is_floating(dtype)) {
    fail("{}: `{}` is {}; use float32, float16 or bfloat16", name, argument, name_of(dtype));
  }
}

void Operation::check_input(std::string_view argument, const Tensor& tensor) const {
  check_present(argument, tensor);
  check_floating(argument, tensor.dtype());
  if (tensor.shape().empty()) fail("{}: `{}` is a scalar; give it at least one axis", name, argument);
}

void Operation::check_output(const Tensor& out, const Shape& shape) const {
  check_input("out", out);
  if (out.shape() != shape) fail("{}: `out` has shape {}; give it shape {}", name, out.shape(), shape);
  if (may_repeat_elements(out)) {
    fail("{}: `out` has strides {}, under which elements share memory; pass a contiguous tensor", name,
         out.strides());
  }
}

Tensor Operation::result(const std::optional<Tensor>& out, std::optional<DType> out_dtype,
                         DType default_dtype, Shape shape) const {
  if (!out) {
    check_floating("out_dtype", out_dtype.value_or(default_dtype));
    return empty(out_dtype.value_or(default_dtype), std::move(shape));
  }
  check_output(*out, shape);
  if (out_dtype && *out_dtype != out->dtype()) {
    fail("{}: `out` is {}, but `out_dtype` is {}; give only one of them", name, name_of(out->dtype()),
         name_of(*out_dtype));
  }
  return *out;
}

Tensor Operation::dense(const Tensor& tensor) const {
  if (is_dense(tensor)) return tensor;
  Tensor result = empty(tensor.dtype(), tensor.shape());
  copy(tensor, result);
  return result;
}

RowTensor Operation::rows(const Tensor& tensor) const {
  if (const std::optional<Rows> view = as_rows(tensor)) return {*view, nullptr};
  const Tensor result = dense(tensor);
  return {{result.data(), result.dtype(), result.shape().back()}, result.owner()};
}

void Operation::copy(const Tensor& from, const Tensor& to) const {
  if (from.numel() > 0 && (from.data() != to.data() || from.strides() != to.strides())) {
    backend.copy(from, to, call);
  }
}

Tensor Tensor::empty(DType dtype, Shape shape, Device device, const Context& context) {
  const auto bytes = static_cast<size_t>(checked_numel(shape) * size_of(dtype));
  std::shared_ptr<void> memory = backend_for(device).scratch(bytes, {device, context});
  void* data = memory.get();
  return {data, dtype, std::move(shape), device, {}, std::move(memory)};
}

Tensor Tensor::to(Device device, const Context& context) const {
  // The stream belongs to one device: the source if that is a GPU, else the destination.
  if (device_.type != DeviceType::kCpu && device.type != DeviceType::kCpu && device != device_) {
    return to(Device{}, context).to(device, {.allocator = context.allocator});
  }
  const Operation here("to", device_, context);
  here.check_present("this", *this);
  Tensor source = here.dense(*this);
  if (device == device_) return source;
  Tensor result = empty(dtype_, shape_, device, context);
  const Device gpu = device.type == DeviceType::kCpu ? device_ : device;
  if (numel_ > 0) backend_for(gpu).copy(source, result, {gpu, context});
  return result;
}

}  // namespace nybble
