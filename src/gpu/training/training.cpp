#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

class GpuTraining final : public Training {
 public:
  void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
              const Call& call) const override {
    gpu::update(parameters, hyperparameters, Stream(call));
  }

  void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype,
                       const Call& call) const override {
    gpu::dequantize_rows(w, range, out, dtype, Stream(call));
  }

  void look_up_rows(const LookUp& problem, const Call& call) const override {
    gpu::look_up_rows(problem, Stream(call));
  }

  void input_gradient(const InputGradient& problem, const Call& call) const override {
    gpu::input_gradient(problem, Stream(call));
  }

  void search_scales(const calibration::ScaleSearch& problem, const Call& call) const override {
    gpu::search_scales(problem, Stream(call));
  }

  void round_with_feedback(const calibration::Feedback& problem, const Call& call) const override {
    gpu::round_with_feedback(problem, Stream(call));
  }
};

}  // namespace

const Training& training() {
  static const GpuTraining instance;
  return instance;
}

}  // namespace nybble::gpu
