// A call leaves the thread's CUDA context as it found it.

#include <thread>

#include "gpu/platform/cuda/driver.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

class Contexts : public ProductTest {
 protected:
  static CUcontext current() {
    CUcontext found = nullptr;
    gpu::driver().current_context(&found);
    return found;
  }

  /// With a kernel that asks for much shared memory, which each context must grant anew.
  void multiply_and_check() {
    verify(random_product({Format::kNf4}, DType::kBFloat16, 130, {256, 512}), Splits::kNone);
  }
};
INSTANTIATE_TEST_SUITE_P(Cuda, Contexts, testing::Values(DeviceType::kCuda));

TEST_P(Contexts, AThreadWithoutOneGainsNone) {
  std::thread([&] {
    ASSERT_EQ(current(), nullptr);
    multiply_and_check();
    EXPECT_EQ(current(), nullptr);
  }).join();
}

TEST_P(Contexts, TheCallersOwnStaysCurrent) {
  multiply_and_check();
  CUcontext own = nullptr;
  gpu::DriverCall<CUcontext*, unsigned, CUdevice>("cuCtxCreate_v2")(&own, 0, 0);
  multiply_and_check();
  EXPECT_EQ(current(), own);
  synchronize(device());
  gpu::DriverCall<CUcontext>("cuCtxDestroy_v2")(own);
  multiply_and_check();
}

}  // namespace
}  // namespace nybble::test
