// See on_hopper.cu.

#include "on_hopper.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "blackwell/direct.hpp"

namespace nybble::gpu::blackwell {
namespace {

class BlackwellOnHopper : public testing::Test {
 protected:
  void SetUp() override {
    if (gpus().empty() || !gpus()[0].has_wgmma) GTEST_SKIP() << "no such device";
  }

  checks::Random random{1};
};

/// [tile of rows][tile of K][line], in which what lies outside the matrix is zero.
template <class F>
std::vector<SeenLine> lines_of(const QuantizedTensor& matrix, Side side) {
  const QuantizedView q = view_of(matrix);
  const int64_t k_tiles = ceil_div(q.cols, kLineCols);
  std::vector<SeenLine> lines(round_up(q.rows, kLines) * k_tiles);
  for (int row = 0; row < q.rows; ++row) {
    for (int col = 0; col < q.cols; ++col) {
      SeenLine& line =
          lines[(row / kLines * k_tiles + col / kLineCols) * kLines + line_of(side, row % kLines)];
      line.codes.at(col % kLineCols / 2) |= q.code<F>(row * q.code_cols<F>() + col) << col % 2 * 4;
      line.scales.at(col % kLineCols / F::kBlockSize) =
          matrix.scales.data<uint8_t>()[q.scale_index<F>(row, col)];
    }
  }
  return lines;
}

template <class F>
void expect_staged(const checks::Product& product) {
  const std::array wanted = {lines_of<F>(product.w, Side::kWeights),
                             lines_of<F>(*product.quantized_x, Side::kTokens)};
  const int64_t k_tiles = ceil_div(product.w.shape[1], kLineCols);
  const int64_t token_tiles = ceil_div(product.quantized_x->shape[0], kLines);
  const int64_t stages = ceil_div(product.w.shape[0], kLines) * token_tiles * k_tiles;
  const Tensor memory = Tensor::empty(DType::kUInt8, {stages * 2 * kLines * int64_t{sizeof(SeenLine)}});
  checks::fill_bytes(memory, 0xFF);
  const Tensor on_gpu = memory.to({DeviceType::kCuda});
  test::launch_directly(launch_read_back, product, on_gpu);
  const Tensor found = on_gpu.to({});

  const SeenLine* seen = found.data<SeenLine>();
  for (int64_t stage = 0; stage < stages; ++stage) {
    const std::array tile_of_side = {stage / k_tiles / token_tiles, stage / k_tiles % token_tiles};
    for (int i = 0; i < 2 * kLines; ++i, ++seen) {
      const int side = i / kLines;
      const SeenLine& line =
          wanted.at(side)[(tile_of_side.at(side) * k_tiles + stage % k_tiles) * kLines + i % kLines];
      ASSERT_EQ(seen->codes, line.codes)
          << "stage " << stage << ", line " << i << " of " << describe(product);
      ASSERT_TRUE(std::equal(line.scales.begin(), line.scales.begin() + OperandTile<F>::kBlocks,
                             seen->scales.begin()))
          << "scales of stage " << stage << ", line " << i << " of " << describe(product);
    }
  }
}

TEST_F(BlackwellOnHopper, TheTcgen05KernelStagesItsOperands) {
  const auto expect = [&](const checks::Encoding& encoding, int64_t tokens, const Shape& w_shape) {
    visit_fp4(encoding.format, [&]<class F>(F) {
      expect_staged<F>(checks::random_fp4_product(random, encoding, tokens, w_shape));
    });
  };
  for (const checks::Encoding& encoding : checks::fp4_encodings()) expect(encoding, 130, {71, 232});
  for (const Format format : {Format::kNvfp4, Format::kMxfp4}) {
    expect({format}, 200, {129, kLineCols * 19 + 1});
    expect({format}, kLines * 15 + 3, {kLines * 18 + 2, kLineCols * 4});  // several items for each block
  }
}

TEST_F(BlackwellOnHopper, TheScaledMmaKernelMultiplies) {
  const auto expect = [&](const checks::Product& product) {
    EXPECT_EQ(test::fault_of(launch_emulated_scaled_mma, product), std::nullopt) << describe(product);
  };
  for (const checks::Encoding& encoding : checks::fp4_encodings()) {
    expect(
        checks::random_fp4_product(random, encoding, random.integer(1, 300), {random.integer(1, 300), 328}));
    expect(with_odd_scales(random, checks::random_fp4_product(random, encoding, 40, {40, 232})));
    expect(checks::random_fp4_product(random, encoding, kLines * 15 + 3, {kLines * 18 + 2, kLineCols * 3}));
  }
}

}  // namespace
}  // namespace nybble::gpu::blackwell
