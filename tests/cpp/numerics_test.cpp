// Values at the edges of the types, through every multiply kernel.

#include "core/fail.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Numerics : public ProductTest {
 protected:
  /// With the identity for x each output is one weight, so a small one cannot hide in a sum.
  void verify_each_weight(const QuantizedTensor& w, DType dtype) {
    const int64_t cols = w.shape.back();
    const Tensor identity = filled(0, dtype, {cols, cols});
    for (int64_t i = 0; i < cols; ++i) set_value(identity, i * cols + i, 1);
    verify({.x = identity, .w = w}, Splits::kNone);
  }

  /// Sets byte i to first + i % count.
  static void count_up(const Tensor& bytes, int first, int count) {
    for (int64_t i = 0; i < bytes.numel(); ++i)
      bytes.data<uint8_t>()[i] = static_cast<uint8_t>(first + i % count);
  }
};
NYBBLE_ON_EVERY_DEVICE(Numerics);

TEST_P(Numerics, EachWeightEntersAsItDecodes) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const DType dtype : kFloatingTypes)
      verify_each_weight(random_weight(random, encoding, {24, 256}), dtype);
  }
}

TEST_P(Numerics, SumIsScaledBeforeItIsRounded) {
  QuantizedTensor w = random_weight(random, {Format::kNvfp4}, {16, 4096});
  fill_bytes(w.codes, 0x77);
  fill_bytes(w.scales, 0x7E);
  w.global_scale = filled(1e-4F, DType::kFloat32, {});
  const PackedWeight weight = packed(w);
  const Tensor x = upload(filled(1, DType::kFloat16, {2, 4096}));
  for_each_kernel("4096 * 6 * 448 * 1e-4 in float16", Splits::kAll, [&](const Context& forced) {
    return same(linear(x, weight, {}, {}, forced), filled(1101, DType::kFloat16, {2, 16}));
  });
}

TEST_P(Numerics, EveryNvfp4ScaleIsExact) {
  QuantizedTensor w = random_weight(random, {Format::kNvfp4}, {32, 128});
  w.global_scale = filled(1, DType::kFloat32, {});
  for (const auto& [first, count] : {std::pair{0x01, 0x7E}, {0x00, 0x7F}, {0x80, 0x7F}}) {
    count_up(w.scales, first, count);
    for (const DType dtype : kFloatingTypes) verify_each_weight(w, dtype);
  }
}

TEST_P(Numerics, EveryMxScaleIsExact) {
  for (const Format format : {Format::kMxfp4, Format::kMxfp8, Format::kMxfp8E5M2}) {
    const QuantizedTensor w = random_weight(random, {format}, {64, 128});
    count_up(w.scales, 0, format == Format::kMxfp4 ? 253 : 239);  // Any more, and a weight overflows float32.
    for (const DType dtype : kFloatingTypes) verify_each_weight(w, dtype);
  }
}

// A kernel may shift all of a weight's scales into float16's range, and must notice when they stop fitting.
TEST_P(Numerics, ScalesOfEverySpan) {
  for (int span = 1; span <= 34; span += span < 28 ? 1 : 3) {
    const int top = static_cast<int>(random.integer(-40, 40));
    for (const Format format :
         {Format::kMxfp4, Format::kMxfp8, span % 2 == 0 ? Format::kNf4 : Format::kFp4}) {
      SCOPED_TRACE(text("scales from 2^{} to 2^{}", top - span, top));
      verify_each_weight(random_weight(random, {format}, {16, 128}, {top - span, top}), DType::kFloat16);
    }
  }
}

TEST_P(Numerics, ScalesFarOutsideFloat16) {
  std::vector<Encoding> encodings = plain_encodings();
  encodings.push_back({.format = Format::kNf4, .double_quant = true});
  encodings.push_back({Format::kFp8, {1, 128}});
  for (const Encoding& encoding : encodings) {
    for (const ScaleRange range : {ScaleRange{-80, -76}, {90, 94}, {-60, 60}}) {
      SCOPED_TRACE(text("scales from 2^{} to 2^{}", range.low, range.high));
      const QuantizedTensor w = random_weight(random, encoding, {24, 128}, range);
      verify_each_weight(w, DType::kFloat16);
      verify_each_weight(w, DType::kBFloat16);
    }
  }
}

TEST_P(Numerics, Fp8BlockScalesThatVaryWidely) {
  for (const ScaleRange range : {ScaleRange{-10, 10}, {-70, 70}}) {
    for (const DType dtype : kFloatingTypes) {
      const QuantizedTensor w = random_weight(random, {Format::kFp8, {128, 128}}, {260, 1024}, range);
      set_value(w.scales, 2, 0);
      // Each token sees one block, so that the largest scale does not drown the others.
      const Tensor x = random_tensor(random, dtype, {8, 1024});
      for (int64_t i = 0; i < x.numel(); ++i) {
        if (i % 1024 / 128 != i / 1024) set_value(x, i, 0);
      }
      verify({.x = x, .w = w});
    }
  }
}

TEST_P(Numerics, ActivationsAreNotRounded) {
  const std::vector<std::pair<DType, float>> limits = {
      {DType::kFloat16, 65000},     {DType::kFloat16, 0x1p-18F}, {DType::kBFloat16, 0x1p60F},
      {DType::kBFloat16, 0x1p-60F}, {DType::kFloat32, 0x1p60F},  {DType::kFloat32, 0x1p-60F}};
  for (const Encoding& encoding : plain_encodings()) {
    for (const auto& [dtype, limit] : limits) {
      SCOPED_TRACE(text("x up to {}", limit));
      verify({.x = random_tensor(random, dtype, {4, 128}, limit),
              .w = random_weight(random, encoding, {24, 128})},
             Splits::kNone);
    }
  }
}

TEST_P(Numerics, NanWeightsReachOnlyTheirOutputs) {
  for (const Encoding& encoding : weight_encodings()) {
    const Tensor dense = random_tensor(random, DType::kBFloat16, {136, 256});
    set_value(dense, 3 * 256 + 200, kNan);
    const QuantizedTensor w =
        reference_quantize(dense, encoding.format, encoding.options(random, dense.shape()));
    for (const DType dtype : kFloatingTypes) {
      verify({.x = random_tensor(random, dtype, {3, 256}), .w = w, .out_dtype = dtype}, Splits::kNone);
    }
  }
}

TEST_P(Numerics, EveryFp8ByteKeepsItsMeaning) {
  for (const Format format : {Format::kFp8, Format::kMxfp8, Format::kMxfp8E5M2}) {
    const QuantizedTensor w = random_weight(random, {format}, {256, 128});
    fill_bytes(w.codes, 0);
    for (int64_t row = 0; row < 256; ++row)
      w.codes.data<uint8_t>()[row * 128 + row % 128] = static_cast<uint8_t>(row);
    for (const DType dtype : kFloatingTypes) verify({.x = filled(1, dtype, {1, 128}), .w = w}, Splits::kNone);
  }
}

TEST_P(Numerics, ZerosGiveZeros) {
  for (const Encoding& encoding : plain_encodings()) {
    const Tensor zeros = filled(0, DType::kFloat16, {16, 128});
    verify({.x = random_tensor(random, DType::kFloat16, {2, 128}),
            .w = reference_quantize(zeros, encoding.format)});
    verify({.w = random_weight(random, encoding, {16, 128}),
            .quantized_x = reference_quantize(zeros, encoding.format)});
  }
}

// Quantized zeros have the least scale, far below the others, but must not cost the rest its precision.
TEST_P(Numerics, ZeroBlocksAmongOrdinaryOnes) {
  for (const Encoding& encoding : weight_encodings()) {
    const Tensor dense = random_tensor(random, DType::kBFloat16, {24, 128}, 0.05F);
    fill_bytes(slice(dense, 2, 5), 0);
    verify_each_weight(reference_quantize(dense, encoding.format, encoding.options(random, dense.shape())),
                       DType::kFloat16);
  }
}

TEST_P(Numerics, FusedPartsKeepTheirOwnGlobalScales) {
  for (const bool divides : {false, true}) {
    std::vector<float> scales(96, divides ? 1 / 3.85e-5F : 3.85e-5F);
    scales.resize(144, divides ? 1 / 4.83e-5F : 4.83e-5F);
    Product product =
        random_product({.format = Format::kNvfp4, .divides = divides}, DType::kFloat16, 7, {144, 256});
    product.w.global_scale = tensor_of(scales, DType::kFloat32, {144, 1});
    product.bias.reset();
    verify(product);
  }
}

}  // namespace
}  // namespace nybble::test
