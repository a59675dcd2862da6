// What only shows on a queue of the caller's, with work that has not yet run.

#include "queues.hpp"

#include <future>

#include "support/product.hpp"

namespace nybble::test {
namespace {

class Queues : public ProductTest {
 protected:
  const Context queued{.stream = test_queue()};
};
INSTANTIATE_TEST_SUITE_P(Sycl, Queues, testing::Values(DeviceType::kSycl));

// Dynamic8's kernel is too large to be an argument, so it must also outlive the call that launched it.
TEST_P(Queues, WorkTakesItsTurnAndTheCallerDoesNotWait) {
  for (const Format format : {Format::kNvfp4, Format::kDynamic8}) {
    const Tensor values = random_tensor(random, DType::kFloat32, {8, 512});
    const Tensor x = poisoned(values.dtype(), values.shape()).view;
    std::vector<Tensor> kept;
    Context cached = queued;
    cached.allocator = [&](Device device, size_t bytes) {
      return kept.emplace_back(Tensor::empty(DType::kUInt8, {static_cast<int64_t>(bytes)}, device)).owner();
    };
    hold_queue();
    test_queue()->memcpy(x.data(), values.data(), values.nbytes());
    dequantize(quantize(x, format, {}, cached), x, cached);
    EXPECT_FALSE(is_finite(x.to({}).data<float>()[0]));
    release_queue();
    synchronize(device(), queued);
    EXPECT_TRUE(same(x, reference_dequantize(reference_quantize(values, format), x.dtype())));
  }
}

TEST_P(Queues, MemoryIsNotFreedBeforeTheQueueHasUsedIt) {
  Tensor memory = Tensor::empty(DType::kUInt8, {1 << 20}, device(), queued);
  hold_queue();
  test_queue()->memset(memory.data(), 0, memory.nbytes());
  const std::future<void> freed = std::async(std::launch::async, [&] { memory = {}; });
  EXPECT_EQ(freed.wait_for(std::chrono::milliseconds(200)), std::future_status::timeout);
  release_queue();
}

TEST_P(Queues, OneThatIsOutOfOrderIsRefused) {
  sycl::queue queue(test_queue()->get_device());
  EXPECT_REFUSED("in_order", synchronize(device(), {.stream = &queue}));
}

TEST_P(Queues, AnAbsentDeviceIsRefused) {
  EXPECT_REFUSED("no device sycl:9", synchronize({DeviceType::kSycl, 9}));
}

TEST_P(Queues, RunningOutOfMemoryIsAnError) {
  EXPECT_THROW(Tensor::empty(DType::kUInt8, {int64_t{1} << 47}, device()), Error);
}

// CTest runs this alone, with another libsycl preloaded.
TEST(TwoRuntimes, AreRefused) {
  EXPECT_NE(devices().back().device.type, DeviceType::kSycl);
  try {
    synchronize({DeviceType::kSycl});
    FAIL() << "the device was used";
  } catch (const Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).ends_with("torch.version.xpu")) << error.what();
  }
}

}  // namespace
}  // namespace nybble::test
