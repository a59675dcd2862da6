#include "cpu/training.hpp"

namespace nybble::cpu {
namespace {

class CpuTraining final : public Training {
 public:
  void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
              const Call& call) const override {
    cpu::update(parameters, hyperparameters, call);
  }
};

}  // namespace

const Training& training() {
  static const CpuTraining instance;
  return instance;
}

}  // namespace nybble::cpu
