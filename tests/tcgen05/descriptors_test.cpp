// Descriptors and layouts against CUTLASS's: a few here, and every row of tcgen05.json in
// NYBBLE_TEST_VECTORS.

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "nybble/device/tcgen05.hpp"

namespace nybble::experimental::tcgen05 {
namespace {

using Json = nlohmann::json;

constexpr Mma kNvfp4{
    .kind = Kind::kMxf4Nvf4, .m = 128, .n = 128, .a = Type::kE2M1, .scale = Type::kUe4M3, .block = 16};
constexpr Mma kMxfp4{
    .kind = Kind::kMxf4, .m = 128, .n = 128, .a = Type::kE2M1, .scale = Type::kUe8M0, .block = 32};
constexpr Mma kMxfp8{
    .kind = Kind::kMxf8F6F4, .m = 128, .n = 128, .a = Type::kE4M3, .scale = Type::kUe8M0, .block = 32};
constexpr Mma kHalf{.kind = Kind::kF16, .m = 128, .n = 128, .a = Type::kF16};

constexpr Mma reshaped(Mma mma, int group, int m, int n) {
  mma.group = static_cast<CtaGroup>(group);
  mma.m = m;
  mma.n = n;
  return mma;
}

TEST(Descriptors, OfMultiplies) {
  EXPECT_EQ(instruction_descriptor<kNvfp4>(), 0x08200480U);
  EXPECT_EQ(instruction_descriptor<kMxfp4>(), 0x08A00480U);
  EXPECT_EQ(instruction_descriptor<kMxfp4>(2, 2), 0x48A004A0U);
  EXPECT_EQ(instruction_descriptor<kMxfp8>(3, 1), 0x68A00010U);
  EXPECT_EQ((instruction_descriptor<Mma{.kind = Kind::kF16, .m = 64, .n = 48, .a = Type::kBf16}>()),
            0x040C0490U);
}

TEST(Descriptors, OfTilesAndTheirScales) {
  EXPECT_EQ((KMajorTile<256, 128>::descriptor(39936, 3).bits), 0x40004040000109C6U);
  EXPECT_EQ((KMajorTile<64, 256, Swizzle::kNone>::descriptor(53248, 2).bits), 0x0000400800400E00U);
  EXPECT_EQ((KMajorTile<32, 256>::offset(29, 172)), 7932);
  EXPECT_EQ((GlobalScales{1000, 129}.offset(597, 26)), 71002);
  EXPECT_EQ((GlobalScales{1000, 129}.bytes()), 135168);
  EXPECT_EQ((GlobalScales{1 << 20, 1 << 13}.bytes()), int64_t{1} << 33);
  EXPECT_EQ((ScaleTile<kMxfp8, 256, 128>::offset(212, 3)), 843);
}

TEST(Descriptors, OfZeroColumns) {
  EXPECT_EQ(zero_column_descriptor({}), 0U);
  EXPECT_EQ(zero_column_descriptor({.zeros = 3, .used = 4}), 0x0003'0280'0000'0000U);
  EXPECT_EQ(
      zero_column_descriptor(
          {.zeros = 3, .used = 4, .starts_with_zeros = {true, true}, .skipped = {0, 1, 2, 1}, .shift = 2}),
      0x0203'0283'0102'0100U);
}

TEST(Descriptors, TheSmallestAllocation) {
  for (const auto& [columns, wanted] : {std::pair(1, 32), {32, 32}, {33, 64}, {129, 256}, {512, 512}})
    EXPECT_EQ(allocation_for(columns), wanted);
}

/// By the names of its table's columns.
struct Row {
  Json cells;

  int operator[](const char* column) const { return cells.at(column); }
  [[nodiscard]] bool has(const char* column) const { return cells.value(column, 0) != 0; }

  /// `names` are in the order of the enumeration.
  template <class Enum>
  Enum choice(const char* column, const std::vector<std::string>& names) const {
    return static_cast<Enum>(std::ranges::find(names, cells.value(column, "")) - names.begin());
  }

  [[nodiscard]] Kind kind() const {
    return choice<Kind>("kind", {"f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"});
  }
  [[nodiscard]] Type type(const char* column) const {
    return choice<Type>(column, {"", "f16", "bf16", "tf32", "f32", "e4m3", "e5m2", "e2m3", "e3m2", "e2m1",
                                 "u8", "s8", "s32", "ue4m3", "ue8m0"});
  }
};

uint64_t word(const Json& hexadecimal) { return std::stoull(hexadecimal.get<std::string>(), nullptr, 16); }

bool is_at(TensorAddress address, const Row& row) {
  return address.lane() == row["lane"] && address.column() == row["column"];
}

bool has_shape(const Mma& mma, const Row& row) {
  return static_cast<int>(mma.group) == row["cta_group"] && mma.m == row["m"] && mma.n == row["n"];
}

/// `check` returns whether the header agrees with the row.
void for_each_row(const char* name, const std::function<bool(const Row&)>& check) {
  const char* folder = std::getenv("NYBBLE_TEST_VECTORS");
  if (folder == nullptr || *folder == '\0') GTEST_SKIP() << "NYBBLE_TEST_VECTORS is not set";
  const Json table = Json::parse(std::ifstream(std::string(folder) + "/tcgen05.json")).at("tables").at(name);
  ASSERT_FALSE(table.at("rows").empty());
  for (const Json& values : table.at("rows")) {
    Row row;
    for (size_t i = 0; i < values.size(); ++i)
      row.cells[table.at("columns").at(i).get<std::string>()] = values[i];
    SCOPED_TRACE(row.cells.dump());
    EXPECT_TRUE(check(row));
  }
}

/// Whether `visit` returns true for one of the constants.
template <auto... kValues>
bool for_one_of(const auto& visit) {
  return (visit.template operator()<kValues>() || ...);
}

bool check_multiply(const Row& row) {
  const bool is_scaled = row.has("block");
  const Mma mma{.kind = row.kind(),
                .m = row["m"],
                .n = row["n"],
                .a = row.type("a_type"),
                .b = row.type("b_type"),
                .d = is_scaled ? Type::kF32 : row.type("d_type"),
                .scale = row.type("scale_type"),
                .block = is_scaled ? row["block"] : 0,
                .group = static_cast<CtaGroup>(row["cta_group"]),
                .weight_stationary = row.has("ws"),
                .transpose_a = row.has("transpose_a"),
                .transpose_b = row.has("transpose_b"),
                .negate_a = row.has("negate_a"),
                .negate_b = row.has("negate_b"),
                .saturate = row.has("saturate"),
                .sparse = row.has("sparse"),
                .max_shift = is_scaled ? 0 : row["max_shift"]};
  // A row is no constant, so this calls what instruction_descriptor() calls.
  EXPECT_TRUE(detail::has_legal_operands(mma) && detail::has_legal_sums(mma) &&
              detail::has_legal_scales(mma));
  EXPECT_TRUE(detail::has_legal_m(mma) && detail::has_legal_n(mma));
  const uint32_t scale_bytes = is_scaled ? detail::encode_scale_bytes(row["sfa_id"], row["sfb_id"]) : 0;
  return (detail::encode(mma) | scale_bytes) == word(row.cells["descriptor"]);
}

TEST(Vectors, InstructionDescriptors) { for_each_row("instr_desc", check_multiply); }
TEST(Vectors, BlockScaledInstructionDescriptors) { for_each_row("instr_desc_block_scaled", check_multiply); }

TEST(Vectors, SharedDescriptors) {
  for_each_row("smem_desc_fields", [](const Row& row) {
    const auto swizzle =
        row.choice<Swizzle>("swizzle", {"none", "128B_atom32B", "128B", "", "64B", "", "32B"});
    const SharedMatrix matrix{row.cells["start"], row.cells["lbo"],   row.cells["sbo"], swizzle,
                              row["base_offset"], row.has("lbo_mode")};
    return shared_descriptor(matrix).bits == word(row.cells["descriptor"]);
  });
}

struct Tile {
  SharedDescriptor (*descriptor)(uint32_t, int) = nullptr;
  int (*offset)(int, int) = nullptr;
};

/// The length of a row changes neither function.
bool find_tile(const Row& row, Tile& tile) {
  return for_one_of<32, 64, 128, 256>([&]<int kRows>() {
    return for_one_of<Swizzle::kNone, Swizzle::k32, Swizzle::k64, Swizzle::k128>([&]<Swizzle kSwizzle>() {
      using Layout = KMajorTile<kRows, 256, kSwizzle>;
      tile = {Layout::descriptor, Layout::offset};
      return row["rows"] == kRows && std::max(row["swizzle"], 16) == Layout::kPanelBytes;
    });
  });
}

TEST(Vectors, DescriptorsOfTiles) {
  for_each_row("smem_desc_k_major", [](const Row& row) {
    Tile tile;
    return find_tile(row, tile) &&
           tile.descriptor(row["base"], row["k_step"]).bits == word(row.cells["descriptor"]);
  });
}

TEST(Vectors, ElementsOfTiles) {
  for_each_row("smem_offset_k_major", [](const Row& row) {
    Tile tile;
    const int bit = row["k"] * row["element_bits"];
    return find_tile(row, tile) && tile.offset(row["row"], bit / 8) == row["byte_offset"] &&
           bit % 8 == row["bit"];
  });
}

TEST(Vectors, ScalesInGlobalMemory) {
  for_each_row("scale_gmem_offset", [](const Row& row) {
    const GlobalScales scales{row["rows"], (row["k"] + row["block"] - 1) / row["block"]};
    return row["batches"] * scales.bytes() == row["total_bytes"] &&
           row["batch"] * scales.bytes() + scales.offset(row["row"], row["k_block"]) == row["byte_offset"];
  });
}

TEST(Vectors, ScalesOfAStage) {
  for_each_row("scale_stage_map", [](const Row& row) {
    return for_one_of<kNvfp4, kMxfp4, kMxfp8>([&]<Mma kMma>() {
      return for_one_of<128, 256>([&]<int kRows>() {
        using Layout = ScaleTile<kMma, kRows, 4 * kMma.k()>;
        const Scales place = Layout::place({}, row["row"], row["k_block"]);
        return row["mma_k"] == kMma.k() && row["block"] == kMma.block && row["rows"] == kRows &&
               Layout::offset(row["row"], row["k_block"]) == row["smem_offset"] &&
               is_at(place.address, row) && place.byte == row["byte"];
      });
    });
  });
}

TEST(Vectors, Sums) {
  for_each_row("accumulator_map", [](const Row& row) {
    return for_one_of<reshaped(kHalf, 1, 64, 128), reshaped(kHalf, 1, 128, 256), reshaped(kHalf, 2, 128, 128),
                      reshaped(kHalf, 2, 256, 128)>([&]<Mma kMma>() {
      return has_shape(kMma, row) && is_at(place_of_sum<kMma>({}, row["row"], row["col"]), row);
    });
  });
}

TEST(Vectors, Registers) {
  for_each_row("tmem_ld_map", [](const Row& row) {
    const auto shape = row.choice<Shape>("shape", {"32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2"});
    return is_at(place_of_register(shape, {}, row["thread"], row["reg"], row["num"]), row);
  });
}

/// The operands of a stage's copies, and then of its multiplies.
using Trace = std::vector<uint64_t>;

template <class Layout>
void trace_copies(Trace& trace, uint32_t from, TensorAddress to) {
  for (int atom = 0; atom < Layout::kAtoms; ++atom)
    trace.insert(trace.end(), {Layout::descriptor(from, atom).bits, to.plus_columns(4 * atom).bits});
}

template <Mma kMma>
Trace trace_stage(const Row& row) {
  constexpr int kBlocks = static_cast<int>(kMma.group);
  using AScales = ScaleTile<kMma, kMma.m / kBlocks, 4 * kMma.k()>;
  using BScales = ScaleTile<kMma, kMma.n, 4 * kMma.k()>;  // Each block of a pair holds them all.
  const TensorAddress a_columns{row.cells["sfa_column"]};
  const TensorAddress b_columns{row.cells["sfb_column"]};
  Trace trace;
  trace_copies<AScales>(trace, row["sfa_smem"], a_columns);
  trace_copies<BScales>(trace, row["sfb_smem"], b_columns);
  for (int step = 0; step < 4; ++step) {
    const Scales a = AScales::scales(a_columns, step);
    const Scales b = BScales::scales(b_columns, step);
    // CUTLASS repeats each byte in the top of its address. The descriptor has it already.
    trace.insert(trace.end(),
                 {KMajorTile<kMma.m / kBlocks, 128>::descriptor(row["a_smem"], step).bits,
                  KMajorTile<kMma.n / kBlocks, 128>::descriptor(row["b_smem"], step).bits,
                  instruction_descriptor<kMma>(a.byte, b.byte), a.address.bits | detail::field(a.byte, 30),
                  b.address.bits | detail::field(b.byte, 30)});
  }
  return trace;
}

TEST(Vectors, EveryOperandOfAStage) {
  for_each_row("k_tile_trace", [](const Row& row) {
    Trace wanted;
    for (const char* column : {"cp_sfa", "cp_sfb", "mma"}) {
      for (const Json& operands : row.cells[column]) {
        for (const Json& operand : operands)
          wanted.push_back(operand.is_string() ? word(operand) : operand.get<uint64_t>());
      }
    }
    return for_one_of<kNvfp4, kMxfp4, kMxfp8>([&]<Mma kKind>() {
      return for_one_of<kKind, reshaped(kKind, 1, 128, 256), reshaped(kKind, 2, 256, 256)>([&]<Mma kMma>() {
        return row.kind() == kMma.kind && has_shape(kMma, row) && trace_stage<kMma>(row) == wanted;
      });
    });
  });
}

}  // namespace
}  // namespace nybble::experimental::tcgen05
