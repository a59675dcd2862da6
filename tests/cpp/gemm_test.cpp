#include "core/fail.hpp"
#include "core/shape.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

constexpr DType kHalf = DType::kFloat16;
constexpr DType kE4M3 = DType::kFloat8E4M3;
constexpr Layout kByRows = Layout::kContiguous;
constexpr Layout kByColumns = Layout::kTransposed;

struct GemmLayouts {
  Layout a = kByRows;
  Layout b = kByRows;
  Layout out = Layout::kPadded;
};

constexpr std::array<GemmLayouts, 4> kFourLayouts = {
    {{kByRows, kByRows}, {kByRows, kByColumns}, {kByColumns, kByRows}, {kByColumns, kByColumns}}};

class PlainMultiply : public DeviceTest {
 protected:
  /// On a GPU, with the kernel that the types select, without wgmma, and with the general one. On a CPU, with
  /// each.
  void verify(const PlainProduct& product, GemmLayouts layouts = {}, int split_k = 0) {
    verify(product, Expected(product), layouts, split_k);
  }

  void verify(const PlainProduct& product, const Expected& expected, GemmLayouts layouts, int split_k) {
    const Tensor a = place(product.a, layouts.a).view;
    const Tensor b = place(product.b, layouts.b).view;
    const Placed out = poisoned(product.out_dtype, {a.shape()[0], b.shape()[1]}, layouts.out);
    const GemmOptions options{upload(product.scale_a), upload(product.scale_b), split_k, out.view};
    const std::string details = text("{}; a {}, b {}, out {}", describe(product), describe(layouts.a),
                                     describe(layouts.b), describe(layouts.out));
    std::vector<std::string> kernels = {"", "mma", "fma"};
    if (GetParam() == DeviceType::kCpu) {
      kernels.clear();
      for (const KernelInfo& kernel : info().kernels) kernels.push_back(kernel.name);
    }
    for (const std::string& kernel : kernels) {
      if (!is_sampled()) continue;
      check_once("gemm " + kernel, text("split_k {}, {}", split_k, details), [&] {
        out.poison();
        try {
          gemm(a, b, options, {.allocator = context.allocator, .overrides = {.kernel = kernel}});
        } catch (const detail::KernelDeclined&) {
          return testing::AssertionResult(kernel == "mma") << "only the tensor cores may decline";
        }
        return expected.admits(out.read());
      });
    }
  }

  PlainProduct sample(DType a, DType b, int64_t rows, int64_t cols, int64_t depth) {
    return random_plain_product(random, a, b, rows, cols, depth);
  }

  DType any_type() { return random.one_in(2) ? random.pick(kFloatingTypes) : random.pick(kFloat8Types); }
};
NYBBLE_ON_EVERY_DEVICE(PlainMultiply);

TEST_P(PlainMultiply, Smoke) {
  context.allocator = dirty_allocator(0);
  for (const GemmLayouts& layouts : kFourLayouts) {
    verify(sample(kHalf, kE4M3, 8, 144, 1200), layouts, 2);
    verify(sample(kE4M3, kHalf, 80, 56, 528), layouts, 1);
    verify(sample(DType::kFloat8E5M2Fnuz, DType::kBFloat16, 131, 40, 107), layouts);
  }
}

TEST_P(PlainMultiply, EveryPairOfTypesInEveryLayout) {
  std::vector<DType> types(kFloatingTypes.begin(), kFloatingTypes.end());
  types.insert(types.end(), kFloat8Types.begin(), kFloat8Types.end());
  for (const DType a : types) {
    for (const DType b : types) {
      for (const GemmLayouts& layouts : kFourLayouts) {
        verify(sample(a, b, 16, 144, 144), layouts);
        verify(sample(a, b, 144, 64, 80), layouts);
      }
    }
  }
}

// Composable Kernel tests its split-K GEMM on these.
TEST_P(PlainMultiply, NarrowAndRaggedShapesUnderEverySplit) {
  const std::vector<std::pair<int64_t, int64_t>> rows_and_depths = {
      {1, 320},   {2, 320},   {3, 320},   {4, 320},    {5, 320},   {6, 320},  {127, 320},
      {255, 320}, {312, 320}, {799, 320}, {1573, 320}, {127, 437}, {512, 512}};
  for (const auto& [rows, depth] : rows_and_depths) {
    for (const DType b : {kE4M3, kHalf, DType::kFloat32}) {
      const PlainProduct product = sample(b == kE4M3 ? kHalf : b, b, rows, 512, depth);
      const Expected expected(product);
      for (const GemmLayouts& layouts : kFourLayouts) {
        for (const int split_k : {1, 2, 3, 5, 8}) {
          if (split_k == 1 || GetParam() != DeviceType::kCpu) verify(product, expected, layouts, split_k);
        }
      }
    }
  }
}

// More tiles than a small GPU has multiprocessors, in more than one band, with and without scales.
TEST_P(PlainMultiply, WideTilesInEveryLayout) {
  for (const GemmLayouts& layouts : kFourLayouts) {
    verify(sample(kHalf, kE4M3, 272, 656, 80), layouts);
    verify(sample(kE4M3, DType::kBFloat16, 1168, 136, 48), layouts);
    verify(sample(kE4M3, kE4M3, 144, 160, 400), layouts);
  }
}

TEST_P(PlainMultiply, RandomProblems) {
  for (int trial = 0; trial < 150; ++trial) {
    const int64_t unit = random.one_in(2) ? 1 : 16;
    const Shape size = {random.integer(1, 160 / unit), random.integer(1, 160 / unit),
                        random.integer(1, 1200 / unit)};
    const std::array types = {any_type(), any_type()};
    const GemmLayouts layouts{random.pick(kLayouts), random.pick(kLayouts), random.pick(kLayouts)};
    const int split_k = random.pick(std::array{0, 0, 2, 7, 1 << 30});
    verify(sample(types[0], types[1], size[0] * unit, size[1] * unit, size[2] * unit), layouts, split_k);
  }
}

// Each byte stands alone in its line, so that a NaN or an infinity hides no other.
TEST_P(PlainMultiply, EveryByteKeepsItsMeaning) {
  for (const DType narrow : kFloat8Types) {
    const Tensor bytes = Tensor::empty(narrow, {256, 16});
    fill_bytes(bytes, 0);
    for (int code = 0; code < 256; ++code)
      bytes.data<uint8_t>()[code * 16 + code % 16] = static_cast<uint8_t>(code);
    for (const DType wide : kFloatingTypes) {
      for (const GemmLayouts& layouts : kFourLayouts) {
        for (const int64_t lines : {8, 56}) {
          verify({.a = bytes, .b = filled(1, wide, {16, lines})}, layouts);
          verify({.a = filled(1, wide, {lines, 16}), .b = transposed(bytes).to({})}, layouts);
        }
      }
    }
  }
}

TEST_P(PlainMultiply, EmptyAxes) {
  for (const Shape& size : std::vector<Shape>{{0, 8, 8}, {8, 0, 8}, {8, 8, 0}}) {
    verify(sample(kHalf, kE4M3, size[0], size[1], size[2]));
  }
}

TEST_P(PlainMultiply, OutMayBeAnOperand) {
  PlainProduct product = sample(kHalf, kHalf, 160, 160, 160);
  product.out_dtype = kHalf;
  const Tensor a = upload(product.a);
  EXPECT_TRUE(Expected(product).admits(gemm(a, upload(product.b), {.out = a}, context)));
}

TEST_P(PlainMultiply, RepeatsBitForBit) {
  const PlainProduct product = sample(kHalf, kE4M3, 16, 128, 3584);
  const auto run = [&] {
    return gemm(upload(product.a), upload(product.b), {.out_dtype = DType::kFloat32}, context);
  };
  EXPECT_TRUE(same(run(), run(), Match::kBytes));
}

TEST_P(PlainMultiply, ResultTakesTheOperandsFloatingType) {
  const auto result = [&](DType a, DType b) {
    return gemm(poisoned(a, {1, 8}).view, poisoned(b, {8, 1}).view).dtype();
  };
  EXPECT_EQ(result(kE4M3, kHalf), kHalf);
  EXPECT_EQ(result(kHalf, kE4M3), kHalf);
  EXPECT_EQ(result(kHalf, kHalf), kHalf);
  EXPECT_EQ(result(kHalf, DType::kBFloat16), DType::kFloat32);
  EXPECT_EQ(result(kE4M3, kE4M3), DType::kBFloat16);
}

TEST_P(PlainMultiply, RefusesBadArguments) {
  const Tensor a = poisoned(kHalf, {4, 8}).view;
  const Tensor b = transposed(a);
  const auto scale = [&](const Shape& shape) { return poisoned(DType::kFloat32, shape).view; };
  EXPECT_REFUSED("`a` is 4 x 8 and `b` is 4 x 8", gemm(a, a));
  EXPECT_REFUSED("pass a matrix", gemm(viewed_as(a, kHalf, {32}), b));
  EXPECT_REFUSED("`b` is uint8", gemm(a, viewed_as(a, DType::kUInt8, {8, 4})));
  EXPECT_REFUSED("of shape [4, 1]", gemm(a, b, {.scale_a = scale({1, 4})}));
  EXPECT_REFUSED("of shape [1, 4]", gemm(a, b, {.scale_b = scale({8})}));
  EXPECT_REFUSED("`scale_b` is float16", gemm(a, b, {.scale_b = viewed_as(a, kHalf, {4})}));
  EXPECT_REFUSED("`split_k` is -1", gemm(a, b, {.split_k = -1}));
  EXPECT_REFUSED("`out_dtype` is float8_e4m3fn", gemm(a, b, {.out_dtype = kE4M3}));
  EXPECT_REFUSED("give it shape [4, 4]", gemm(a, b, {.out = a}));
}

}  // namespace
}  // namespace nybble::test
