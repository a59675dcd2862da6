// Indices past 2^31. The tensor is zero but for its first and last rows.

#ifdef _WIN32
#include <windows.h>
#else
#include <unistd.h>
#endif

#include "core/fail.hpp"
#include "ops/operands.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

constexpr int64_t kCols = 4096;
constexpr int64_t kEdge = 128;
constexpr int64_t kRows = (int64_t{1} << 31) / kCols + 2 * kEdge;

int64_t memory_bytes() {
#ifdef _WIN32
  MEMORYSTATUSEX status{.dwLength = sizeof status};
  GlobalMemoryStatusEx(&status);
  return static_cast<int64_t>(status.ullTotalPhys);
#else
  return sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
#endif
}

class Large : public ProductTest {
 protected:
  void SetUp() override {
    ProductTest::SetUp();
    if (memory_bytes() < int64_t{12} << 30) GTEST_SKIP() << "needs 12 GiB";
    context.allocator = {};
  }

  void verify(Format format) {
    const Tensor edge = random_tensor(random, DType::kBFloat16, {kEdge, kCols});
    const Product product{.x = random_tensor(random, DType::kBFloat16, {1, kCols}),
                          .w = reference_quantize(edge, format)};
    const Tensor decoded = reference_dequantize(product.w, DType::kBFloat16);

    const Operation op("test", device(), context);
    const Tensor dense = op.empty(DType::kBFloat16, {kRows, kCols});
    const Tensor first = slice(dense, 0, kEdge);
    const Tensor last = slice(dense, kRows - kEdge, kRows);
    op.backend.zero(dense.data(), dense.nbytes(), op.call);
    op.copy(edge, last);
    QuantizedTensor q = quantize(dense, format);

    const auto expect_decoded = [&](const auto& weight) {
      op.copy(edge, first);
      op.copy(edge, last);
      dequantize(weight, dense);
      EXPECT_TRUE(same(first, filled(0, DType::kBFloat16, first.shape())));
      EXPECT_TRUE(same(last, decoded));
    };
    expect_decoded(q);
    const PackedWeight w = pack(std::exchange(q, {}));
    expect_decoded(w);

    const Expected expected(product);
    const Tensor x = upload(product.x);
    for_each_kernel(text("{} {}", name_of(format), w.shape()), Splits::kNone, [&](const Context& forced) {
      const Tensor y = linear(x, w, {}, {.out_dtype = DType::kFloat32}, forced);
      return expected.admits(slice(viewed_as(y, y.dtype(), {kRows}), kRows - kEdge, kRows));
    });
  }
};
NYBBLE_ON_EVERY_DEVICE(Large);

TEST_P(Large, Nvfp4) { verify(Format::kNvfp4); }
TEST_P(Large, Nf4) { verify(Format::kNf4); }
TEST_P(Large, Fp8) { verify(Format::kFp8); }

}  // namespace
}  // namespace nybble::test
