// Which of the CPU's multipliers each input gets, under every instruction set that runs here.

#include <map>

#include "core/fail.hpp"
#include "os/cpu.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

constexpr int64_t kRows = 130;
constexpr int64_t kCols = 320;

class HostSelection : public ProductTest {
 protected:
  /// With activations within a factor of four of each other.
  Product tame_product(const Encoding& encoding, int64_t tokens, const Shape& shape = {kRows, kCols}) {
    const Product product = random_product(encoding, DType::kBFloat16, tokens, shape);
    for (int64_t i = 0; i < product.x.numel(); ++i)
      set_value(product.x, i, static_cast<float>(random.integer(64, 250)) / (random.one_in(2) ? 64 : -64));
    return product;
  }

  /// Beyond every narrow multiplier: outliers leave most values over, and one value is tiny.
  static void make_wild(const Tensor& x, int64_t token) {
    for (int64_t k = 0; k < kCols; k += 16) set_value(x, token * kCols + k, 0x1p20F);
    set_value(x, token * kCols + 1, 0x1p-100F);
  }

  struct Outcome {
    Tensor y;
    std::string multiplier;
  };

  static Outcome run(const Product& product, const PackedWeight& w, const std::string& set) {
    std::string chosen;
    const Tensor y = linear(product.x, w, {}, {.out_dtype = DType::kFloat32},
                            {.overrides = {.kernel = set, .chosen = &chosen}});
    EXPECT_TRUE(chosen.starts_with(set + "/")) << chosen;
    return {y, chosen.substr(set.size() + 1)};
  }

  /// `special` names the sets that use something other than `usual`.
  void expect(const Product& product, const std::map<std::string, std::string>& special,
              const std::string& usual = "float32") {
    const PackedWeight w = packed(product.w);
    for (const KernelInfo& set : info().kernels) {
      EXPECT_EQ(run(product, w, set.name).multiplier,
                special.contains(set.name) ? special.at(set.name) : usual)
          << set.name << ", " << describe(product);
    }
  }

  const std::string fixed = "fixed_point";
  const std::string pairs = "bfloat16";
};
INSTANTIATE_TEST_SUITE_P(Cpu, HostSelection, testing::Values(DeviceType::kCpu));

TEST_P(HostSelection, OrdinaryTokensGetTheNarrowMultipliers) {
  for (const Format format : {Format::kNvfp4, Format::kMxfp4, Format::kInt4, Format::kNf4}) {
    const std::string bytes = format == Format::kNf4 ? "float32" : fixed;
    const std::string panel = os::is_amd_processor() ? fixed : "float32";
    expect(tame_product({format}, 1),
           {{"avx2", fixed}, {"avx512_bf16", pairs}, {"neon_dot", bytes}, {"neon_bf16", pairs}});
    expect(tame_product({format}, 3), {{"avx512_bf16", pairs}, {"neon_bf16", pairs}});
    expect(tame_product({format}, 8), {{"avx512_bf16", pairs}, {"amx", pairs}, {"neon_bf16", pairs}});
    expect(tame_product({format}, 64),
           {{"avx2", panel}, {"avx512_bf16", pairs}, {"amx", pairs}, {"neon_bf16", pairs}});
  }
  for (const Encoding& encoding :
       std::initializer_list<Encoding>{{Format::kFp8},
                                       {Format::kMxfp8},
                                       {Format::kMxfp8E5M2},
                                       {Format::kInt8},
                                       {.format = Format::kInt4, .symmetric = false}}) {
    expect(tame_product(encoding, 3),
           {{"avx512_bf16", encoding.format == Format::kInt8 ? "float32" : pairs}});
    expect(tame_product(encoding, 6), {{"avx512_bf16", pairs}, {"amx", pairs}, {"neon_bf16", pairs}});
  }
}

TEST_P(HostSelection, OneNearlyDeadRowKeepsTheNarrowMultipliers) {
  const Tensor dense = random_tensor(random, DType::kFloat32, {kRows, kCols});
  for (int64_t k = 0; k < kCols; ++k) set_value(dense, 70 * kCols + k, 0x1p-100F * static_cast<float>(k % 7));
  for (const Format format : {Format::kMxfp4, Format::kMxfp8, Format::kNf4, Format::kInt4}) {
    Product product = tame_product({format}, 18);
    product.w = reference_quantize(dense, format);
    product.bias.reset();
    product.out_dtype = DType::kFloat32;
    expect(product, {{"avx512_bf16", pairs}, {"amx", pairs}, {"neon_bf16", pairs}});
    verify(product);
  }
}

TEST_P(HostSelection, OtherInputsGetFloat32) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32})
    expect(random_product({Format::kNvfp4}, dtype, 1, {kRows, kCols}), {});
  for (const int64_t tokens : {1, 3, 64}) {
    const Product product = tame_product({Format::kNvfp4}, tokens);
    for (int64_t token = 0; token < tokens; ++token) make_wild(product.x, token);
    expect(product, {});
  }
  expect(tame_product({Format::kNvfp4}, 1, {64, kCols}), {{"avx512_bf16", pairs}, {"neon_bf16", pairs}});
  expect(tame_product({Format::kNf4}, 1, {kRows, 72}), {}, "general");
}

TEST_P(HostSelection, AFewLeftoversKeepALoneTokenInFixedPoint) {
  const Product product = tame_product({Format::kMxfp4}, 1);
  for (int64_t k = 0; k < kCols; k += 10) set_value(product.x, k, 0x1p-30F);
  expect(product, {{"avx2", fixed}, {"avx512_bf16", pairs}, {"neon_dot", fixed}, {"neon_bf16", pairs}});
}

TEST_P(HostSelection, ATokenChangesNoOthersBitsOrMultiplier) {
  for (const Format format : {Format::kNvfp4, Format::kNf4, Format::kInt4, Format::kFp8}) {
    for (const int64_t tokens : {3, 7, 12, 64}) {
      for (const KernelInfo& set : info().kernels) {
        Product product = tame_product({format}, tokens);
        product.bias.reset();
        product.out_dtype = DType::kFloat32;
        const PackedWeight w = packed(product.w);
        const Outcome tame = run(product, w, set.name);
        make_wild(product.x, 1);
        const Outcome one = run(product, w, set.name);
        for (int64_t token = 2; token < tokens; ++token) make_wild(product.x, token);
        const Outcome most = run(product, w, set.name);

        SCOPED_TRACE(text("{}, {}", set.name, describe(product)));
        EXPECT_EQ(one.multiplier, tame.multiplier == "float32" ? "float32" : tame.multiplier + "+float32");
        EXPECT_TRUE(same(slice(one.y, 2, tokens), slice(tame.y, 2, tokens)));
        EXPECT_TRUE(same(slice(most.y, 0, 2), slice(one.y, 0, 2)));
        EXPECT_TRUE(same(slice(most.y, 0, 1), slice(tame.y, 0, 1)));
        if (tokens < 10) {
          EXPECT_TRUE(Expected(product).admits(most.y));
        }
      }
    }
  }
}

TEST_P(HostSelection, OnlySlowPathsGiveTheirCause) {
  std::string chosen;
  const auto cause_for = [&](const Product& product) {
    std::string said;
    linear(
        product.x, packed(product.w), {}, {},
        {.overrides = {.chosen = &chosen}, .on_slow_path = [&](std::string_view cause) { said += cause; }});
    return said;
  };
  const Product product = tame_product({Format::kNf4}, 6);
  set_value(product.x, 0, 0x1p20F);
  EXPECT_EQ(cause_for(product), "");
  set_value(product.x, 0, 0x1p-100F);
  const bool says_twice = cause_for(product).starts_with("a multiply decodes its weight twice");
  EXPECT_EQ(says_twice, chosen.ends_with("+float32")) << chosen;
  set_value(product.x, 0, 0x1p64F);
  EXPECT_TRUE(cause_for(product).starts_with("a multiply computes tokens again"));
  EXPECT_TRUE(cause_for(tame_product({Format::kNf4}, 1, {kRows, 72}))
                  .ends_with("130 x 72 weight in nf4 do not fit the packed layout"));
}

TEST_P(HostSelection, ExpertsWithWildAndTameTokens) {
  Product product = tame_product({Format::kNvfp4}, 80, {5, kRows, kCols});
  product.offsets = integers_of({1, 1, 5, 6, 76}, DType::kInt32);
  for (const int64_t token : {2, 5, 6, 40, 75}) make_wild(product.x, token);
  verify(product);
}

}  // namespace
}  // namespace nybble::test
