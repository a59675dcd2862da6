#include <cstdint>
#include <vector>

#include "core/fail.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Multiply : public ProductTest {};
NYBBLE_ON_EVERY_DEVICE(Multiply);

TEST_P(Multiply, Smoke) {
  context.allocator = dirty_allocator(0);
  verify(random_product({Format::kNvfp4}, DType::kBFloat16, 5, {136, 1280}));
  verify(random_product({Format::kMxfp4}, DType::kFloat16, 70, {72, 416}));
  verify(random_product({.format = Format::kNf4, .double_quant = true}, DType::kBFloat16, 19, {40, 512}));
  verify(random_product({Format::kFp8, {128, 128}}, DType::kBFloat16, 1, {130, 384}));
  verify(random_product({Format::kFp4}, DType::kFloat32, 3, {9, 72}), Splits::kNone);
}

// Multiplies read weights before the previous kernel has ended. Each of these takes the memory of the last.
TEST_P(Multiply, SmokeAWeightPackedJustBefore) {
  context.allocator = {};
  for (const Encoding& encoding :
       {Encoding{Format::kNvfp4}, {.format = Format::kNf4, .double_quant = true}}) {
    for (const int64_t tokens : {1, 70, 1, 70}) {
      Product product = random_product(encoding, DType::kFloat16, tokens, {64, 256});
      product.bias.reset();
      product.out_dtype = DType::kFloat16;
      const Tensor x = upload(product.x);
      EXPECT_TRUE(Expected(product).admits(linear(x, packed(product.w), {}, {}, context)))
          << describe(product);
    }
  }
}

TEST_P(Multiply, EveryFormatAndType) {
  for (const Encoding& encoding : plain_encodings()) {
    for (const DType dtype : kFloatingTypes) {
      for (const int64_t tokens : {1, 16, 75}) verify(random_product(encoding, dtype, tokens, {192, 512}));
    }
  }
}

TEST_P(Multiply, EveryWayToStoreAWeight) {
  for (const Encoding& encoding : weight_encodings()) {
    verify(random_product(encoding, DType::kBFloat16, 9, {264, 768}));
    verify(random_product(encoding, DType::kFloat16, 33, {130, 320}));
  }
}

TEST_P(Multiply, EverySplit) {
  for (const Encoding& encoding : plain_encodings()) {
    verify(random_product(encoding, DType::kBFloat16, random.integer(1, 40), {144, 128 * 17}), Splits::kAll);
    verify(random_product(encoding, DType::kFloat16, random.integer(1, 140), {72, 256}), Splits::kAll);
  }
}

TEST_P(Multiply, ShapesThatNeedPadding) {
  for (const Shape& shape : std::vector<Shape>{
           {464, 2688}, {2688, 464}, {130, 256}, {48, 232}, {64, 72}, {1, 1}, {1, 4096}, {257, 7}}) {
    for (const Encoding& encoding : plain_encodings()) {
      verify(random_product(encoding, random.pick(kFloatingTypes), random.integer(1, 20), shape));
    }
  }
}

TEST_P(Multiply, EveryLayoutOfXAndOut) {
  for (const Layout layout : kLayouts) {
    for (const DType dtype : kFloatingTypes) {
      const Product product = random_product(random.pick(plain_encodings()), dtype, 21, {136, 256});
      verify(product, {.x = layout});
      verify(product, {.out = layout});
    }
  }
}

TEST_P(Multiply, RandomProblems) {
  for (int trial = 0; trial < 120; ++trial) {
    const int64_t rows = random.integer(1, 300);
    const int64_t unit = random.pick(std::array<int64_t, 5>{1, 8, 32, 64, 128});
    const int64_t cols = unit * random.integer(1, 900 / unit);
    const int64_t tokens = random.integer(1, random.one_in(3) ? 150 : 20);
    const Encoding encoding = random.pick(weight_encodings());
    const Product product = random_product(encoding, random.pick(kFloatingTypes), tokens, {rows, cols});
    const auto layout = [&] { return random.one_in(2) ? random.pick(kLayouts) : Layout::kContiguous; };
    verify(product, {layout(), layout()});
  }
}

TEST_P(Multiply, LeadingAxesOfX) {
  for (const Shape& shape : std::vector<Shape>{{128}, {2, 3, 128}, {2, 1, 5, 128}}) {
    for (const Layout layout : {Layout::kContiguous, Layout::kPadded, Layout::kTransposed}) {
      verify({.x = random_tensor(random, DType::kBFloat16, shape),
              .w = random_weight(random, {Format::kNvfp4}, {40, 128})},
             {layout, layout});
    }
  }
}

/// Every count to 34, then each multiple of 8 and its neighbours.
std::vector<int64_t> token_counts(int64_t most) {
  std::vector<int64_t> counts;
  for (int64_t count = 1; count <= most; ++count) {
    if (count <= 34 || (count + 1) % 8 <= 2) counts.push_back(count);
  }
  return counts;
}

TEST_P(Multiply, BothSidesOfEveryTokenTile) {
  constexpr int64_t kMostTokens = 529;
  const Product product = random_product({Format::kNvfp4}, DType::kBFloat16, kMostTokens, {24, 384});
  const Expected expected(product);
  const PackedWeight w = packed(product.w);
  const Tensor x = upload(product.x);
  const std::optional<Tensor> bias = upload(product.bias);
  for (const int64_t tokens : token_counts(kMostTokens)) {
    const Placed out = poisoned(product.out_dtype, {tokens, 24});
    const std::string details = text("{} tokens of {}", tokens, describe(product));
    for_each_kernel(details, tokens % 5 == 0 ? Splits::kOneInTurn : Splits::kNone,
                    [&](const Context& forced) {
                      out.poison();
                      linear(slice(x, 0, tokens), w, bias, {.out = out.view}, forced);
                      return expected.admits(out.read());
                    });
  }
}

TEST_P(Multiply, ThousandsOfTokens) {
  for (const int64_t tokens : {2048, 3072, 4096, 4099}) {
    verify(random_product(random.pick(plain_encodings()), DType::kBFloat16, tokens, {72, 128}));
  }
}

// An H100 has 132 multiprocessors, so a persistent block meets several of these tiles.
TEST_P(Multiply, MoreTilesThanMultiprocessors) {
  verify(random_product({Format::kNvfp4}, DType::kBFloat16, 3, {128 * 401 + 8, 384}));
  verify(random_product({Format::kNf4}, DType::kFloat16, 16, {128 * 141, 640}));
  verify(random_product({Format::kMxfp4}, DType::kBFloat16, 530, {128 * 47, 384}));
  verify(random_product({Format::kInt4}, DType::kBFloat16, 700, {128 * 46, 640}), Splits::kAll);
  verify(random_product({Format::kFp8}, DType::kFloat16, 40, {128 * 150, 256}));
}

TEST_P(Multiply, ManyLapsOfThePipeline) {
  verify(random_product({Format::kNvfp4}, DType::kBFloat16, 1, {512, 8192}), Splits::kAll);
  verify(random_product({Format::kMxfp4}, DType::kFloat16, 16, {256, 28672}), Splits::kAll);
  verify(random_product({Format::kNf4}, DType::kFloat16, 130, {256, 14336}), Splits::kAll);
  verify(random_product({Format::kFp8, {128, 128}}, DType::kBFloat16, 270, {384, 7168}), Splits::kAll);
}

// Two tiles of rows, so that a pair of blocks can share their tokens.
TEST_P(Multiply, EveryWidthOfAWideTile) {
  for (int64_t tokens = 79; tokens < 280; tokens += 16)
    verify(random_product(random.pick(plain_encodings()), DType::kBFloat16, tokens + random.integer(0, 2),
                          {256, 192}));
}

TEST_P(Multiply, QuantizedX) {
  for (const Encoding& encoding : weight_encodings()) {
    const int64_t tokens = random.integer(1, 140);
    const int64_t cols = random.one_in(4) ? 232 : 256;
    Product product = random_product({encoding.format}, DType::kBFloat16, tokens, {72, cols});
    product.quantized_x = random_weight(random, encoding, {tokens, cols});
    verify(product);
  }
}

TEST_P(Multiply, EmptyAxes) {
  for (const Encoding& encoding : plain_encodings()) {
    verify(random_product(encoding, DType::kBFloat16, 0, {16, 64}), Splits::kNone);
    verify(random_product(encoding, DType::kBFloat16, 3, {0, 64}), Splits::kNone);
    Product no_terms = random_product(encoding, DType::kBFloat16, 3, {16, 0});
    no_terms.bias.reset();
    verify(no_terms);
    no_terms.bias = random_tensor(random, DType::kFloat32, {16});
    verify(no_terms);
  }
}

TEST_P(Multiply, OutMayBeX) {
  Product product = random_product({Format::kMxfp4}, DType::kBFloat16, 40, {256, 256});
  product.out_dtype = DType::kBFloat16;
  const Tensor x = upload(product.x);
  linear(x, packed(product.w), upload(product.bias), {.out = x}, context);
  EXPECT_TRUE(Expected(product).admits(x));
}

TEST_P(Multiply, ResultTakesTheTypeOfXUnlessTold) {
  const PackedWeight w = packed(random_weight(random, {Format::kNvfp4}, {8, 32}));
  const Tensor x = upload(random_tensor(random, DType::kFloat16, {2, 3, 32}));
  EXPECT_EQ(describe(linear(x, w)), "float16 [2, 3, 8]");
  EXPECT_EQ(describe(linear(x, w, {}, {.out_dtype = DType::kFloat32})), "float32 [2, 3, 8]");
  EXPECT_EQ(describe(linear(quantize(x, Format::kNvfp4), w)), "bfloat16 [2, 3, 8]");
}

TEST_P(Multiply, RepeatsBitForBit) {
  for (const Shape& size : std::vector<Shape>{{16, 512, 3584}, {1, 512, 8192}, {100, 256, 2048}}) {
    const Product product =
        random_product(random.pick(plain_encodings()), DType::kBFloat16, size[0], {size[1], size[2]});
    const PackedWeight w = packed(product.w);
    const Tensor x = upload(product.x);
    for_each_kernel(describe(product), Splits::kOneInTurn, [&](const Context& forced) {
      const auto run = [&] { return linear(x, w, {}, {.out_dtype = DType::kFloat32}, forced); };
      const Tensor first = run();
      testing::AssertionResult result = testing::AssertionSuccess();
      for (int again = 0; again < 3 && result; ++again) result = same(run(), first, Match::kBytes);
      return result;
    });
  }
}

TEST_P(Multiply, RowsDoNotAffectEachOther) {
  for (const Encoding& encoding : plain_encodings()) {
    const Product product = random_product(encoding, random.pick(kFloatingTypes), 8, {136, 328});
    const PackedWeight w = packed(product.w);
    const Tensor clean = upload(product.x);
    fill_bytes(slice(product.x, 5, 8), kPoison);
    const Tensor padded = upload(product.x);
    for_each_kernel(describe(product), Splits::kOneInTurn, [&](const Context& forced) {
      return same(slice(linear(padded, w, {}, {}, forced), 0, 5),
                  slice(linear(clean, w, {}, {}, forced), 0, 5));
    });
  }
}

}  // namespace
}  // namespace nybble::test
