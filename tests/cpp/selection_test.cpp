// Which kernel a problem gets. Other tests let a forced kernel decline; these say when it must not.

#include "checks/turing.hpp"
#include "core/fail.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Selection : public ProductTest {
 protected:
  /// The part of the chosen kernel's name before its shape.
  std::string family_for(const Product& product, std::string_view forced = {}) {
    std::string chosen;
    const Context watched{.overrides = {.kernel = forced, .chosen = &chosen}};
    const PackedWeight w = packed(product.w);
    if (product.offsets)
      grouped_linear(upload(product.x), w, upload(*product.offsets), {}, {}, watched);
    else
      linear(upload(product.x), w, {}, {}, watched);
    return chosen.substr(0, chosen.find('_'));
  }

  /// The families that a GPU should use for a few tokens, and for many. On Hopper, few may take either.
  static std::pair<std::string, std::string> fast_families() {
    const std::string& gpu = info().architecture;
    if (gpu == "sm_90") return {"skinny", "wgmma"};
    if (gpu.starts_with("sm_")) return {"skinny", "mma"};
    return gpu.starts_with("gfx10") ? std::pair("fma", "fma") : std::pair("matrix", "matrix");
  }
};
INSTANTIATE_TEST_SUITE_P(Cuda, Selection, testing::Values(DeviceType::kCuda));
INSTANTIATE_TEST_SUITE_P(Hip, Selection, testing::Values(DeviceType::kHip));

TEST_P(Selection, SmokeOrdinaryProblemsGetTheTensorCores) {
  const auto [few, many] = fast_families();
  for (const Encoding& encoding : plain_encodings()) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      if (is_turing(info()) && dtype == DType::kBFloat16) continue;
      const std::string details = text("{} in {}", name_of(encoding.format), name_of(dtype));
      const std::string family = family_for(random_product(encoding, dtype, 1, {64, 4096}));
      EXPECT_TRUE(family == few || (few == "skinny" && family == "wgmma" && family == many))
          << family << " for " << details;
      EXPECT_EQ(family_for(random_product(encoding, dtype, 70, {32, 64})), many) << details;
    }
    Product experts = random_product(encoding, usual_type(info()), 4, {2, 32, 64});
    experts.offsets = integers_of({1, 4}, DType::kInt32);
    const std::string family = family_for(experts);
    EXPECT_TRUE(family == few || family == many) << family << " for " << describe(experts);
  }
}

TEST_P(Selection, SmokeOneTokensExpertsAreNotSorted) {
  if (fast_families().first != "skinny" || is_turing(info()))
    GTEST_SKIP() << "that kernel needs Ampere or later";
  const Tensor x = upload(random_tensor(random, DType::kBFloat16, {1, 128}));
  const Tensor experts = upload(viewed_as(integers_of({2, 0}, DType::kInt32), DType::kInt32, {1, 2}));
  const Tensor weights = upload(filled(1, DType::kFloat32, {1, 2}));
  for (const Encoding& encoding : plain_encodings()) {
    const Layer up{packed(random_weight(random, encoding, {3, 256, 128}))};
    const Layer down{packed(random_weight(random, encoding, {3, 32, 128}))};
    std::string chosen;
    expert_block(x, up, down, experts, weights, {}, {.overrides = {.chosen = &chosen}});
    EXPECT_EQ(chosen, "stream") << name_of(encoding.format);
  }
}

TEST_P(Selection, SmokeAForcedKernelRunsOrSaysThatItDeclines) {
  for (const KernelInfo& kernel : info().kernels) {
    if (kernel.is_opt_in || kernel.name == "fma" || rounding_of(kernel.name) != Activations::kExact) continue;
    for (const Encoding& encoding : plain_encodings()) {
      EXPECT_TRUE(kernel.name.starts_with(
          family_for(random_product(encoding, usual_type(info()), 2, {8, 64}), kernel.name)))
          << kernel.name << ' ' << name_of(encoding.format);
    }
    EXPECT_THROW(
        family_for(random_product({Format::kNf4, {1, 32}}, DType::kFloat32, 2, {8, 64}), kernel.name),
        detail::KernelDeclined);
    EXPECT_THROW(family_for(random_product({Format::kNf4}, DType::kBFloat16, 2, {8, 72}), kernel.name),
                 detail::KernelDeclined);
  }
}

}  // namespace
}  // namespace nybble::test
