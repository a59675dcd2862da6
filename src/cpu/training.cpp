#include "cpu/training.hpp"

#include "core/fail.hpp"

namespace nybble::cpu {
namespace {

class CpuTraining final : public Training {
 public:
  void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
              const Call& call) const override {
    cpu::update(parameters, hyperparameters, call);
  }

  void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype,
                       const Call& call) const override {
    cpu::dequantize_rows(w, range, out, dtype, call);
  }

  void input_gradient(const InputGradient& /*problem*/, const Call& /*call*/) const override {
    fail("the CPU has no kernel for the experts' gradient; multiply by each expert's dequantize_rows");
  }

  void search_scales(const calibration::ScaleSearch& problem, const Call& call) const override {
    cpu::search_scales(problem, call);
  }

  void round_with_feedback(const calibration::Feedback& problem, const Call& call) const override {
    cpu::round_with_feedback(problem, call);
  }
};

}  // namespace

const Training& training() {
  static const CpuTraining instance;
  return instance;
}

}  // namespace nybble::cpu
