#include "core/fail.hpp"
#include "core/views.hpp"
#include "ops/parts.hpp"
#include "support/device_test.hpp"

namespace nybble::test {
namespace {

Tensor decoded(QuantizedTensor q) {
  for_each_part(q, [](std::string_view, Tensor& part) { part = part.to({}); });
  return reference_dequantize(check_parts("test", "result", q), DType::kFloat32);
}

constexpr Encoding kActOrder{
    .format = Format::kInt4, .block_size = {1, 32}, .symmetric = false, .act_order = true};

class Slice : public DeviceTest {
 protected:
  QuantizedTensor weight(const Encoding& encoding, const Shape& shape) {
    if (encoding.format != Format::kDynamic8) return random_weight(random, encoding, shape);
    return reference_quantize(random_tensor(random, DType::kFloat32, shape), encoding.format);
  }

  /// Those that can be cut along every axis.
  static std::vector<Encoding> encodings() {
    std::vector<Encoding> all = weight_encodings();
    std::erase_if(all, [](const Encoding& encoding) { return encoding.act_order; });
    all.push_back({.format = Format::kDynamic8});
    return all;
  }

  /// Cuts `q` at `edges` and joins the pieces again. Each of them decodes to its share of the values.
  void cut_and_join(const QuantizedTensor& q, int axis, const std::vector<int64_t>& edges) {
    SCOPED_TRACE(text("{}, axis {}, edges {}", describe(q), axis, edges));
    const Tensor values = decoded(q);
    const QuantizedTensor uploaded = upload(q, random.pick(kLayouts));
    std::vector<QuantizedTensor> pieces;
    for (size_t i = 1; i < edges.size(); ++i) {
      pieces.push_back(slice(uploaded, axis, edges[i - 1], edges[i], context));
      const Tensor share = narrowed(values, static_cast<size_t>(axis), edges[i - 1], edges[i] - edges[i - 1]);
      ASSERT_TRUE(same(decoded(pieces.back()), share.to({})));
    }
    ASSERT_TRUE(same(decoded(concatenate(pieces, axis, context)), values));
  }

  /// Joins weights that were made apart, and checks each one's share of the result.
  QuantizedTensor join(const std::vector<QuantizedTensor>& pieces, size_t axis) {
    std::vector<QuantizedTensor> uploaded;
    uploaded.reserve(pieces.size());
    for (const QuantizedTensor& piece : pieces) uploaded.push_back(upload(piece));
    QuantizedTensor whole = concatenate(uploaded, static_cast<int>(axis), context);
    const Tensor values = decoded(whole);
    int64_t first = 0;
    for (const QuantizedTensor& piece : pieces) {
      EXPECT_TRUE(same(narrowed(values, axis, first, piece.shape[axis]).to({}), decoded(piece)))
          << describe(piece);
      first += piece.shape[axis];
    }
    return whole;
  }
};
NYBBLE_ON_EVERY_DEVICE(Slice);

TEST_P(Slice, KeepsEveryValueAlongEveryAxis) {
  for (const Encoding& encoding : encodings()) {
    cut_and_join(weight(encoding, {270, 96}), 0, {0, 1, 64, 64, 131, 270});
    cut_and_join(weight(encoding, {5, 352}), 1, {0, 32, 96, 320, 352});
    cut_and_join(weight(encoding, {3, 50, 96}), 0, {0, 1, 3});
    cut_and_join(weight(encoding, {3, 50, 96}), 1, {0, 7, 50});
    cut_and_join(weight(encoding, {2, 3, 96}), 2, {0, 64, 96});
  }
}

TEST_P(Slice, KeepsRaggedEnds) {
  for (const Encoding& encoding : encodings()) {
    cut_and_join(weight(encoding, {67, 75}), 0, {0, 32, 67});
    cut_and_join(weight(encoding, {1, 75}), 1, {0, 32, 75});
    cut_and_join(weight(encoding, {3, 75}), 1, {0, 0, 75});
    cut_and_join(weight(encoding, {0, 64}), 1, {0, 32, 64});
  }
}

TEST_P(Slice, CutsRectanglesAnywhere) {
  for (int trial = 0; trial < 40; ++trial) {
    const std::array<int64_t, 5> extents = {1, 6, 16, 128, BlockSize::kWhole};
    const Encoding encoding{.format = Format::kFp8,
                            .block_size = {random.pick(extents), random.pick(extents)}};
    cut_and_join(weight(encoding, {2, 40, 40}), 1 + trial % 2,
                 {0, random.integer(0, 20), random.integer(20, 40), 40});
  }
}

TEST_P(Slice, KeepsBlocksThatTheCutDoesNotTouch) {
  const QuantizedTensor q = upload(weight({.format = Format::kFp8, .block_size = {128, 128}}, {300, 256}));
  EXPECT_EQ(slice(q, 0, 128, 300, context).block_size, (BlockSize{128, 128}));
  EXPECT_EQ(slice(q, -2, 64, 300, context).block_size, (BlockSize{64, 128}));
}

TEST_P(Slice, JoinsWeightsThatWereMadeApart) {
  for (const Encoding& encoding : encodings()) {
    join({weight(encoding, {48, 96}), weight(encoding, {16, 96}), weight(encoding, {5, 96})}, 0);
    join({weight(encoding, {2, 8, 96}), weight(encoding, {2, 8, 96})}, 1);
  }
  join({weight({.format = Format::kNf4, .block_size = {1, 128}}, {4, 256}),
        weight({.format = Format::kNf4, .double_quant = true}, {4, 64})},
       1);
  const auto fp8 = [&](DType dtype, BlockSize block) {
    return reference_quantize(random_tensor(random, dtype, {8, 64}), Format::kFp8, {.block_size = block});
  };
  join({fp8(DType::kBFloat16, {}), fp8(DType::kFloat16, {4, 16}), fp8(DType::kFloat32, {-1, -1})}, 0);
}

TEST_P(Slice, JoinsIntegersOfEveryGrouping) {
  for (int trial = 0; trial < 60; ++trial) {
    const Format format = random.one_in(2) ? Format::kInt4 : Format::kInt8;
    const auto axis = static_cast<size_t>(trial % 3);
    const auto piece = [&] {
      const std::array<BlockSize, 5> blocks = {{{1, 32}, {1, 64}, {1, 96}, {1, -1}, {-1, -1}}};
      return weight({.format = format,
                     .block_size = random.pick(blocks),
                     .symmetric = random.one_in(2),
                     .act_order = axis != 1 && random.one_in(3)},
                    {2, 3, 160});
    };
    const QuantizedTensor whole = join({piece(), piece(), piece()}, axis);
    EXPECT_TRUE(same(dequantize(pack(whole, context), DType::kFloat32, context), decoded(whole)))
        << describe(whole);
  }
}

TEST_P(Slice, CutsActOrderOnlyBetweenItsGroups) {
  const QuantizedTensor q = weight(kActOrder, {3, 6, 96});
  cut_and_join(q, 0, {0, 1, 3});
  cut_and_join(q, 1, {0, 0, 2, 6});
  cut_and_join(q, 2, {0, 96});
  QuantizedTensor wide = join({q, weight(kActOrder, {3, 6, 75})}, 2);
  for_each_part(wide, [](std::string_view, Tensor& part) { part = part.to({}); });
  cut_and_join(wide, 2, {0, 96, 171});
  EXPECT_REFUSED("act-order", slice(upload(q), 2, 0, 32));
  EXPECT_REFUSED("differ in `group_index`",
                 concatenate(std::array{upload(q), upload(weight(kActOrder, q.shape))}, 1));
}

TEST_P(Slice, CutsWithinAnIntegerGroupAtAnyByte) {
  for (const auto& [format, begin] : {std::pair{Format::kInt4, 6}, {Format::kInt8, 7}}) {
    const QuantizedTensor q = weight({.format = format, .block_size = {1, -1}, .symmetric = false}, {3, 75});
    for (const int64_t end : {begin + 10, 75}) {
      EXPECT_TRUE(same(decoded(slice(upload(q), 1, begin, end, context)),
                       narrowed(decoded(q), 1, begin, end - begin).to({})));
    }
  }
  const QuantizedTensor int4 = upload(weight({.format = Format::kInt4}, {3, 256}));
  EXPECT_REFUSED("multiples of 2", slice(int4, 1, 1, 8));
  EXPECT_REFUSED("multiples of 2", slice(int4, 1, 0, 7));
  EXPECT_REFUSED("multiples of 32", slice(int4, 1, 8, 256));
}

TEST_P(Slice, KeepsTheFewestGlobalScales) {
  const Encoding encoding{.global_scale = GlobalScale::kOne};
  const QuantizedTensor a = weight(encoding, {8, 32});
  const QuantizedTensor b = weight(encoding, {8, 32});
  EXPECT_EQ(join({a, a}, 0).global_scale.value().shape(), Shape{});
  const QuantizedTensor fused = join({a, b}, 0);
  EXPECT_EQ(fused.global_scale.value().shape(), Shape{16});
  EXPECT_TRUE(same(slice(fused, 0, 8, 16, context), b));
  EXPECT_EQ(stack(std::array{upload(a), upload(b)}, context).global_scale.value().shape(), Shape{2});
}

TEST_P(Slice, StacksAndSelectsExperts) {
  std::vector<Encoding> kinds = encodings();
  kinds.push_back(kActOrder);
  for (const Encoding& encoding : kinds) {
    const std::array experts = {weight(encoding, {6, 48}), weight(encoding, {6, 48}),
                                weight(encoding, {6, 48})};
    const QuantizedTensor all =
        stack(std::array{upload(experts[0]), upload(experts[1]), upload(experts[2])}, context);
    ASSERT_EQ(all.shape, (Shape{3, 6, 48}));
    for (size_t i = 0; i < experts.size(); ++i) {
      EXPECT_TRUE(same(decoded(select(all, static_cast<int64_t>(i), context)), decoded(experts[i])))
          << describe(all);
    }
  }
}

TEST_P(Slice, KeepsNoViewOfItsArgument) {
  for (const Encoding& encoding : encodings()) {
    const QuantizedTensor q = weight(encoding, {4, 64});
    const QuantizedTensor uploaded = upload(q);
    const std::array results = {slice(uploaded, 0, 0, 4, context), concatenate({&uploaded, 1}, 1, context)};
    for_each_part(uploaded, [&](std::string_view, const Tensor& part) {
      Placed{part, viewed_as(part, DType::kUInt8, {part.nbytes()})}.poison();
    });
    for (const QuantizedTensor& result : results)
      EXPECT_TRUE(same(decoded(result), decoded(q))) << describe(q);
  }
}

TEST_P(Slice, ReadsOnlyTheScalesOfThePiece) {
  for (const Encoding& encoding : {Encoding{.format = Format::kNf4, .double_quant = true},
                                   Encoding{.scale_layout = ScaleLayout::kSwizzled}}) {
    const QuantizedTensor q = upload(weight(encoding, {256, 8, 64}));
    size_t bytes = 0;
    const Context counting{.allocator = [&](Device where, size_t size) {
      bytes += size;
      return context.allocator(where, size);
    }};
    (void)select(q, 100, counting);
    EXPECT_LT(bytes, 2048U) << describe(q);
  }
}

TEST_P(Slice, RefusesWhatWouldChangeValues) {
  const QuantizedTensor nvfp4 = upload(weight({.global_scale = GlobalScale::kOne}, {4, 40}));
  const QuantizedTensor nf4 = upload(weight({.format = Format::kNf4}, {16, 40}));
  EXPECT_REFUSED("multiples of 16", slice(nvfp4, 1, 8, 32));
  EXPECT_REFUSED("multiples of 16", slice(nvfp4, 1, 0, 8));
  EXPECT_REFUSED("multiples of 16", concatenate(std::array{nvfp4, nvfp4}, 1));
  EXPECT_REFUSED("multiples of 4", slice(nf4, 0, 2, 16));
  EXPECT_REFUSED("multiples of 32", slice(nf4, 1, 0, 32));
  const QuantizedTensor other = upload(weight({.global_scale = GlobalScale::kOne}, {4, 32}));
  EXPECT_REFUSED("different global scales", concatenate(std::array{other, nvfp4}, 1));
  QuantizedTensor dividing = nvfp4;
  dividing.global_scale_divides = true;
  EXPECT_REFUSED("global_scale_divides", concatenate(std::array{nvfp4, dividing}, 0));
}

TEST_P(Slice, RefusesBadArguments) {
  const QuantizedTensor q = upload(weight({}, {4, 32}));
  EXPECT_REFUSED("`axis` is 2", slice(q, 2, 0, 1));
  EXPECT_REFUSED("`end` is 5", slice(q, 0, 0, 5));
  EXPECT_REFUSED("`begin` is 3", slice(q, 0, 3, 2));
  EXPECT_REFUSED("pass a stack", select(q, 0));
  EXPECT_REFUSED("`index` is 1", select(stack({&q, 1}), 1));
  EXPECT_REFUSED("is empty", concatenate({}, 0));
  EXPECT_REFUSED("`pieces[1]` is mxfp4",
                 concatenate(std::array{q, upload(weight({Format::kMxfp4}, {4, 32}))}, 0));
  EXPECT_REFUSED("shape [4, 64]", concatenate(std::array{q, upload(weight({}, {4, 64}))}, 0));
  EXPECT_REFUSED("one shape", stack(std::array{q, upload(weight({}, {5, 32}))}));
}

}  // namespace
}  // namespace nybble::test
