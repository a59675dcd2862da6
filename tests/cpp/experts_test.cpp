#include <numeric>

#include "core/fail.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Experts : public ProductTest {
 protected:
  /// Expert i has `counts[i]` rows of x, and `tail` more rows belong to none.
  Product routed(const Encoding& encoding, DType dtype, std::vector<int64_t> counts, int64_t rows,
                 int64_t cols, int64_t tail = 0) {
    std::partial_sum(counts.begin(), counts.end(), counts.begin());
    Product product = random_product(encoding, dtype, counts.back() + tail, {std::ssize(counts), rows, cols});
    product.offsets = integers_of(counts, random.one_in(2) ? DType::kInt32 : DType::kInt64);
    return product;
  }

  std::vector<int64_t> random_counts(int64_t experts, int64_t most, int64_t one_active_in) {
    std::vector<int64_t> counts(experts);
    for (int64_t& count : counts) count = random.one_in(one_active_in) ? random.integer(0, most) : 0;
    return counts;
  }
};
NYBBLE_ON_EVERY_DEVICE(Experts);

TEST_P(Experts, Smoke) {
  context.allocator = dirty_allocator(0);
  verify(routed({Format::kMxfp4}, DType::kBFloat16, {3, 0, 20, 1}, 72, 320, 2));
}

TEST_P(Experts, EveryWayToStoreAWeight) {
  for (const Encoding& encoding : weight_encodings()) {
    verify(routed(encoding, random.pick(kFloatingTypes), {5, 0, 19, 1}, 136, 384));
  }
}

TEST_P(Experts, GlobalScaleOfEachExpertOrRow) {
  for (const GlobalScale kind : {GlobalScale::kPerMatrix, GlobalScale::kPerRow}) {
    for (const bool divides : {false, true}) {
      const Encoding encoding{.format = Format::kNvfp4, .global_scale = kind, .divides = divides};
      verify(routed(encoding, DType::kBFloat16, {2, 9, 0, 4}, 72, 256));
    }
  }
}

TEST_P(Experts, EmptyExpertsAndTailRows) {
  for (const std::vector<int64_t>& counts : std::vector<std::vector<int64_t>>{
           {0, 0, 0}, {0, 0, 7}, {7, 0, 0}, {1}, {8, 16, 32, 64, 128}, {9, 17, 33, 65, 129}, {1, 300, 1}}) {
    for (const int64_t tail : {0, 1, 150}) {
      SCOPED_TRACE(text("rows {} and {} more", counts, tail));
      verify(routed(random.pick(plain_encodings()), DType::kBFloat16, counts, 40, 256, tail));
    }
  }
}

TEST_P(Experts, TailRowsAreZeroBesideANanScale) {
  const Product product = routed({Format::kFp8}, DType::kBFloat16, {2, 3}, 40, 256, 4);
  store_float(product.w.scales.data(), product.w.scales.dtype(), 0, kNan);
  verify(product);
}

TEST_P(Experts, ManyExperts) {
  verify(routed({Format::kNvfp4}, DType::kBFloat16, random_counts(128, 1, 8), 256, 256));
  verify(routed({Format::kMxfp4}, DType::kBFloat16, random_counts(32, 90, 1), 640, 320, 3));
  verify(routed({Format::kNf4}, DType::kFloat16, random_counts(257, 5, 2), 24, 128));
  verify(routed({Format::kFp8}, DType::kFloat16, random_counts(1500, 3, 3), 8, 128, 1));
}

TEST_P(Experts, LongRowsUnderEverySplit) {
  verify(routed({Format::kMxfp4}, DType::kBFloat16, {1, 0, 1, 1, 0, 1}, 192, 2880), Splits::kAll);
  verify(routed({Format::kNvfp4}, DType::kFloat16, {70, 3, 0, 18}, 136, 2048, 4), Splits::kAll);
}

TEST_P(Experts, RandomProblems) {
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t experts = random.integer(1, 9);
    const std::vector<int64_t> counts = random_counts(experts, random.one_in(3) ? 80 : 10, 1 + trial % 2);
    const int64_t unit = random.pick(std::array<int64_t, 3>{1, 32, 64});
    const int64_t cols = unit * random.integer(1, 400 / unit);
    const int64_t rows = random.integer(1, 150);
    const DType dtype = random.pick(kFloatingTypes);
    SCOPED_TRACE(text("rows {} and {} more", counts, trial % 3));
    const Product product = routed(random.pick(weight_encodings()), dtype, counts, rows, cols, trial % 3);
    verify(product, {random.pick(kLayouts), random.pick(kLayouts)});
  }
}

TEST_P(Experts, QuantizedX) {
  for (const Encoding& encoding : std::vector<Encoding>{
           {.format = Format::kNvfp4, .global_scale = GlobalScale::kPerRow, .divides = true},
           {.format = Format::kNvfp4, .scale_layout = ScaleLayout::kSwizzled},
           {.format = Format::kMxfp4, .scale_layout = ScaleLayout::kSwizzled}}) {
    Product product = routed(encoding, DType::kBFloat16, {100, 0, 37}, 72, 256, 2);
    product.quantized_x = random_weight(random, encoding, product.x.shape());
    verify(product);
  }
}

TEST_P(Experts, EmptyAxes) {
  verify(routed({Format::kNvfp4}, DType::kBFloat16, {2, 1}, 0, 64));
  Product no_terms = routed({Format::kNvfp4}, DType::kBFloat16, {2, 0, 1}, 8, 0, 1);
  no_terms.bias = random_tensor(random, DType::kFloat32, {3, 8});
  verify(no_terms);
}

TEST_P(Experts, BadOffsetsFillTheResultWithNan) {
  const Product product = routed({Format::kMxfp4}, DType::kBFloat16, {10, 10, 20}, 136, 256);
  const PackedWeight w = packed(product.w);
  const Tensor x = upload(product.x);
  for (const std::vector<int64_t>& ends : std::vector<std::vector<int64_t>>{
           {20, 10, 40}, {-1, 20, 40}, {10, 20, 41}, {10, 1 << 30, 40}, {10, 20, (int64_t{1} << 32) + 40}}) {
    const Tensor offsets = upload(integers_of(ends, ends[2] > 1 << 30 ? DType::kInt64 : DType::kInt32));
    for_each_kernel(text("offsets {}", ends), Splits::kOneInTurn, [&](const Context& forced) {
      const Tensor out = upload(filled(1, DType::kBFloat16, {40, 136}));
      grouped_linear(x, w, offsets, {}, {.out = out}, forced);
      return same(out, filled(kNan, DType::kBFloat16, {40, 136}));
    });
  }
}

}  // namespace
}  // namespace nybble::test
