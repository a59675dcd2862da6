#include "support/product.hpp"

namespace nybble::test {
namespace {

class Arguments : public ProductTest {
 protected:
  [[nodiscard]] Tensor floats(const Shape& shape, DType dtype = DType::kBFloat16) const {
    return upload(filled(1, dtype, shape));
  }
  [[nodiscard]] QuantizedTensor quantized(Format format, const Shape& shape) const {
    return quantize(floats(shape), format);
  }
};
NYBBLE_ON_EVERY_DEVICE(Arguments);

TEST(Names, ParseAsTheyPrint) {
  for (const Encoding& encoding : all_encodings()) {
    EXPECT_EQ(parse_format(name_of(encoding.format)), encoding.format);
    EXPECT_EQ(parse_scale_rule(name_of(encoding.rule)), encoding.rule);
  }
  EXPECT_REFUSED("use one of nvfp4", parse_format("nvfp5"));
  EXPECT_REFUSED("int4, int8", parse_format("int3"));
  EXPECT_REFUSED("`scale_rule`", parse_scale_rule(""));
}

TEST(Views, RefuseImpossibleShapes) {
  EXPECT_REFUSED("negative", Tensor(nullptr, DType::kFloat32, {2, -1}));
  EXPECT_REFUSED("limit", Tensor::empty(DType::kFloat32, {int64_t{1} << 40, int64_t{1} << 40}));
  EXPECT_REFUSED("one stride for each axis", Tensor(nullptr, DType::kFloat32, {2, 2}, {}, {1}));
}

TEST_P(Arguments, OfQuantize) {
  const Tensor x = floats({4, 64});
  EXPECT_REFUSED("`x` is int16", quantize(viewed_as(x, DType::kInt16, x.shape()), Format::kNvfp4));
  EXPECT_REFUSED("`x` is a scalar", quantize(floats({}), Format::kNvfp4));
  EXPECT_REFUSED("null pointer", quantize(Tensor(nullptr, DType::kFloat32, {4}, device()), Format::kNf4));
  EXPECT_REFUSED("only blocks of 16", quantize(x, Format::kNvfp4, {.block_size = {1, 32}}));
  for (const int64_t cols : {-64, 16, 48, 8192}) {
    EXPECT_REFUSED("from 32 to 4096", quantize(x, Format::kNf4, {.block_size = {1, cols}}));
  }
  EXPECT_REFUSED("`block_size` is 0 x 8", quantize(x, Format::kFp8, {.block_size = {0, 8}}));
  EXPECT_REFUSED("`scale_rule` ceil", quantize(x, Format::kNvfp4, {.scale_rule = ScaleRule::kCeil}));
  EXPECT_REFUSED("`double_quant`", quantize(x, Format::kMxfp4, {.double_quant = true}));
  EXPECT_REFUSED("`scale_layout`", quantize(x, Format::kNf4, {.scale_layout = ScaleLayout::kSwizzled}));
  EXPECT_REFUSED("is for nvfp4", quantize(x, Format::kMxfp4, {.global_scale = floats({}, DType::kFloat32)}));
  EXPECT_REFUSED("use float32", quantize(x, Format::kNvfp4, {.global_scale = floats({})}));
  EXPECT_REFUSED("has shape [3]",
                 quantize(x, Format::kNvfp4, {.global_scale = floats({3}, DType::kFloat32)}));
  EXPECT_REFUSED("`out` is mxfp4", quantize(x, Format::kNvfp4, {.out = quantized(Format::kMxfp4, {4, 64})}));
  EXPECT_REFUSED("make them alike", silu_mul_quantize(x, floats({4, 32}), Format::kNvfp4));
  EXPECT_REFUSED("make them alike", silu_mul_quantize(x, floats({4, 64}, DType::kFloat16), Format::kNvfp4));

  QuantizedTensor inside_x = quantized(Format::kMxfp4, {4, 64});
  inside_x.codes = viewed_as(x, DType::kUInt8, {4, 32});
  EXPECT_REFUSED("shares memory", quantize(x, Format::kMxfp4, {.out = inside_x}));
}

TEST_P(Arguments, PartsThatAreAbsentOrMisshapen) {
  const auto changed = [&](Format format, auto change) {
    QuantizedTensor q = quantized(format, {4, 64});
    change(q);
    return dequantize(q, DType::kFloat32);
  };
  EXPECT_REFUSED("`q.global_scale` is absent", changed(Format::kNvfp4, [](auto& q) { q.global_scale = {}; }));
  EXPECT_REFUSED("`q.scales`", changed(Format::kNvfp4, [](auto& q) { q.scales = slice(q.scales, 0, 2); }));
  EXPECT_REFUSED("`q.scales`", changed(Format::kMxfp4, [](auto& q) { q.scales = Tensor(); }));
  EXPECT_REFUSED("`q.scales`",
                 changed(Format::kMxfp4, [](auto& q) { q.scale_layout = ScaleLayout::kSwizzled; }));
  EXPECT_REFUSED("`q.scales`", changed(Format::kNf4, [](auto& q) { q.block_size = {1, 128}; }));
  EXPECT_REFUSED("`q.codes`", changed(Format::kMxfp4, [](auto& q) { q.shape = {2, 128}; }));
  EXPECT_REFUSED("`q.codes`", changed(Format::kMxfp8, [](auto& q) { q.format = Format::kMxfp8E5M2; }));
  EXPECT_REFUSED("`q.code_book` is absent", changed(Format::kDynamic8, [](auto& q) { q.code_book = {}; }));
  EXPECT_REFUSED("leave it out", changed(Format::kNf4, [](auto& q) { q.nested_offset = q.scales; }));
  EXPECT_REFUSED("at least one axis", changed(Format::kNf4, [](auto& q) { q.shape = {}; }));
}

TEST_P(Arguments, OfDequantizeAndPack) {
  const QuantizedTensor q = quantized(Format::kNvfp4, {4, 64});
  EXPECT_REFUSED("`dtype` is int32", dequantize(q, DType::kInt32));
  EXPECT_REFUSED("give it shape [4, 64]", dequantize(q, floats({64, 4})));
  EXPECT_REFUSED("cannot be multiplied", pack(quantized(Format::kDynamic8, {4, 64})));
  EXPECT_REFUSED("has shape [64]", pack(quantized(Format::kNvfp4, {64})));
}

TEST_P(Arguments, OfLinear) {
  const PackedWeight w = pack(quantized(Format::kNvfp4, {64, 128}));
  const Tensor x = floats({2, 128});
  const Tensor out = floats({2, 64});
  for (const int64_t tokens : {0, 1, 64})
    EXPECT_REFUSED("`x` has 64 columns", linear(floats({tokens, 64}), w));
  EXPECT_REFUSED("`x` has 64 columns", linear(quantized(Format::kNvfp4, {2, 64}), w));
  EXPECT_REFUSED("`x` is int16", linear(viewed_as(x, DType::kInt16, x.shape()), w));
  EXPECT_REFUSED("`bias` has shape [128]", linear(x, w, floats({128}), {.out = out}));
  EXPECT_REFUSED("`out` has shape [64, 2]", linear(x, w, {}, {.out = floats({64, 2})}));
  EXPECT_REFUSED("`out_dtype` is uint8", linear(x, w, {}, {.out_dtype = DType::kUInt8}));
  EXPECT_REFUSED("only one of them", linear(x, w, {}, {.out = out, .out_dtype = DType::kFloat32}));
  EXPECT_REFUSED("share memory",
                 linear(x, w, {}, {.out = Tensor(out.data(), out.dtype(), {2, 64}, device(), {0, 1})}));
  EXPECT_REFUSED("move them to one device",
                 linear(Tensor(x.data(), x.dtype(), x.shape(), {DeviceType::kHip, 3}), w));
  EXPECT_TRUE(same(out, floats({2, 64})));
}

TEST_P(Arguments, OfGroupedLinear) {
  const PackedWeight w = pack(quantized(Format::kMxfp4, {2, 8, 64}));
  const Tensor x = floats({3, 64});
  const Tensor offsets = upload(integers_of({1, 3}, DType::kInt32));
  EXPECT_REFUSED("use grouped_linear", linear(x, w));
  EXPECT_REFUSED("use linear", grouped_linear(x, pack(quantized(Format::kMxfp4, {8, 64})), offsets));
  EXPECT_REFUSED("`offsets` is float32", grouped_linear(x, w, floats({2}, DType::kFloat32)));
  EXPECT_REFUSED("has 2 experts", grouped_linear(x, w, slice(offsets, 0, 1)));
  EXPECT_REFUSED("sorted by expert", grouped_linear(floats({1, 3, 64}), w, offsets));
  EXPECT_REFUSED("give it shape [2, 8]", grouped_linear(x, w, offsets, floats({8})));
}

TEST_P(Arguments, UnknownKernel) {
  const PackedWeight w = pack(quantized(Format::kNvfp4, {64, 128}));
  EXPECT_REFUSED("imaginary", linear(floats({2, 128}), w, {}, {}, {.overrides = {.kernel = "imaginary"}}));
}

}  // namespace
}  // namespace nybble::test
