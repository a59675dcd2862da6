// The layouts that the kernels and the simulator's instructions assume, against CUTLASS's, in tcgen05.json;
// and that the conversions run when they should.

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "gpu/blackwell/cvt.hpp"
#include "gpu/blackwell/scaled_mma.hpp"
#include "gpu/linear/fp4/operands.hpp"
#include "support/compare.hpp"

namespace nybble::test {
namespace {

using gpu::blackwell::OperandTile;
using nlohmann::json;
using Layout = sim::ScaledMmaLayout;

/// Checks each row of a table that has the values of `where`, as an object.
void for_each_row(const std::string& name, const json& where, const std::function<void(const json&)>& check) {
  const std::string folder = setting("NYBBLE_TEST_VECTORS", "");
  if (folder.empty()) GTEST_SKIP() << "NYBBLE_TEST_VECTORS is not set";
  const json table = json::parse(std::ifstream(folder + "/tcgen05.json")).at("tables").at(name);
  int count = 0;
  for (const json& values : table.at("rows")) {
    json row;
    for (size_t i = 0; i < values.size(); ++i) row[table.at("columns").at(i).get<std::string>()] = values[i];
    json wanted = row;
    wanted.update(where);
    if (row != wanted) continue;
    SCOPED_TRACE(values.dump());
    check(row);
    ++count;
  }
  EXPECT_GT(count, 4);
}

TEST(BlackwellLayouts, Fragments) {
  for_each_row("sm120_fragment_map", {{"shape", "m16n8k64"}}, [](const json& row) {
    const auto place = row["operand"] == "A" ? Layout::a : row["operand"] == "B" ? Layout::b : Layout::d;
    int i = 0;
    for (const json& wanted : row["coords"])
      EXPECT_EQ(place(row["thread"], i++), wanted.get<Layout::Place>());
  });
}

TEST(BlackwellLayouts, ScaleRegisters) {
  for_each_row("sm120_scale_map", {{"shape", "m16n8k64"}}, [](const json& row) {
    // Lanes that are not read repeat those that are.
    EXPECT_EQ(Layout::a_scale_lane(row["sfa_row"]), row["thread"].get<int>() & ~2);
    EXPECT_EQ(Layout::b_scale_lane(row["sfb_col"]), row["thread"].get<int>() & ~3);
  });
}

TEST(BlackwellLayouts, TileCodes) {
  for_each_row("smem_offset_k_major", {{"swizzle", 128}, {"element_bits", 4}}, [](const json& row) {
    const int k = row["k"];
    const int panel_bytes = row["rows"].get<int>() * gpu::blackwell::kLineBytes;
    EXPECT_EQ(OperandTile<Nvfp4>::code_offset(row["row"], k % gpu::blackwell::kLineCols / 2),
              row["byte_offset"].get<int>() % panel_bytes);
    EXPECT_EQ(k % 2 * 4, row["bit"].get<int>());
  });
}

TEST(BlackwellLayouts, TileScales) {
  for_each_row("scale_stage_map", {{"rows", 128}, {"k_tile", 256}}, [](const json& row) {
    const auto offset =
        row["block"] == 16 ? OperandTile<Nvfp4>::scale_offset : OperandTile<Mxfp4>::scale_offset;
    EXPECT_EQ(offset(row["row"], row["k_block"]), row["smem_offset"].get<int>());
  });
}

TEST(BlackwellConversions, RunOnlyAfterOptingIn) {
  const Device gpu{DeviceType::kCuda};
  if (!devices().back().kernels.back().is_opt_in) GTEST_SKIP() << "needs a Blackwell GPU";
  const bool opted_in = setting("NYBBLE_BLACKWELL_FP4", "0") == "1";
  Random random(1);
  for (const Encoding& encoding : fp4_encodings()) {
    const Tensor x = awkward_tensor(random, DType::kFloat32, {3, 64});
    const QuantizeOptions options{.scale_layout = encoding.scale_layout};
    sim::e2m1_conversions = 0;
    const QuantizedTensor q = quantize(x.to(gpu), encoding.format, options);
    EXPECT_EQ(std::exchange(sim::e2m1_conversions, 0), opted_in ? x.numel() / 8 : 0);
    dequantize(q, DType::kFloat32);
    EXPECT_EQ(sim::e2m1_conversions, opted_in ? x.numel() / 8 : 0);
  }
}

}  // namespace
}  // namespace nybble::test
