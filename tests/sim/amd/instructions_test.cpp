#include "sim/amd/instructions.hpp"

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/product.hpp"

namespace nybble::sim {
namespace {

/// Runs one instruction in which each lane's elements are `a(lane)` and `b(lane)`, and returns lane 0's first
/// sum.
float first_sum(const MatrixInstruction& instruction, DType dtype, const std::function<float(int)>& a,
                float b) {
  float result = 0;
  run({.threads = instruction.lanes}, instruction.lanes, [&] {
    std::array<uint32_t, 8> left{};
    std::array<uint32_t, 8> right{};
    std::array<uint16_t, 1> code{};
    store_float(code.data(), dtype, 0, a(current->lane));
    left.fill(code[0] * 0x10001U);
    store_float(code.data(), dtype, 0, b);
    right.fill(code[0] * 0x10001U);
    std::array<float, 8> d{};
    multiply(instruction, dtype, d.data(), left.data(), right.data());
    if (current->lane == 0) result = d[0];
  });
  return result;
}

TEST(AmdInstructions, OnlyGfx90aFlushesSubnormals) {
  const float kept = gpu::gpus()[0].architecture == "gfx90a" ? 0 : 16;
  const auto sum = [](DType dtype, float a, float b) {
    return first_sum(kMfma16x16x16, dtype, [a](int) { return a; }, b);
  };
  EXPECT_EQ(sum(DType::kFloat16, 0x1p-14F, 1), 16 * 0x1p-14F);
  EXPECT_EQ(sum(DType::kFloat16, 0x1p-15F, 1), kept * 0x1p-15F);
  EXPECT_EQ(sum(DType::kBFloat16, 0x1p100F, 0x1p-127F), kept * 0x1p-27F);
  EXPECT_EQ(sum(DType::kBFloat16, 0x1p-70F, 0x1p-70F), kept * 0x1p-140F);
}

class Subnormals : public test::ProductTest {};
INSTANTIATE_TEST_SUITE_P(Hip, Subnormals, testing::Values(DeviceType::kHip));

TEST_P(Subnormals, InFloat16ActivationsAreKept) {
  verify({.x = test::random_tensor(random, DType::kFloat16, {4, 128}, 0x1p-15F),
          .w = test::random_weight(random, {Format::kNvfp4}, {24, 128}),
          .out_dtype = DType::kFloat32});
}

TEST_P(Subnormals, InBFloat16WeightsAreKept) {
  const QuantizedTensor w = test::random_weight(random, {Format::kMxfp4}, {2, 64});
  test::fill_bytes(w.codes, 0x11);
  test::fill_bytes(w.scales, 127);
  test::fill_bytes(test::slice(w.scales, 1, 2), 0);
  verify({.x = test::filled(0x1p60F, DType::kBFloat16, {1, 64}), .w = w, .out_dtype = DType::kFloat32});
}

TEST(AmdInstructions, Gfx11NeedsBothHalvesOfAWaveToAgree) {
  EXPECT_EQ(first_sum(kWmmaGfx11, DType::kFloat16, [](int lane) { return lane % 16 + 1; }, 1), 16);
  EXPECT_THROW(first_sum(kWmmaGfx11, DType::kFloat16, [](int lane) { return lane + 1; }, 1), Error);
}

TEST(AmdInstructions, LayoutsAreThoseOfAmdsCalculator) {
  std::ifstream file(test::setting("NYBBLE_TEST_VECTORS", "") + "/amd_matrix_layouts.json");
  if (!file) GTEST_SKIP() << "NYBBLE_TEST_VECTORS is not set";
  const nlohmann::json layouts = nlohmann::json::parse(file);
  int compared = 0;
  for (const nlohmann::json& known : layouts.at("instructions")) {
    const std::string name = known.at("instruction");
    const bool is_16_bit = name.find("f16") != std::string::npos;
    if (known.at("m") != 16 || !(is_16_bit || known.at("k") == 4)) continue;
    const MatrixInstruction& ours = known.at("target") == "gfx1100" ? kWmmaGfx11
                                    : known.at("wave") == 32        ? kWmmaGfx12
                                    : is_16_bit                     ? kMfma16x16x16
                                                                    : kMfma16x16x4;
    const auto expect_map = [&](const char* operand, int elements, auto index_of) {
      std::vector map(ours.lanes, std::vector<int>(elements));
      for (int i = 0; i < ours.lanes * elements; ++i)
        map[i / elements][i % elements] = index_of(i / elements, i % elements);
      EXPECT_EQ(layouts.at("maps").at(known.at(operand).get<std::string>()).at("lanes"), nlohmann::json(map))
          << operand << " of " << name << " on " << known.at("target");
    };
    expect_map("A", ours.elements,
               [&](int lane, int i) { return lane % 16 * ours.depth + ours.k_of(lane, i); });
    expect_map("B", ours.elements, [&](int lane, int i) { return ours.k_of(lane, i) * 16 + lane % 16; });
    expect_map("D", 256 / ours.lanes, [&](int lane, int i) { return ours.row_of(lane, i) * 16 + lane % 16; });
    ++compared;
  }
  EXPECT_GE(compared, 9);
}

}  // namespace
}  // namespace nybble::sim
