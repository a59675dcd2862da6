// `linear` with joined weights, a norm, a gate or a residual, and `expert_block`.

#include <cmath>

#include "checks/estimates.hpp"
#include "core/fail.hpp"
#include "ops/norm.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

constexpr std::array kGates = {Gate::kSilu, Gate::kGelu, Gate::kGeluTanh, Gate::kGptOss, Gate::kRelu2};
constexpr std::array kNarrowTypes = {DType::kBFloat16, DType::kFloat16};

struct Steps {
  bool norm = false;
  std::optional<Gate> gate;
  bool residual = false;
  Layout layout = Layout::kContiguous;  ///< Of everything but the weights.
  std::optional<DType> other_dtype;     ///< Of the norm, the residual and the result.
  Activations rounded = Activations::kExact;
};

struct Router {
  int64_t experts;
  int64_t top_k;
  bool strays = false;  ///< Whether some indexes name no expert.
  Activations rounded = Activations::kExact;
};

testing::AssertionResult admit(const Estimates& expected, const Tensor& y) {
  return as_assertion(fault_in(y, expected));
}

class Fused : public DeviceTest {
 protected:
  std::vector<HostLayer> random_layers(const Encoding& encoding, const Shape& rows, int64_t cols) {
    std::vector<HostLayer> layers;
    for (const int64_t count : rows) layers.push_back(random_layer(random, encoding, {count, cols}));
    return layers;
  }

  [[nodiscard]] Layer packed(const HostLayer& layer) const {
    return {pack(upload(layer.weight), context), upload(layer.bias)};
  }

  /// Automatic selection may or may not round, so it takes part only where nothing is to be rounded.
  template <class Check>
  void for_each_kernel_that_rounds(Activations rounded, const std::string& details, Check check) {
    for_each_kernel(
        details, Splits::kOneInTurn,
        [&](const Context& forced) {
          if (rounding_of(forced.overrides.kernel) != rounded) return testing::AssertionSuccess();
          return check(forced);
        },
        rounded);
  }

  void verify(const Encoding& encoding, DType dtype, int64_t tokens, const Shape& rows, int64_t cols,
              const Steps& steps) {
    verify(random_tensor(random, dtype, {tokens, cols}), random_layers(encoding, rows, cols), steps);
  }

  void verify(const Tensor& x, const std::vector<HostLayer>& layers, const Steps& steps) {
    const DType other = steps.other_dtype.value_or(x.dtype());
    const int64_t tokens = x.shape()[0];
    const RmsNorm norm{random_tensor(random, other, {x.shape()[1]}, 2), 0.01F};
    int64_t width = 0;
    for (const HostLayer& layer : layers) width += layer.weight.shape[0];
    if (steps.gate && steps.gate != Gate::kRelu2) width /= 2;
    const Placed out = poisoned(other, {tokens, width}, steps.layout);
    LinearOptions options{.out = out.view, .gate = steps.gate, .activations = steps.rounded};
    if (steps.norm) options.norm = norm;
    if (steps.residual) options.residual = random_tensor(random, other, out.view.shape());
    const Estimates expected = estimate_linear(x, layers, options);
    if (options.norm) options.norm->weight = place(norm.weight, steps.layout).view;
    if (options.residual) options.residual = place(*options.residual, steps.layout).view;
    std::vector<Layer> on_device;
    std::string details =
        text("x {} {}; norm {}; gate {}; residual {}; out {}", describe(x), describe(steps.layout),
             steps.norm, steps.gate ? name_of(*steps.gate) : "none", steps.residual, name_of(other));
    for (const HostLayer& layer : layers) {
      on_device.push_back(packed(layer));
      details += "; w " + describe(layer.weight);
    }
    const Tensor input = place(x, steps.layout).view;
    for_each_kernel_that_rounds(steps.rounded, details, [&](const Context& forced) {
      out.poison();
      linear(input, on_device, options, forced);
      return admit(expected, out.read());
    });
  }

  void verify_experts(const Encoding& encoding, const Tensor& x, int64_t inner, Gate gate, Router router,
                      Layout layout = Layout::kContiguous) {
    const auto [tokens, cols] = std::pair(x.shape()[0], x.shape()[1]);
    const HostLayer up =
        random_layer(random, encoding, {router.experts, gate == Gate::kRelu2 ? inner : 2 * inner, cols});
    const HostLayer down = random_layer(random, encoding, {router.experts, cols, inner});
    const DType index_type = random.one_in(2) ? DType::kInt32 : DType::kInt64;
    const std::array<int64_t, 3> strays = {-1, router.experts,
                                           index_type == DType::kInt64 ? int64_t{1} << 32 : -(1 << 30)};
    const Tensor weights = random_tensor(random, random.pick(kFloatingTypes), {tokens, router.top_k});
    std::vector<int64_t> chosen;
    for (int64_t visit = 0; visit < weights.numel(); ++visit) {
      const bool is_stray = router.strays && random.one_in(3);
      chosen.push_back(is_stray ? random.pick(strays) : random.integer(0, router.experts - 1));
      if (is_stray) set_value(weights, visit, kNan);
    }
    const Estimates expected =
        estimate_expert_block(x, up, down, chosen, weights, {.gate = gate, .activations = router.rounded});
    const Layer first = packed(up);
    const Layer second = packed(down);
    const Tensor input = place(x, layout).view;
    const Tensor indexes =
        place(viewed_as(integers_of(chosen, index_type), index_type, weights.shape()), layout).view;
    const Tensor factors = place(weights, layout).view;
    const Placed out = poisoned(x.dtype(), x.shape(), layout);
    const std::string details = text("x {} {}; up {}; gate {}; top {}", describe(x), describe(layout),
                                     describe(up.weight), name_of(gate), router.top_k);
    for_each_kernel_that_rounds(router.rounded, details, [&](const Context& forced) {
      out.poison();
      expert_block(input, first, second, indexes, factors,
                   {.gate = gate, .out = out.view, .activations = router.rounded}, forced);
      return admit(expected, out.read());
    });
  }
};
NYBBLE_ON_EVERY_DEVICE(Fused);

TEST_P(Fused, Smoke) {
  context.allocator = dirty_allocator(0);
  verify({Format::kNvfp4}, DType::kBFloat16, 2, {72, 16, 24}, 448, {.norm = true});
  verify({.format = Format::kNf4, .double_quant = true}, DType::kFloat16, 3, {40, 40}, 256,
         {.gate = Gate::kSilu});
  verify({Format::kMxfp4}, DType::kBFloat16, 19, {128}, 128, {.gate = Gate::kGeluTanh});
  verify({Format::kFp8}, DType::kBFloat16, 5, {40}, 256, {.residual = true});
}

TEST_P(Fused, SmokeExperts) {
  context.allocator = dirty_allocator(0);
  verify_experts({Format::kNvfp4}, random_tensor(random, DType::kFloat16, {1, 128}), 64, Gate::kSilu, {4, 2});
  verify_experts({Format::kMxfp4}, random_tensor(random, DType::kBFloat16, {23, 64}), 32, Gate::kGptOss,
                 {3, 3, true});
  verify_experts({Format::kInt4}, random_tensor(random, DType::kBFloat16, {1, 16}), 1216, Gate::kRelu2,
                 {2, 8});
}

TEST_P(Fused, SmokeAddAndNormalize) {
  for (const DType dtype : kFloatingTypes) {
    for (const auto& [cols, layout] :
         {std::pair{4104, Layout::kPadded}, {75, Layout::kContiguous}, {64, Layout::kOffset}}) {
      const Tensor x = random_tensor(random, dtype, {3, cols});
      const Tensor residual = random_tensor(random, dtype, {3, cols}, 4);
      const RmsNorm norm{random_tensor(random, dtype, {cols}, 2), 0.01F};
      Estimates sums;
      Estimates norms;
      for (int64_t token = 0; token < 3; ++token) {
        Estimates row = row_of(x, token);
        const Estimates added = row_of(residual, token);
        for (int col = 0; col < cols; ++col) row[col].add(added[col]);
        std::ranges::copy(row, std::back_inserter(sums));
        std::ranges::copy(normalized(row, norm, DType::kFloat32), std::back_inserter(norms));
      }
      const NormalizedSum found = add_and_normalize(upload(x), place(residual, layout).view,
                                                    {upload(norm.weight), norm.epsilon}, context);
      EXPECT_TRUE(admit(sums, found.sum)) << describe(x);
      EXPECT_TRUE(admit(norms, found.normalized)) << describe(x);
    }
  }
}

TEST_P(Fused, JoinedWeightsKeepTheirOwnScales) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const int64_t tokens : {1, 20}) {
      const Tensor x = random_tensor(random, random.pick(kNarrowTypes), {tokens, 256});
      std::vector<HostLayer> layers = random_layers(encoding, {70, 70}, 256);
      layers.push_back({random_weight(random, encoding, {70, 256}, {-12, -9})});
      verify(x, layers, {});
      verify(x, {layers[0], layers[2]}, {.gate = Gate::kSilu});
    }
  }
}

// Tensor cores cannot take a negative scale, so such a row's outputs come from a kernel of their own.
TEST_P(Fused, OddRowsPassThroughEveryStep) {
  const auto odd_layers = [&](const Shape& rows) {
    std::vector<HostLayer> layers = random_layers({Format::kNvfp4}, rows, 64);
    for (const int64_t row : {int64_t{3}, rows.back() - 2})
      layers.back().weight.scales.data<uint8_t>()[row * 4] ^= E4M3::kSignBit;
    layers.back() = HostLayer{layers.back().weight, layers.back().bias};  // decodes it again
    return layers;
  };
  const Tensor x = random_tensor(random, DType::kBFloat16, {11, 64});
  verify(x, odd_layers({16, 24}), {});
  verify(x, odd_layers({16, 16}), {.gate = Gate::kSilu});
  verify(x, odd_layers({128}), {.gate = Gate::kSilu});
  verify(x, odd_layers({32}), {.gate = Gate::kGptOss});
  verify(x, odd_layers({24}), {.norm = true, .gate = Gate::kRelu2, .residual = true});
}

TEST_P(Fused, WeightsThatCannotShareALaunch) {
  const Tensor x = random_tensor(random, DType::kBFloat16, {3, 128});
  const std::vector<Encoding> encodings = weight_encodings();
  for (int trial = 0; trial < 12; ++trial) {
    verify(x,
           {random_layer(random, random.pick(encodings), {32, 128}),
            random_layer(random, random.pick(encodings), {32, 128})},
           {.norm = random.one_in(2), .gate = Gate::kGelu});
  }
  verify(x, random_layers({Format::kNvfp4}, {8, 0, 3, 64, 1}, 128), {.residual = true});
  verify(x, random_layers({Format::kNvfp4}, {0, 8}, 128), {});
}

TEST_P(Fused, EveryGateOnEveryWidth) {
  for (const Gate gate : kGates) {
    for (const Shape& rows : {Shape{256}, Shape{96}, Shape{2}, Shape{70}, Shape{66, 66}, Shape{5, 5}}) {
      for (const int64_t tokens : {1, 13, 70})
        verify(random.pick(plain_encodings()), random.pick(kNarrowTypes), tokens, rows, 192, {.gate = gate});
    }
    verify(random_tensor(random, DType::kFloat32, {9, 64}, 20), random_layers({Format::kFp8}, {512}, 64),
           {.gate = gate});
  }
}

TEST_P(Fused, RandomProblems) {
  for (int trial = 0; trial < 100; ++trial) {
    Steps steps{.norm = random.one_in(2), .residual = random.one_in(2)};
    if (random.one_in(2)) steps.gate = random.pick(kGates);
    if (random.one_in(4)) steps.layout = random.pick(kLayouts);
    if (random.one_in(4)) steps.other_dtype = random.pick(kFloatingTypes);
    Shape rows(random.integer(1, steps.gate ? 2 : 3),
               2 * random.pick(std::array{1, 16, 64}) * random.integer(1, 4));
    for (int64_t& count : rows) count = steps.gate ? count : random.integer(1, 140);
    const int64_t cols = random.pick(std::array{1, 8, 64, 128}) * random.integer(1, 9);
    const int64_t tokens = random.integer(1, random.one_in(4) ? 280 : 10);
    verify(random.pick(weight_encodings()), random.one_in(8) ? DType::kFloat32 : random.pick(kNarrowTypes),
           tokens, rows, cols, steps);
  }
}

TEST_P(Fused, RoundedActivations) {
  if (GetParam() != DeviceType::kCuda) GTEST_SKIP() << "no kernel rounds";
  for (int trial = 0; trial < 40; ++trial) {
    const Activations rounded = trial % 2 == 0 ? Activations::kFp8 : Activations::kInt8;
    const Encoding encoding{random.one_in(2) ? Format::kInt4
                            : trial % 2 == 0 ? Format::kMxfp4
                                             : Format::kInt8};
    Steps steps{.norm = random.one_in(2), .residual = random.one_in(3), .rounded = rounded};
    if (random.one_in(2)) steps.gate = random.pick(kGates);
    if (random.one_in(5)) steps.other_dtype = DType::kFloat32;
    const Shape rows(random.integer(1, steps.gate ? 2 : 3), 64 * random.integer(1, 2));
    const int64_t cols = random.pick(std::array{12, 64, 128}) * random.integer(1, 5);
    const DType dtype = random.pick(kNarrowTypes);
    verify(encoding, dtype, random.integer(1, random.one_in(4) ? 280 : 40), rows, cols, steps);
    if (trial % 5 == 0)
      verify_experts(encoding, random_tensor(random, dtype, {70, 128}), 64, random.pick(kGates),
                     {3, 2, true, rounded});
  }
  verify({Format::kInt8}, DType::kBFloat16, 2, {8}, 33024, {.norm = true, .rounded = Activations::kInt8});
}

TEST_P(Fused, NanSpoilsOnlyItsOwnToken) {
  for (const Gate gate : kGates) {
    for (const int64_t tokens : {3, 20}) {
      const Tensor x = random_tensor(random, DType::kBFloat16, {tokens, 128});
      set_value(x, 130, kNan);
      verify(x, random_layers({Format::kNvfp4}, {128}, 128), {.norm = tokens == 3, .gate = gate});
    }
  }
}

TEST_P(Fused, SumsThatOverflowOnlyBeforeTheirScales) {
  for (const int64_t tokens : {2, 18}) {
    const Tensor x = random_tensor(random, DType::kBFloat16, {tokens, 128}, 1e37F);
    const auto tiny = [&](int64_t rows) {
      QuantizedTensor q = random_weight(random, {Format::kNvfp4}, {rows, 128});
      q.global_scale = filled(4e-38F, DType::kFloat32, {});
      return HostLayer{q};
    };
    verify(x, {tiny(24), tiny(70)}, {});
    verify(x, {tiny(24)}, {.gate = Gate::kRelu2, .residual = true});
    verify(x, {tiny(24), tiny(24)}, {.gate = Gate::kSilu});
    verify(x, {tiny(128)}, {.gate = Gate::kGptOss});
  }
}

TEST_P(Fused, TheResidualMayBeTheOutput) {
  const Layer layer = packed(random_layer(random, {Format::kNvfp4}, {64, 64}));
  const Tensor x = upload(random_tensor(random, DType::kBFloat16, {3, 64}));
  const Tensor residual = upload(random_tensor(random, DType::kBFloat16, {3, 64}));
  const Tensor apart = linear(x, layer.weight, layer.bias, {.residual = residual}, context);
  EXPECT_TRUE(
      same(linear(x, layer.weight, layer.bias, {.out = residual, .residual = residual}, context), apart));
}

TEST_P(Fused, ExpertsInEveryFormat) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const int64_t tokens : {1, 30})
      verify_experts(encoding, random_tensor(random, DType::kFloat16, {tokens, 128}), 64, random.pick(kGates),
                     {5, 3});
  }
}

// Unsorted, these take each ring around more than once, and end in part of a stage.
TEST_P(Fused, ExpertsWithLongRows) {
  for (const Encoding& encoding : weight_encodings()) {
    const DType dtype = random.pick(kNarrowTypes);
    verify_experts(encoding, random_tensor(random, dtype, {1, 64}), 1408, Gate::kRelu2, {2, 8, true});
  }
  verify_experts({Format::kNvfp4}, random_tensor(random, DType::kBFloat16, {2, 8256}), 16, Gate::kSilu,
                 {2, 2});
}

TEST_P(Fused, RandomBlocksOfExperts) {
  for (int trial = 0; trial < 50; ++trial) {
    const int64_t tokens = random.integer(1, random.one_in(3) ? 150 : 4);
    const int64_t unit = random.pick(std::array{3, 16, 64, 64});
    const Tensor x =
        random_tensor(random, random.pick(kFloatingTypes), {tokens, unit * random.integer(1, 5)});
    verify_experts(random.pick(plain_encodings()), x, unit * random.integer(1, 3), random.pick(kGates),
                   {random.integer(1, random.one_in(4) ? 70 : 6), random.integer(1, tokens > 4 ? 3 : 14),
                    random.one_in(2)},
                   random.one_in(4) ? random.pick(kLayouts) : Layout::kContiguous);
  }
}

TEST_P(Fused, ThousandsOfVisits) {
  verify_experts({Format::kNvfp4}, random_tensor(random, DType::kBFloat16, {1300, 64}), 64, Gate::kSilu,
                 {7, 4, true});
}

TEST_P(Fused, RefusesBadArguments) {
  const Tensor x = upload(random_tensor(random, DType::kBFloat16, {2, 64}));
  const auto layer = [&](const Shape& shape) {
    return packed(random_layer(random, {Format::kNvfp4}, shape));
  };
  const Layer odd = layer({3, 64});
  EXPECT_REFUSED("no weight", linear(x, std::span<const Layer>()));
  EXPECT_REFUSED("`x` has 64 columns", linear(x, std::array{odd, layer({3, 32})}));
  EXPECT_REFUSED("cannot halve weights of 3 rows", linear(x, odd.weight, {}, {.gate = Gate::kSilu}));
  EXPECT_REFUSED("3 and 5 rows", linear(x, std::array{odd, layer({5, 64})}, {.gate = Gate::kSilu}));
  EXPECT_REFUSED("`residual` has shape", linear(x, odd.weight, {}, {.residual = x}));
  EXPECT_REFUSED("`norm` has a weight", linear(x, odd.weight, {}, {.norm = RmsNorm{x}}));
  const Tensor weight = upload(filled(1, DType::kFloat32, {64}));
  EXPECT_REFUSED("epsilon", linear(x, odd.weight, {}, {.norm = RmsNorm{weight, -1}}));
  EXPECT_REFUSED("not quantized",
                 linear(quantize(x, Format::kNvfp4), odd.weight, {}, {.norm = RmsNorm{weight}}));

  const Layer up = layer({2, 64, 64});
  const Layer down = layer({2, 64, 32});
  const Tensor chosen = upload(viewed_as(integers_of({0, 1}, DType::kInt32), DType::kInt32, {2, 1}));
  const Tensor weights = upload(filled(1, DType::kFloat32, {2, 1}));
  EXPECT_REFUSED("the gate's result has 32 columns", expert_block(x, up, up, chosen, weights));
  EXPECT_REFUSED("`down` has 3", expert_block(x, up, layer({3, 64, 32}), chosen, weights));
  EXPECT_REFUSED("`chosen` is float32", expert_block(x, up, down, weights, weights));
  EXPECT_REFUSED("`chosen` has shape", expert_block(slice(x, 0, 1), up, down, chosen, weights));
  EXPECT_REFUSED("`weights` has shape", expert_block(x, up, down, chosen, x));
}

}  // namespace
}  // namespace nybble::test
