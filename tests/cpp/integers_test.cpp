// What only int4 and int8 have: zero points and act-order. The other suites take both among their encodings.

#include <algorithm>

#include "core/fail.hpp"
#include "ops/packing.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

constexpr std::array kFormats = {Format::kInt4, Format::kInt8};

constexpr Encoding act_order(Format format) {
  return {.format = format, .block_size = {1, 64}, .symmetric = false, .act_order = true};
}

class Integers : public ProductTest {};
NYBBLE_ON_EVERY_DEVICE(Integers);

TEST_P(Integers, SmokeActOrderMultipliesAndUnpacks) {
  context.allocator = dirty_allocator(0);
  const Product product = random_product(act_order(Format::kInt4), DType::kBFloat16, 3, {24, 256});
  verify(product, Splits::kNone);
  EXPECT_TRUE(same(unpack(packed(product.w), context), product.w, Match::kBytes));
}

TEST_P(Integers, ActOrderTakesLongRowsAndEveryLayoutOfX) {
  const Encoding encoding = act_order(Format::kInt4);
  for (const int64_t tokens : {1, 140})
    verify(random_product(encoding, DType::kFloat16, tokens, {8, 8448}), Splits::kNone);
  for (const Layout layout : kLayouts)
    verify(random_product(encoding, random.pick(kFloatingTypes), 5, {8, 192}), Splits::kNone, {.x = layout});
}

TEST_P(Integers, EachExpertHasItsOwnOrder) {
  for (const Format format : kFormats) {
    for (const DType dtype : kFloatingTypes) {
      Product experts = random_product(act_order(format), dtype, 14, {5, 16, 192});
      experts.offsets = integers_of({0, 3, 3, 11, 12}, random.one_in(2) ? DType::kInt32 : DType::kInt64);
      verify(experts, Splits::kNone);
    }
  }
}

TEST_P(Integers, StorageTakesAnotherOrder) {
  const Product product = random_product(act_order(Format::kInt4), DType::kBFloat16, 2, {16, 128});
  QuantizedTensor other = product.w;
  other.group_index = random_group_index(random, other);
  const PackedWeight w = packed(other);
  backend_for(device()).copy(packed(product.w).packing().storage, w.packing().storage, {device(), context});
  verify_with(w, product, Splits::kNone);
}

TEST_P(Integers, AWeightAtItsZeroPointHidesAnyActivation) {
  for (const Format format : kFormats) {
    const Tensor dense = random_tensor(random, DType::kFloat16, {16, 256});
    for (int64_t row = 0; row < 16; ++row) set_value(dense, row * 256 + 5, 0);
    const QuantizedTensor w = reference_quantize(dense, format, {.symmetric = false});
    for (const DType dtype : kFloatingTypes) {
      for (const int64_t tokens : {1, 20}) {
        const Tensor x = random_tensor(random, dtype, {tokens, 256}, 0x1p-10F);
        set_value(x, 5, 60000);
        verify({.x = x, .w = w}, Splits::kNone);
      }
    }
  }
}

TEST_P(Integers, AGroupIndexChoosesWhichColumnsShareAScale) {
  for (const Format format : kFormats) {
    const Encoding encoding = act_order(format);
    const Shape shape = {2, 3, 151};
    const Tensor x = awkward_tensor(random, random.pick(kFloatingTypes), shape);
    const Tensor index = random_weight(random, encoding, shape).group_index.value_or(Tensor());
    const auto sorted = [&](const Tensor& values) {
      Tensor result = Tensor::empty(values.dtype(), shape);
      const std::vector<float> from = values_of(values);
      int64_t to = 0;
      for (int64_t row = 0; row < 6; ++row) {
        for (int group = 0; group < 3; ++group) {
          for (int64_t col = 0; col < 151; ++col) {
            if (index.data<int32_t>()[row / 3 * 151 + col] == group)
              set_value(result, to++, from[row * 151 + col]);
          }
        }
      }
      return result;
    };
    QuantizeOptions options = encoding.options(random, shape);
    const QuantizedTensor wanted = reference_quantize(sorted(x), format, options);
    options.group_index = index;
    const QuantizedTensor q = quantize(upload(x), format, upload(options), context);
    EXPECT_TRUE(same(q.scales, wanted.scales));
    EXPECT_TRUE(same(sorted(dequantize(q, DType::kFloat32, context).to({})),
                     reference_dequantize(wanted, DType::kFloat32)));
  }
}

TEST_P(Integers, AGroupThatDoesNotExistIsNeverRead) {
  for (const int32_t group : {-1, 2, INT32_MAX}) {
    const QuantizedTensor q = random_weight(random, act_order(Format::kInt4), {3, 128});
    q.group_index.value_or(Tensor()).data<int32_t>()[9] = group;
    EXPECT_REFUSED("give indices from 0 to 1", packed(q));
    if (device().type == DeviceType::kCpu)
      EXPECT_REFUSED("give indices from 0 to 1", dequantize(q, DType::kFloat32));
    else
      EXPECT_TRUE(
          same(dequantize(upload(q), DType::kFloat32, context), reference_dequantize(q, DType::kFloat32)));
  }
}

TEST_P(Integers, BadPartsAndOptionsAreRefused) {
  QuantizedTensor q = random_weight(random, act_order(Format::kInt4), {3, 128});
  fill_bytes(q.group_index.value_or(Tensor()), 0);
  EXPECT_REFUSED("more than 64 columns in group 0", packed(q));
  q.group_index.reset();
  fill_bytes(q.zero_points.value_or(Tensor()), 16);
  EXPECT_REFUSED("from 0 to 15", packed(q));

  const Tensor x = upload(filled(1, DType::kFloat32, {3, 128}));
  const QuantizedTensor parts = upload(q);
  EXPECT_REFUSED("multiple of 32", quantize(x, Format::kInt4, {.block_size = {1, 48}}));
  EXPECT_REFUSED("multiple of 32", quantize(x, Format::kInt8, {.block_size = {2, 64}}));
  EXPECT_REFUSED("is for int4, int8", quantize(x, Format::kFp8, {.symmetric = false}));
  EXPECT_REFUSED("without `scales`", quantize(x, Format::kInt4, {.zero_points = parts.zero_points}));
  EXPECT_REFUSED(
      "without the `zero_points`",
      quantize(x, Format::kInt4, {.block_size = {1, 64}, .scales = parts.scales, .symmetric = false}));
  QuantizedTensor offset_bytes = quantize(x, Format::kInt8);
  offset_bytes.codes = viewed_as(offset_bytes.codes, DType::kUInt8, x.shape());
  EXPECT_REFUSED("needs int8", dequantize(offset_bytes, DType::kFloat32));
}

}  // namespace
}  // namespace nybble::test
