// An optimizer's step. Threads share out the blocks of each parameter, in loops that the compiler vectorizes.

#include "cpu/threads.hpp"
#include "cpu/training.hpp"

namespace nybble::cpu {
namespace {

constexpr int kTaskElements = 32 * kMomentBlock;

template <class Rule, DType kType>
void update_block(const Trainable& parameter, const Coefficients c, int64_t first) {
  constexpr int kMoments = kMomentCount<Rule>;
  const int count = static_cast<int>(lesser<int64_t>(parameter.numel - first, kMomentBlock));
  using Value = std::conditional_t<kType == DType::kFloat32, float, uint16_t>;
  Value* values = static_cast<Value*>(parameter.values) + first;
  const Value* gradients = static_cast<const Value*>(parameter.gradients) + first;
  auto* codes = static_cast<typename Rule::Codes*>(parameter.codes) + first;
  float* stored_scales = parameter.scales + first / kMomentBlock * kMoments;

  typename Rule::Moments scales;
  for (int m = 0; m < kMoments; ++m) scales[m] = stored_scales[m];
  float moments[kMoments][kMomentBlock];
  uint32_t noise[kMomentBlock];
  for (int i = 0; i < count; i += 8) {
    for (int member = 0; member < 8; ++member) noise[i + member] = c.noise((first + i) / 8, member);
  }
  for (int i = 0; i < count; ++i) {
    float value = load_float(values, kType, i);
    const auto advanced =
        Rule::advance(value, load_float(gradients, kType, i), decode_moments<Rule>(codes[i]), scales, c);
    for (int m = 0; m < kMoments; ++m) moments[m][i] = advanced[m];
    values[i] =
        std::bit_cast<Value>(static_cast<BitsOf<kType>>(round_at_random<kType>(value, noise[i] & 0xFFFF)));
  }

  typename Rule::Moments normalizers;
  for (int m = 0; m < kMoments; ++m) {
    uint32_t largest = 0;
    for (int i = 0; i < count; ++i) largest = greater(largest, magnitude_bits(moments[m][i]));
    stored_scales[m] = float_of(largest);
    normalizers[m] = normalizer(float_of(largest));
  }
  for (int i = 0; i < count; ++i) {
    typename Rule::Moments own;
    for (int m = 0; m < kMoments; ++m) own[m] = moments[m][i];
    codes[i] = static_cast<Rule::Codes>(Rule::encode(own, normalizers, noise[i]));
  }
}

}  // namespace

void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters, const Call& call) {
  for (const Trainable& parameter : parameters) {
    const Coefficients c = Coefficients::of(hyperparameters, ++*parameter.steps, parameter.stream);
    visit_update(hyperparameters.rule, parameter.dtype, [&]<class Rule, DType kType>() {
      Team(call, parameter.numel * 4)
          .for_each(ceil_div(parameter.numel, kTaskElements), [&](int64_t task, int) {
            const int64_t end = lesser((task + 1) * kTaskElements, parameter.numel);
            for (int64_t first = task * kTaskElements; first < end; first += kMomentBlock)
              update_block<Rule, kType>(parameter, c, first);
          });
    });
  }
}

}  // namespace nybble::cpu
