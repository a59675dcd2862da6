#include "calibration.hpp"

#include "ops/calibrate.hpp"
#include "quantized.hpp"

namespace nybble::python {

void define_calibration(nb::module_& module) {
  module.def("calibrate",
             [](nb::handle x, nb::handle like, nb::handle importance, nb::handle order, nb::handle feedback) {
               const Tensor weights = to_tensor("x", x);
               const QuantizedTensor plain = to_quantized("like", like);
               const InputStatistics inputs{to_tensor("importance", importance), to_tensor("order", order),
                                            to_tensor("feedback", feedback)};
               return from_quantized(run_on(weights.device(), [&](const Context& context) {
                 return calibrate(weights, plain, inputs, context);
               }));
             });
}

}  // namespace nybble::python
