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

/// Reads the tensors of one step. With hundreds of small parameters this is most of the step's time, so it
/// asks torch for no more than it must: `to_tensor` would take several times as long.
class StepReader {
 public:
  explicit StepReader(UpdateRule rule) : moments_(moment_count(rule)) {}

  /// `entry` is the parameter's number, its values, its gradient, and the state's codes, scales and count.
  void read(const nb::tuple& entry) {
    number_ = nb::cast<uint32_t>(entry[0]);
    const nb::handle values = entry[1];
    const nb::object dtype = values.attr(dtype_);
    Trainable parameter{.numel = nb::cast<int64_t>(values.attr(numel_)()),
                        .stream = number_,
                        .dtype = to_dtype("params", dtype)};
    if (!dtype.is(entry[2].attr(dtype_)))
      fail("parameter {} is {}, but its gradient is not; give them one type", number_,
           name_of(parameter.dtype));
    if (!is_floating(parameter.dtype))
      fail("parameter {} is {}; use float32, float16 or bfloat16", number_, name_of(parameter.dtype));
    device_ = nb::cast<int>(values.attr(get_device_)());
    const int64_t size = size_of(parameter.dtype);
    parameter.values = memory_of(values, "values", parameter.numel, size);
    parameter.gradients = memory_of(entry[2], "gradient", parameter.numel, size, false);
    parameter.codes = memory_of(entry[3], "codes", parameter.numel, moments_);
    parameter.scales = static_cast<float*>(
        memory_of(entry[4], "scales", ceil_div(parameter.numel, kMomentBlock) * moments_, sizeof(float)));
    parameter.steps = static_cast<int64_t*>(memory_of(entry[5], "step", 1, sizeof(int64_t)));
    auto [place, is_new] = batches.try_emplace(device_);
    if (is_new) place->second.device = to_tensor("params", values).device();
    place->second.parameters.push_back(parameter);
  }

  void write_back() const {
    for (const Copy& each : copies_) {
      if (each.is_written) each.original.attr("copy_")(each.contiguous);
    }
  }

  struct Batch {
    Device device;
    std::vector<Trainable> parameters;
  };
  std::map<int, Batch> batches;  ///< By torch's number for the device.

 private:
  struct Copy {
    nb::handle original;
    nb::object contiguous;
    bool is_written;
  };

  /// Room for `count` items of `size` bytes, on the parameter's device.
  void* memory_of(nb::handle tensor, std::string_view role, int64_t count, int64_t size,
                  bool is_written = true) {
    const nb::object contiguous = tensor.attr(contiguous_)();
    if (!contiguous.is(tensor)) copies_.push_back({tensor, contiguous, is_written});
    const auto address = nb::cast<std::uintptr_t>(contiguous.attr(data_ptr_)());
    const bool fits = nb::cast<int64_t>(contiguous.attr(nbytes_)) >= count * size &&
                      nb::cast<int>(contiguous.attr(get_device_)()) == device_;
    if (!fits || (address == 0 && count > 0) || address % static_cast<size_t>(size) != 0) {
      fail(
          "the `{}` of parameter {} must be {} aligned bytes on its device; if the model was moved or "
          "resized, "
          "make a new optimizer",
          role, number_, count * size);
    }
    return reinterpret_cast<void*>(address);
  }

  int64_t moments_;
  uint32_t number_ = 0;
  int device_ = 0;
  std::vector<Copy> copies_;

  nb::object contiguous_ = interned("contiguous");
  nb::object data_ptr_ = interned("data_ptr");
  nb::object dtype_ = interned("dtype");
  nb::object get_device_ = interned("get_device");
  nb::object nbytes_ = interned("nbytes");
  nb::object numel_ = interned("numel");
};

/// `lr` is a number, or a tensor that holds one.
void update(UpdateRule rule, const nb::list& entries, nb::handle lr, double beta1, double beta2, double eps,
            double weight_decay, uint64_t seed) {
  StepReader reader(rule);
  for (const nb::handle entry : entries) reader.read(nb::cast<nb::tuple>(entry));
  for (const auto& numbered : reader.batches) {
    const StepReader::Batch& batch = numbered.second;
    Hyperparameters h{
        .rule = rule, .beta1 = beta1, .beta2 = beta2, .eps = eps, .weight_decay = weight_decay, .seed = seed};
    nb::object local_lr;
    if (nb::isinstance<nb::float_>(lr)) {
      h.lr = nb::cast<double>(lr);
    } else {
      local_lr = lr.attr("to")(from_device(batch.device), from_dtype(DType::kFloat32));
      h.lr_in_memory = to_tensor("lr", local_lr).data<float>();
    }
    run_on(batch.device, [&](const Context& context) {
      backend_for(batch.device).training().update(batch.parameters, h, {batch.device, context});
    });
  }
  reader.write_back();
}

}  // namespace

void define_training(nb::module_& module) {
  nb::enum_<UpdateRule>(module, "UpdateRule")
      .value("ADAM", UpdateRule::kAdam)
      .value("ADAMW", UpdateRule::kAdamW)
      .value("LION", UpdateRule::kLion);
  module.attr("MOMENT_BLOCK") = kMomentBlock;
  module.def("moment_count", moment_count);
  module.def("update", update);

  module.attr("ROW_MULTIPLE") = RowRange::kMultiple;
  module.def("dequantize_rows",
             [](const PackedWeight& w, int64_t matrix, int64_t begin, int64_t end, nb::handle dtype) {
               const DType type = to_dtype("dtype", dtype);
               return from_tensor(run_on(w.device(), [&](const Context& context) {
                 return dequantize_rows(w, {matrix, begin, end}, type, context);
               }));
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
