// Every back end's step against a plain loop over the same arithmetic. What that arithmetic achieves, beside
// PyTorch's optimizers, is tested in Python.

#include <cmath>

#include "backend/training.hpp"
#include "core/fail.hpp"
#include "ops/operands.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

enum Part : uint8_t { kValues, kGradients, kCodes, kScales, kSteps };
using Parts = std::array<Tensor, 5>;

Trainable trainable(const Parts& parts, size_t stream) {
  return {parts[kValues].data(),         parts[kGradients].data(),      parts[kCodes].data(),
          parts[kScales].data<float>(),  parts[kSteps].data<int64_t>(), parts[kValues].numel(),
          static_cast<uint32_t>(stream), parts[kValues].dtype()};
}

template <class Rule, DType kType>
void reference_step(const Trainable& p, const Hyperparameters& h) {
  using Moments = typename Rule::Moments;
  const Coefficients c = Coefficients::of(h, ++*p.steps, p.stream);
  auto* codes = static_cast<Rule::Codes*>(p.codes);
  for (int64_t first = 0; first < p.numel; first += kMomentBlock) {
    auto& scales = reinterpret_cast<Moments*>(p.scales)[first / kMomentBlock];
    std::vector<Moments> moments;
    Moments largest{};
    for (int64_t i = first; i < lesser(first + kMomentBlock, p.numel); ++i) {
      float value = load_float(p.values, kType, i);
      moments.push_back(
          Rule::advance(value, load_float(p.gradients, kType, i), decode_moments<Rule>(codes[i]), scales, c));
      static_cast<BitsOf<kType>*>(p.values)[i] =
          round_at_random<kType>(value, c.noise(i / 8, i % 8) & 0xFFFF);
      for (size_t m = 0; m < largest.size(); ++m)
        largest[m] = greater(largest[m], std::abs(moments.back()[m]));
    }
    scales = largest;
    for (float& each : largest) each = normalizer(each);
    for (int64_t i = 0; i < std::ssize(moments); ++i)
      codes[first + i] = Rule::encode(moments[i], largest, c.noise((first + i) / 8, i % 8));
  }
}

class Optimizer : public DeviceTest {
 protected:
  Parts random_parts(UpdateRule rule, DType dtype, int64_t numel) {
    const Tensor codes = Tensor::empty(rule == UpdateRule::kLion ? DType::kUInt8 : DType::kUInt16, {numel});
    randomize_bytes(random, codes);
    const Tensor gradients =
        random.one_in(3) ? awkward_tensor(random, dtype, {numel}) : random_tensor(random, dtype, {numel});
    if (numel > 0 && random.one_in(3))
      set_value(gradients, random.integer(0, numel - 1), random.one_in(2) ? kNan : kInfinity);
    const Shape scales{ceil_div(numel, kMomentBlock) * moment_count(rule)};
    return {random_tensor(random, dtype, {numel}), gradients, codes,
            filled(random.uniform(0, 1), DType::kFloat32, scales),
            integers_of({random.integer(0, 3000)}, DType::kInt64)};
  }

  void verify(UpdateRule rule, const std::vector<int64_t>& sizes) {
    Hyperparameters h{.rule = rule,
                      .lr = 0x1p-9,
                      .beta1 = 0.9,
                      .beta2 = 0.99,
                      .eps = 1e-8,
                      .weight_decay = 0.1,
                      .seed = random.bits()};
    std::vector<Parts> wanted;
    std::vector<std::vector<Placed>> placed(sizes.size());
    std::vector<Trainable> parameters;
    for (size_t i = 0; i < sizes.size(); ++i) {
      wanted.push_back(random_parts(rule, random.pick(kFloatingTypes), sizes[i]));
      Parts views;
      for (size_t part = 0; part < views.size(); ++part) {
        placed[i].push_back(place(wanted[i][part], random.one_in(4) ? Layout::kOffset : Layout::kContiguous));
        views[part] = placed[i].back().view;
      }
      parameters.push_back(trainable(views, i));
      visit_update(rule, parameters[i].dtype, [&]<class Rule, DType kType>() {
        reference_step<Rule, kType>(trainable(wanted[i], i), h);
      });
    }
    const Tensor lr = upload(filled(static_cast<float>(h.lr), DType::kFloat32, {1}));
    if (random.one_in(2)) {
      h.lr = 1;
      h.lr_in_memory = lr.data<float>();
    }
    backend_for(device()).training().update(parameters, h, {device(), context});
    for (size_t i = 0; i < sizes.size(); ++i) {
      for (size_t part = 0; part < wanted[i].size(); ++part)
        ASSERT_TRUE(same(placed[i][part].read(), wanted[i][part])) << text("parameter {}, part {}", i, part);
    }
  }
};
NYBBLE_ON_EVERY_DEVICE(Optimizer);

TEST_P(Optimizer, Smoke) { verify(UpdateRule::kAdamW, {1, 700, 0, 9000}); }

TEST_P(Optimizer, EveryRuleAtEveryEdge) {
  for (const UpdateRule rule : {UpdateRule::kAdam, UpdateRule::kAdamW, UpdateRule::kLion})
    verify(rule, {0, 1, 7, 8, 9, 255, 256, 257, 511, 2047, 2048, 2049, 8191, 8192, 8193, 20000});
}

TEST_P(Optimizer, OnlyEmptyParameters) { verify(UpdateRule::kAdam, {0, 0}); }

TEST_P(Optimizer, MoreParametersThanALaunchHolds) {
  std::vector<int64_t> sizes(400);
  for (int64_t& size : sizes) size = random.one_in(9) ? 0 : random.integer(1, 300);
  verify(UpdateRule::kAdamW, sizes);
}

template <class Code>
void expect_no_bias(float x) {
  constexpr uint32_t kNoises = 1 << 15;
  double sum = 0;
  for (uint32_t noise = 0; noise < kNoises; ++noise) sum += Code::decode(Code::encode(x, noise));
  // Only a step that straddles a power of two is not straight.
  const double step = std::abs(Code::decode(Code::encode(x, kNoises - 1)) - Code::decode(Code::encode(x, 0)));
  EXPECT_NEAR(sum / kNoises, x, step / 5 + std::abs(x) * 1e-5) << x;
}

TEST(Moments, AreRightOnAverage) {
  for (int i = 0; i < 40; ++i) {
    expect_no_bias<MeanCode>(-std::pow(0.87F, static_cast<float>(i)));
    expect_no_bias<SquareCode>(std::pow(0.75F, static_cast<float>(i)));
  }
}

TEST(Moments, EveryNarrowNumberSurvivesAnyNoise) {
  for (uint32_t code = 0; code < 1 << 16; ++code) {
    for (const uint32_t noise : {0, 0xFFFF}) {
      const float half = Float16::decode(code);
      const float brain = BFloat16::decode(code);
      ASSERT_EQ(round_at_random<DType::kFloat16>(half, noise), std::isnan(half) ? 0x7FFF : code);
      ASSERT_EQ(round_at_random<DType::kBFloat16>(brain, noise), std::isnan(brain) ? 0x7FFF : code);
    }
  }
}

}  // namespace
}  // namespace nybble::test
