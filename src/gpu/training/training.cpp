#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

class GpuTraining final : public Training {
 public:
  void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
              const Call& call) const override {
    gpu::update(parameters, hyperparameters, Stream(call));
  }
};

}  // namespace

const Training& training() {
  static const GpuTraining instance;
  return instance;
}

}  // namespace nybble::gpu
