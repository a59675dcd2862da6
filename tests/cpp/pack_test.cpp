#include "core/fail.hpp"
#include "ops/packing.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Pack : public ProductTest {
 protected:
  /// Unpacking gives `q` back, and both forms decode as the reference does.
  void verify(const QuantizedTensor& q, Layout layout = Layout::kContiguous) {
    const DType dtype = random.pick(kFloatingTypes);
    const Tensor values = reference_dequantize(q, dtype);
    const QuantizedTensor uploaded = upload(q, layout);
    const PackedWeight w = pack(uploaded, context);
    const std::string format(name_of(q.format));
    const std::string details = text("{}, {}", describe(q), describe(layout));
    check_once("unpack " + format, details, [&] { return same(unpack(w, context), q, Match::kBytes); });
    check_once("dequantize packed " + format, details,
               [&] { return same(dequantize(w, dtype, context), values); });
    check_once("dequantize " + format, details,
               [&] { return same(dequantize(uploaded, dtype, context), values); });
  }
};
NYBBLE_ON_EVERY_DEVICE(Pack);

TEST_P(Pack, Smoke) {
  context.allocator = dirty_allocator(0);
  for (const Encoding& encoding : plain_encodings()) verify(random_weight(random, encoding, {2, 21, 192}));
}

TEST_P(Pack, IsLossless) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const Shape& shape : std::vector<Shape>{{130, 256}, {3, 40, 320}, {17, 75}, {0, 64}, {4, 0}}) {
      verify(random_weight(random, encoding, shape), random.pick(kLayouts));
    }
  }
}

TEST_P(Pack, IsLosslessForWideScales) {
  for (const Encoding& encoding : weight_encodings()) {
    for (const ScaleRange range : {ScaleRange{-12, 12}, {-100, -95}, {90, 100}, {-60, 60}}) {
      verify(random_weight(random, encoding, {20, 256}, range));
    }
  }
}

TEST_P(Pack, IsLosslessForRandomBytes) {
  for (const Encoding& encoding : weight_encodings()) {
    const QuantizedTensor q = random_weight(random, encoding, {128, 256});  // No padding, even if swizzled.
    randomize_bytes(random, q.codes);
    verify(q);
    randomize_bytes(random, q.scales);
    verify(q);
  }
}

TEST_P(Pack, TakesAtMostTwoPercentMore) {
  for (const Encoding& encoding : weight_encodings()) {
    const QuantizedTensor q = random_weight(random, encoding, {256, 4096});
    int64_t bytes = 0;
    for_each_part(q, [&](std::string_view, const Tensor& part) { bytes += part.nbytes(); });
    // GPUs repeat a scale whose group is no power of two.
    const int64_t group = q.block_size.cols;
    if (device().type != DeviceType::kCpu && has_integer_codes(q.format) && group > 0) {
      const int64_t copies = group >> std::countr_zero(static_cast<uint64_t>(group));
      bytes += (copies - 1) * (q.scales.nbytes() + (q.zero_points ? q.zero_points->nbytes() : 0));
    }
    EXPECT_LE(packed(q).nbytes(), bytes * 102 / 100) << describe(q);
  }
}

TEST_P(Pack, GivesEqualBytesForEqualWeights) {
  for (const Encoding& encoding : plain_encodings()) {
    const QuantizedTensor q = random_weight(random, encoding, {70, 192});
    EXPECT_TRUE(same(packed(q).packing().storage, pack(upload(q)).packing().storage)) << describe(q);
  }
}

// This is what keeps a captured graph right: it holds the first weight's address, hints and choice of kernel.
TEST_P(Pack, StorageTakesAnyOtherValues) {
  for (const Encoding& encoding : plain_encodings()) {
    for (const ScaleRange range : {ScaleRange{1, 6}, {-12, 12}, {-100, -95}, {-60, 60}}) {
      const DType dtype = random.one_in(2) ? DType::kBFloat16 : DType::kFloat16;
      Product product = random_product(encoding, dtype, random.integer(1, 20), {20, 256});
      product.out_dtype = DType::kFloat32;
      product.w = random_weight(random, encoding, {20, 256}, range);
      if (facts_of(encoding.format).has_byte_scales() && random.one_in(2)) {
        for (const uint8_t odd : {0x00, 0xFF, 0x83})
          product.w.scales.data<uint8_t>()[random.integer(0, product.w.scales.numel() - 1)] = odd;
      }
      const DType scales = is_floating(product.w.scales.dtype()) ? product.w.scales.dtype() : dtype;
      const PackedWeight w = packed(reference_quantize(random_tensor(random, scales, {20, 256}),
                                                       encoding.format, {.symmetric = encoding.symmetric}));
      backend_for(device()).copy(packed(product.w).packing().storage, w.packing().storage,
                                 {device(), context});
      verify_with(w, product);
    }
  }
}

TEST_P(Pack, KeepsNoViewOfItsArgument) {
  for (const Encoding& encoding : weight_encodings()) {
    const QuantizedTensor q = random_weight(random, encoding, {16, 128});
    const QuantizedTensor uploaded = upload(q);
    const PackedWeight w = pack(uploaded, context);
    for_each_part(uploaded, [&](std::string_view, const Tensor& part) {
      Placed{part, viewed_as(part, DType::kUInt8, {part.nbytes()})}.poison();
    });
    EXPECT_TRUE(same(unpack(w, context), q));
  }
}

}  // namespace
}  // namespace nybble::test
