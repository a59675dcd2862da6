#include "training.hpp"

#include <map>
#include <utility>
#include <vector>

#include "backend/training.hpp"
#include "core/fail.hpp"
#include "ops/gradients.hpp"
#include "ops/operands.hpp"

namespace nybble::python {
namespace {

/// Takes one optimizer's steps. With hundreds of small parameters, asking torch about their tensors is most
/// of a step's time. So a tensor that lies where it lay at the last step is not measured again.
class Stepper {
 public:
  explicit Stepper(UpdateRule rule) : rule_(rule) {}

  /// An entry is a parameter's number, its values, its gradient, and its state's codes, scales and count.
  /// `lr` is a number, or a tensor that holds one.
  void step(const nb::list& entries, nb::handle lr, double beta1, double beta2, double eps,
            double weight_decay, uint64_t seed) {
    std::vector<Copy> copies;
    std::map<std::pair<DeviceType, int>, std::vector<Trainable>> by_device;
    for (const nb::handle entry : entries) {
      const Known& known = read(nb::cast<nb::tuple>(entry), copies);
      by_device[{known.device.type, known.device.index}].push_back(known);
    }
    for (const auto& batch : by_device) {
      const Device device{batch.first.first, batch.first.second};
      Hyperparameters h{.rule = rule_,
                        .beta1 = beta1,
                        .beta2 = beta2,
                        .eps = eps,
                        .weight_decay = weight_decay,
                        .seed = seed};
      nb::object local_lr;
      if (nb::isinstance<nb::float_>(lr)) {
        h.lr = nb::cast<double>(lr);
      } else {
        local_lr = lr.attr("to")(from_device(device), from_dtype(DType::kFloat32));
        h.lr_in_memory = to_tensor("lr", local_lr).data<float>();
      }
      run_on(device, [&](const Context& context) {
        backend_for(device).training().update(batch.second, h, {device, context});
      });
    }
    for (const Copy& each : copies) {
      if (each.is_written) each.original.attr("copy_")(each.contiguous);
    }
  }

 private:
  struct Known : Trainable {
    Device device;
  };

  struct Copy {
    nb::handle original;
    nb::object contiguous;
    bool is_written;
  };

  const Known& read(const nb::tuple& entry, std::vector<Copy>& copies) {
    const auto number = nb::cast<uint32_t>(entry[0]);
    if (number >= known_.size()) known_.resize(number + 1);
    Known& known = known_[number];
    const auto contiguous = [&](nb::handle tensor, bool is_written) {
      nb::object result = tensor.attr(contiguous_)();
      if (!result.is(tensor)) copies.push_back({tensor, result, is_written});
      return result;
    };
    const nb::object values = contiguous(entry[1], true);
    const nb::object gradient = contiguous(entry[2], false);
    const nb::object dtype = values.attr(dtype_);
    if (!dtype.is(gradient.attr(dtype_)))
      fail("parameter {} and its gradient differ in type; give them one", number);

    void* address = data_of(values);
    if (address == nullptr || address != known.values || !dtype.is(from_dtype(known.dtype)) ||
        nb::cast<int64_t>(values.attr(numel_)()) != known.numel) {
      const Tensor tensor = to_tensor("params", values);
      if (!is_floating(tensor.dtype()))
        fail("parameter {} is {}; use float32, float16 or bfloat16", number, name_of(tensor.dtype()));
      known = {{.numel = tensor.numel(), .stream = number, .dtype = tensor.dtype()}, tensor.device()};
    }
    const auto find = [&]<class Item>(Item*& memory, nb::handle tensor, std::string_view role, int64_t count,
                                      int64_t size) {
      if (memory == nullptr || data_of(tensor) != memory)
        memory = static_cast<Item*>(checked(tensor, role, known, count, size));
    };
    const int64_t size = size_of(known.dtype);
    const int moments = moment_count(rule_);
    if (known.values == nullptr) find(known.values, values, "values", known.numel, size);
    find(known.gradients, gradient, "gradient", known.numel, size);
    find(known.codes, entry[3], "codes", known.numel, moments);
    find(known.scales, entry[4], "scales", ceil_div(known.numel, kMomentBlock) * moments, sizeof(float));
    find(known.steps, entry[5], "step", 1, sizeof(int64_t));
    return known;
  }

  /// Room for `count` items of `size` bytes, on the parameter's device.
  [[nodiscard]] void* checked(nb::handle tensor, std::string_view role, const Known& parameter, int64_t count,
                              int64_t size) const {
    void* address = data_of(tensor);
    const int device = parameter.device.type == DeviceType::kCpu ? -1 : parameter.device.index;
    const bool fits = nb::cast<int64_t>(tensor.attr(nbytes_)) >= count * size &&
                      nb::cast<int>(tensor.attr(get_device_)()) == device &&
                      tensor.attr(contiguous_)().is(tensor);
    if (!fits || (address == nullptr && count > 0) ||
        reinterpret_cast<std::uintptr_t>(address) % static_cast<size_t>(size) != 0) {
      fail(
          "the `{}` of parameter {} must be {} contiguous, aligned bytes on its device; if the model was "
          "moved or resized, make a new optimizer",
          role, parameter.stream, count * size);
    }
    return address;
  }

  UpdateRule rule_;
  std::vector<Known> known_;  ///< By number.

  nb::object contiguous_ = interned("contiguous");
  nb::object dtype_ = interned("dtype");
  nb::object get_device_ = interned("get_device");
  nb::object nbytes_ = interned("nbytes");
  nb::object numel_ = interned("numel");
};

}  // namespace

void define_training(nb::module_& module) {
  nb::enum_<UpdateRule>(module, "UpdateRule")
      .value("ADAM", UpdateRule::kAdam)
      .value("ADAMW", UpdateRule::kAdamW)
      .value("LION", UpdateRule::kLion);
  module.attr("MOMENT_BLOCK") = kMomentBlock;
  module.def("moment_count", moment_count);
  nb::class_<Stepper>(module, "Stepper").def(nb::init<UpdateRule>()).def("step", &Stepper::step);

  module.attr("ROW_MULTIPLE") = RowRange::kMultiple;
  module.def("dequantize_rows",
             [](const PackedWeight& w, int64_t matrix, int64_t begin, int64_t end, nb::handle dtype) {
               const DType type = to_dtype("dtype", dtype);
               return from_tensor(run_on(w.device(), [&](const Context& context) {
                 return dequantize_rows(w, {matrix, begin, end}, type, context);
               }));
             });
  module.def("look_up_rows", [](const PackedWeight& w, nb::handle index, nb::handle dtype) {
    const Tensor rows = to_tensor("index", index);
    const DType type = to_dtype("dtype", dtype);
    return from_tensor(
        run_on(w.device(), [&](const Context& context) { return look_up_rows(w, rows, type, context); }));
  });
  module.def("grouped_input_gradient", [](nb::handle gradient, const PackedWeight& w, nb::handle offsets) {
    const Tensor values = to_tensor("gradient", gradient);
    const Tensor ends = to_tensor("offsets", offsets);
    return from_tensor(run_on(w.device(), [&](const Context& context) {
      return grouped_input_gradient(values, w, ends, context);
    }));
  });
}

}  // namespace nybble::python
