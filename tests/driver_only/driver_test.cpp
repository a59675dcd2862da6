#include <gtest/gtest.h>

#include <set>

#include "gpu/platform/cuda/driver_only/kernels.hpp"
#include "gpu/runtime.hpp"
#include "mock_driver.hpp"
#include "nybble/nybble.hpp"

namespace nybble::gpu {
namespace {

constexpr Device kGpu{DeviceType::kCuda};

template <class Body>
std::string error_of(Body body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return {};
}

TEST(DriverOnly, DescribesTheDevice) {
  ASSERT_EQ(gpus().size(), 1U);
  const Gpu& gpu = gpus()[0];
  EXPECT_EQ(std::tie(gpu.name, gpu.architecture, gpu.multiprocessors, gpu.shared_per_block),
            std::tuple("Mock", "sm_90", 132, 227 * 1024));
}

TEST(DriverOnly, EveryKernelFindsDeviceCodeOfItsOwn) {
  const Context context;
  const Stream current({kGpu, context});
  std::set<CUfunction> functions;
  for (const NamedKernel* kernel = NamedKernel::last; kernel != nullptr; kernel = kernel->previous)
    EXPECT_EQ(
        error_of([&] { EXPECT_TRUE(functions.insert(function_for(kernel)).second) << kernel->type.name(); }),
        "");
  EXPECT_GT(functions.size(), 100U);
}

TEST(DriverOnly, AnArgumentOfAnotherSizeIsRefused) {
  const NamedKernel& real = *NamedKernel::last;
  const NamedKernel larger{real.device_code, real.type, real.bytes + 8, nullptr, nullptr};
  EXPECT_NE(error_of([&] { function_for(&larger); }).find("bytes on the host"), std::string::npos);
}

TEST(DriverOnly, AMultiplyIsLaunchedOnTheCallersStream) {
  int stream = 0;
  const Context context{.stream = &stream};
  for (const int64_t tokens : {1, 300}) {
    const Tensor x = Tensor::empty(DType::kFloat16, {tokens, 512}, kGpu, context);
    const Tensor dense = Tensor::empty(DType::kFloat16, {256, 512}, kGpu, context);
    const PackedWeight w = pack(quantize(dense, Format::kNvfp4, {}, context), context);
    mock::launches().clear();
    linear(x, w, {}, {}, context);
    ASSERT_FALSE(mock::launches().empty());
    EXPECT_NE(mock::launches()[0].kernel.find(tokens == 1 ? "Skinny" : "ma"), std::string::npos)
        << mock::launches()[0].kernel;
    EXPECT_TRUE(tokens > 1 || mock::launches()[0].overlaps);
    for (const mock::Launch& launch : mock::launches()) EXPECT_EQ(launch.stream, context.stream);
  }
  EXPECT_EQ(mock::live_allocations(), 0);
  EXPECT_EQ(mock::pushed_contexts(), 0);
}

TEST(DriverOnly, MemoryNeedsNoPool) {
  mock::offer_pools(false);
  {
    const Tensor held = Tensor::empty(DType::kUInt8, {100}, kGpu);
    EXPECT_EQ(mock::live_allocations(), 1);
  }
  EXPECT_EQ(mock::live_allocations(), 0);
  mock::offer_pools(true);
}

TEST(DriverOnly, AFailureNamesItsCause) {
  EXPECT_EQ(error_of([] { Tensor::empty(DType::kUInt8, {int64_t{1} << 40}, kGpu); }),
            "CUDA failed to allocate memory: the mock refuses");
}

}  // namespace
}  // namespace nybble::gpu
