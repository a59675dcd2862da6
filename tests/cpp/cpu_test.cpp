// What only the CPU has: a codec for each instruction set, threads, and a bfloat16 path with limits.

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <cmath>
#include <future>

#include "core/fail.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Host : public ProductTest {
 protected:
  Context with_threads(int threads) const {
    Context result = context;
    result.threads = threads;
    return result;
  }
};
INSTANTIATE_TEST_SUITE_P(Cpu, Host, testing::Values(DeviceType::kCpu));

TEST_P(Host, EveryInstructionSetEncodesAndDecodesAsTheReference) {
  for (const Encoding& encoding : all_encodings()) {
    for (const Shape& shape : {Shape{3, 2080}, Shape{2, 5, 77}, Shape{1, 5003}}) {
      const DType dtype = random.pick(kFloatingTypes);
      const DType out_dtype = random.pick(kFloatingTypes);
      const Tensor x = awkward_tensor(random, dtype, shape);
      if (random.one_in(2))
        set_value(x, random.integer(0, x.numel() - 1), random.one_in(2) ? kNan : -kInfinity);
      const Tensor up = random_tensor(random, dtype, shape);
      const bool gated = random.one_in(4);
      const QuantizeOptions options = encoding.options(random, shape);
      const QuantizedTensor q = reference_quantize(x, encoding.format, options, gated ? &up : nullptr);
      const Tensor values = reference_dequantize(q, out_dtype);
      const std::string details =
          text("{}, rule {}, to {}", describe(x), name_of(encoding.rule), describe(q));
      for_each_kernel(details, Splits::kNone, [&](const Context& forced) {
        const auto encoded = same(gated ? silu_mul_quantize(x, up, encoding.format, options, forced)
                                        : quantize(x, encoding.format, options, forced),
                                  q);
        return encoded ? same(dequantize(q, out_dtype, forced), values) : encoded;
      });
    }
  }
}

TEST_P(Host, EveryInstructionSetConvertsEvery16BitValue) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Tensor x = Tensor::empty(dtype, {512, 128});
    for (int bits = 0; bits < x.numel(); ++bits) x.data<uint16_t>()[bits] = static_cast<uint16_t>(bits);
    for (const Encoding& encoding : plain_encodings()) {
      const QuantizedTensor q = reference_quantize(x, encoding.format);
      const Tensor values = reference_dequantize(q, dtype);
      for_each_kernel(describe(q), Splits::kNone, [&](const Context& forced) {
        const auto encoded = same(quantize(x, encoding.format, {}, forced), q);
        return encoded ? same(dequantize(q, dtype, forced), values) : encoded;
      });
    }
  }
}

TEST_P(Host, AnUnknownInstructionSetIsRefused) {
  context.overrides.kernel = "mmx";
  EXPECT_REFUSED("portable", quantize(filled(1, DType::kFloat32, {32}), Format::kNf4, {}, context));
}

TEST_P(Host, MultipliesAcrossSegmentsAndBatches) {
  for (const int64_t tokens : {257, 1100}) {
    verify(random_product({Format::kNvfp4}, DType::kBFloat16, tokens, {70, 272}));
  }
  Product experts = random_product({Format::kMxfp4}, DType::kBFloat16, 1400, {5, 65, 288});
  experts.offsets = integers_of({3, 3, 900, 1390, 1399}, DType::kInt32);
  verify(experts);
}

TEST_P(Host, NestedScalesChangeInMidRow) {
  for (const int64_t tokens : {1, 20}) {
    verify(random_product({Format::kNf4, {1, 32}, true}, DType::kFloat32, tokens, {70, 32 * 300}));
  }
}

TEST_P(Host, SubnormalActivationsCountAndLeaveOtherRowsAlone) {
  const PackedWeight w =
      packed(reference_quantize(filled(0x1p100F, DType::kFloat32, {3, 64}), Format::kMxfp4));
  for (const int64_t tokens : {2, 20}) {
    const Tensor x = random_tensor(random, DType::kBFloat16, {tokens, 64});
    for_each_kernel("subnormal x", Splits::kNone, [&](const Context& forced) {
      for (int k = 0; k < 64; ++k) set_value(x, k, 1);
      const Tensor before = linear(x, w, {}, {}, forced);
      for (int k = 0; k < 64; ++k) set_value(x, k, 0x1p-130F);
      const Tensor after = linear(x, w, {}, {}, forced);
      const auto counted = same(slice(after, 0, 1), filled(0x1p-24F, DType::kBFloat16, {3}));
      return counted ? same(slice(after, 1, tokens), slice(before, 1, tokens)) : counted;
    });
  }
}

// A small gap between neighbours keeps a block within the fixed-point window, and a large one leaves it.
TEST_P(Host, EveryBfloat16ActivationPassesThroughTheIdentity) {
  constexpr int64_t kCols = 64;
  constexpr int64_t kMagnitudes = (127 + 100) << 7;  // Above 2^100, a block's sum may overflow.
  const Tensor identity = filled(0, DType::kFloat32, {kCols, kCols});
  for (int64_t i = 0; i < kCols; ++i) set_value(identity, i * kCols + i, 1);
  QuantizedTensor nvfp4 = reference_quantize(identity, Format::kNvfp4);
  for (int64_t i = 0; i < nvfp4.codes.numel(); ++i) nvfp4.codes.data<uint8_t>()[i] &= 0x22;  // 6 becomes 1
  fill_bytes(nvfp4.scales, E4M3::encode(1));
  nvfp4.global_scale = filled(1, DType::kFloat32, {});

  const QuantizedTensor int4 = quantize(identity, Format::kInt4,
                                        {.scales = filled(1, DType::kFloat16, {kCols}),
                                         .zero_points = bytes_of(std::vector<uint8_t>(kCols, 13), {kCols})});

  const Tensor x = Tensor::empty(DType::kBFloat16, {2 * kMagnitudes / kCols, kCols});
  for (const QuantizedTensor& q : {nvfp4, int4, reference_quantize(identity, Format::kMxfp4),
                                   reference_quantize(identity, Format::kNf4)}) {
    const PackedWeight w = packed(q);
    for (const int64_t gap : {1, 67, 1021}) {
      for (int64_t i = 0; i < x.numel(); ++i) {
        const int64_t magnitude = i * gap % kMagnitudes;
        const bool negative = magnitude != 0 && (i + i / kMagnitudes) % 2 == 1;
        x.data<uint16_t>()[i] = static_cast<uint16_t>(magnitude | (negative ? 0x8000 : 0));
      }
      std::vector<Tensor> batches = {x, slice(x, 200, 203)};
      for (int64_t row = 0; row < x.shape()[0]; row += 7) batches.push_back(slice(x, row, row + 1));
      for (const Tensor& rows : batches) {
        for_each_kernel(text("gap {}, {}", gap, describe(q)), Splits::kNone,
                        [&](const Context& forced) { return same(linear(rows, w, {}, {}, forced), rows); });
      }
    }
  }
}

TEST_P(Host, TheLargestIntegerSumsDoNotOverflow) {
  for (const Format format : {Format::kNvfp4, Format::kMxfp4, Format::kNf4, Format::kFp4, Format::kInt4}) {
    for (const float weight : {-6.0F, 6.0F}) {
      const QuantizedTensor w = reference_quantize(filled(weight, DType::kFloat32, {3, 128}), format);
      for (const int64_t tokens : {1, 3, 9}) {
        for (const float value : {-255.0F, 254.0F, 255.0F}) {
          verify({.x = filled(value, DType::kBFloat16, {tokens, 128}), .w = w});
        }
      }
    }
  }
}

TEST_P(Host, ManyRowsOfHugeActivationsTimesSmallWeightsStayFinite) {
  for (const Format format : {Format::kMxfp4, Format::kNf4}) {
    verify({.x = filled(0x1p127F, DType::kBFloat16, {9, 64}),
            .w = reference_quantize(filled(0x1p-20F, DType::kFloat32, {3, 64}), format)});
  }
}

TEST_P(Host, WildActivationsAmongOrdinaryOnes) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const int64_t tokens : {1, 2, 7, 9, 10, 11}) {
      const Product product = random_product(encoding, DType::kBFloat16, tokens, {70, 640});
      for (int i = 0; i < 8; ++i) {
        set_value(product.x, random.integer(0, product.x.numel() - 1),
                  random.pick(std::array{0.0F, -0.0F, 0x1p-133F, 0x1p-20F, -0x1p12F}));
      }
      if (tokens > 2) set_value(product.x, random.integer(0, 639), random.one_in(2) ? kNan : -kInfinity);
      verify(product);
    }
  }
}

TEST_P(Host, SubnormalWeightsCount) {
  for (const Format format : {Format::kMxfp4, Format::kMxfp8, Format::kNf4, Format::kInt4}) {
    const float tiny = format == Format::kNf4 ? 0x1p-127F : 0x1p-128F;
    const PackedWeight w = packed(reference_quantize(filled(tiny, DType::kFloat32, {3, 64}), format));
    for (const int64_t tokens : {1, 20}) {
      const Tensor x = filled(0x1p60F, DType::kBFloat16, {tokens, 64});
      const Tensor wanted =
          filled(64 * 0x1p60F * values_of(dequantize(w, DType::kFloat32))[0], DType::kBFloat16, {tokens, 3});
      ASSERT_GT(values_of(wanted)[0], 0);
      for_each_kernel("subnormal w", Splits::kNone,
                      [&](const Context& forced) { return same(linear(x, w, {}, {}, forced), wanted); });
    }
  }
}

// Row n has the code n in one column, and zeros in the others.
TEST_P(Host, EveryByteOfAWeightHasItsValue) {
  constexpr int64_t kCols = 32;
  for (const Format format : {Format::kFp8, Format::kMxfp8, Format::kMxfp8E5M2, Format::kInt8}) {
    const QuantizedTensor q = reference_quantize(filled(1, DType::kFloat32, {256, kCols}), format);
    fill_bytes(q.codes, 0);
    for (int n = 0; n < 256; ++n) q.codes.data<uint8_t>()[n * kCols + n % 31] = static_cast<uint8_t>(n);
    for (const int64_t tokens : {1, 3, 6, 9})
      verify({.x = random_tensor(random, DType::kBFloat16, {tokens, kCols}),
              .w = q,
              .out_dtype = DType::kFloat32});
  }
}

TEST_P(Host, Fp8TakesTheLeastAndTheGreatestActivations) {
  for (const auto& [activation, weight] : {std::pair(0x1p-133F, 0x1p100F), std::pair(0x1p127F, 0x1p-40F)}) {
    Tensor dense = filled(weight, DType::kFloat32, {3, 64});
    set_value(dense, 0, weight * 448 * 0x1p9F);  // which makes the others E4M3's least
    const Tensor x = filled(activation, DType::kBFloat16, {2, 64});
    for (const int64_t token : {0, 1}) set_value(x, token * 64, 0);
    verify({.x = x, .w = reference_quantize(dense, Format::kFp8), .out_dtype = DType::kFloat32});
  }
}

TEST_P(Host, GemmCrossesItsBlocksAndSlabs) {
  for (const Shape& size :
       {Shape{1, 1100, 40}, Shape{300, 3, 300}, Shape{17, 70, 4000}, Shape{260, 580, 270}}) {
    const PlainProduct product =
        random_plain_product(random, DType::kFloat32, DType::kFloat8E4M3, size[0], size[1], size[2]);
    const Expected expected(product);
    for (const Layout layout : {Layout::kContiguous, Layout::kTransposed}) {
      const Tensor a = place(product.a, layout).view;
      const Tensor b = place(product.b, layout).view;
      const GemmOptions options{product.scale_a, product.scale_b, 0, {}, product.out_dtype};
      const Tensor c = gemm(a, b, options, with_threads(1));
      EXPECT_TRUE(expected.admits(c)) << describe(product);
      EXPECT_TRUE(same(gemm(a, b, options, with_threads(3)), c)) << describe(product);
    }
  }
}

TEST_P(Host, TheThreadCountChangesNoBit) {
  const Tensor dense = random_tensor(random, DType::kBFloat16, {330, 1088});
  for (const Encoding& encoding : plain_encodings()) {
    const QuantizedTensor q = quantize(dense, encoding.format, {}, with_threads(1));
    const PackedWeight w = pack(q, with_threads(3));
    EXPECT_TRUE(same(quantize(dense, encoding.format, {}, with_threads(3)), q));
    EXPECT_TRUE(same(dequantize(w, DType::kFloat32, with_threads(3)),
                     dequantize(q, DType::kFloat32, with_threads(1))));
    for (const int64_t tokens : {1, 70}) {
      const Tensor x = slice(dense, 0, tokens);
      const LinearOptions options{.out_dtype = DType::kFloat32};
      EXPECT_TRUE(
          same(linear(x, w, {}, options, with_threads(3)), linear(x, w, {}, options, with_threads(1))));
    }
  }
}

TEST_P(Host, SeveralThreadsMayCallAtOnce) {
  const Tensor dense = random_tensor(random, DType::kBFloat16, {256, 1024});
  const PackedWeight shared = pack(quantize(dense, Format::kNf4));
  const auto work = [&](int64_t tokens) {
    const Context two{.threads = 2};
    return linear(quantize(slice(dense, 0, tokens), Format::kNvfp4, {}, two), shared, {}, {}, two);
  };
  std::vector<std::future<Tensor>> results;
  for (int caller = 0; caller < 4; ++caller)
    results.push_back(std::async(std::launch::async, work, 1 + 40 * caller));
  for (int caller = 0; caller < 4; ++caller) EXPECT_TRUE(same(results[caller].get(), work(1 + 40 * caller)));
}

#ifndef _WIN32
TEST_P(Host, AForkedChildDoesNotWaitForItsParentsThreads) {
  const Tensor x = random_tensor(random, DType::kBFloat16, {256, 1024});
  const QuantizedTensor wanted = quantize(x, Format::kMxfp4, {}, with_threads(2));
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(same(quantize(x, Format::kMxfp4, {}, with_threads(2)), wanted) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}
#endif

}  // namespace
}  // namespace nybble::test
