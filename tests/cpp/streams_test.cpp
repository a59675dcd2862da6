// What only shows when work is queued without waiting: graphs, streams, and launches that overlap.

#include <cuda_runtime.h>

#include "core/fail.hpp"
#include "ops/packing.hpp"
#include "support/product.hpp"

namespace nybble::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) fail<Error>("{}", cudaGetErrorString(status));
}

class Stream {
 public:
  Stream() {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    stream_.reset(stream, cudaStreamDestroy);
  }

  [[nodiscard]] Context context(const Context& forced) const {
    return {.stream = stream_.get(), .overrides = forced.overrides};
  }

  [[nodiscard]] bool is_idle() const { return cudaStreamQuery(stream_.get()) == cudaSuccess; }
  void wait() const { check(cudaStreamSynchronize(stream_.get())); }

  /// What `work` queues, as a function that replays it. Kernels in a graph follow each other with no gap,
  /// which a host that launches them one by one may be too slow for.
  std::function<void()> capture(const std::function<void()>& work) const {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeGlobal));
    cudaGraph_t graph = nullptr;
    try {
      work();
    } catch (const Error&) {
      cudaStreamEndCapture(stream_.get(), &graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_.get(), &graph));
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0));
    check(cudaGraphDestroy(graph));
    return [stream = stream_, owner = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      check(cudaGraphLaunch(owner.get(), stream.get()));
    };
  }

 private:
  std::shared_ptr<CUstream_st> stream_;
};

class Streams : public ProductTest {
 protected:
  /// For the default stream too, which the others do not wait for.
  static void wait_for_device() { check(cudaDeviceSynchronize()); }

  void overwrite(const Tensor& target, const Tensor& values) const {
    Operation("test", device(), context).copy(values, target);
    wait_for_device();
  }
};
INSTANTIATE_TEST_SUITE_P(Cuda, Streams, testing::Values(DeviceType::kCuda));

TEST_P(Streams, GraphReplayEqualsEager) {
  const Stream stream;
  const PackedWeight w = packed(random_weight(random, {Format::kNvfp4}, {264, 2048}));
  const PackedWeight experts = packed(random_weight(random, {Format::kMxfp4}, {3, 136, 2048}));
  const Tensor x = poisoned(DType::kBFloat16, {20, 2048}).view;
  const Tensor offsets = poisoned(DType::kInt32, {3}).view;
  const Tensor y = poisoned(DType::kFloat32, {20, 264}).view;
  const Tensor z = poisoned(DType::kFloat32, {20, 136}).view;
  for_each_kernel("a graph of linear and grouped_linear", Splits::kOneInTurn, [&](const Context& forced) {
    const auto replay = stream.capture([&] {
      linear(quantize(x, Format::kNvfp4, {}, stream.context(forced)), w, {}, {.out = y},
             stream.context(forced));
      grouped_linear(x, experts, offsets, {}, {.out = z}, stream.context(forced));
    });
    testing::AssertionResult result = testing::AssertionSuccess();
    for (int64_t round = 0; round < 2 && result; ++round) {
      overwrite(x, random_tensor(random, x.dtype(), x.shape()));
      overwrite(offsets, integers_of({round * 7, 9, 20 - round}, DType::kInt32));
      replay();
      stream.wait();
      const LinearOptions options{.out_dtype = DType::kFloat32};
      result = same(y, linear(quantize(x, Format::kNvfp4), w, {}, options, forced));
      if (result) result = same(z, grouped_linear(x, experts, offsets, {}, options, forced));
    }
    return result;
  });
}

TEST_P(Streams, EveryQuantizerCanBeCaptured) {
  const Stream stream;
  for (const Encoding& encoding : all_encodings()) {
    const Tensor values = awkward_tensor(random, DType::kBFloat16, {12, 384});
    const QuantizeOptions options = encoding.options(random, values.shape());
    const QuantizeOptions uploaded = upload(options);
    const QuantizedTensor wanted = reference_quantize(values, encoding.format, options);
    const Tensor x = poisoned(values.dtype(), values.shape()).view;
    const auto replay = stream.capture([&] {
      dequantize(quantize(x, encoding.format, uploaded, stream.context({})), x, stream.context({}));
    });
    overwrite(x, values);
    replay();
    stream.wait();
    EXPECT_TRUE(same(x, reference_dequantize(wanted, x.dtype()))) << describe(wanted);
  }
}

TEST_P(Streams, QuantizingNoRowsCanBeCaptured) {
  const Stream stream;
  const Tensor x = upload(random_tensor(random, DType::kBFloat16, {0, 64}));
  const QuantizeOptions options{.out = quantize(x, Format::kNvfp4)};
  overwrite(*options.out->global_scale, Tensor(&kNan, DType::kFloat32, {}));
  const auto replay = stream.capture([&] { quantize(x, Format::kNvfp4, options, stream.context({})); });
  replay();
  stream.wait();
  EXPECT_EQ(*options.out->global_scale->to({}).data<float>(), 1);
}

TEST_P(Streams, TwoAtOnceDoNotDisturbEachOther) {
  constexpr int64_t kCalls = 12;
  const std::array<Stream, 2> streams;
  const PackedWeight w = packed(random_weight(random, {Format::kNvfp4}, {512, 4096}));
  const Tensor x = upload(random_tensor(random, DType::kBFloat16, {2 * kCalls, 8, 4096}));
  const Placed together = poisoned(DType::kFloat32, {2 * kCalls, 8, 512});
  const Placed alone = poisoned(DType::kFloat32, {2 * kCalls, 8, 512});
  for_each_kernel("two streams", Splits::kOneInTurn, [&](const Context& forced) {
    const auto run = [&](int64_t half, const Placed& out, const Context& on) {
      for (int64_t i = half * kCalls; i < (half + 1) * kCalls; ++i) {
        linear(slice(x, i, i + 1), w, {}, {.out = slice(out.view, i, i + 1)}, on);
      }
    };
    const auto first = streams[0].capture([&] { run(0, together, streams[0].context(forced)); });
    const auto second = streams[1].capture([&] { run(1, together, streams[1].context(forced)); });
    together.poison();
    for (const int64_t half : {0, 1}) run(half, alone, {.overrides = forced.overrides});
    wait_for_device();
    first();
    second();
    wait_for_device();
    return same(together.view, alone.view);
  });
}

// Two buffers take turns, so each launch also overwrites what the one before it is still reading.
TEST_P(Streams, EachLinearOfAChainSeesThePreviousOutput) {
  constexpr int kLinks = 8;
  const Stream stream;
  const PackedWeight w = packed(random_weight(random, {Format::kMxfp4}, {2048, 2048}, {-6, -3}));
  for (const int64_t tokens : {4, 80}) {
    const Tensor start = random_tensor(random, DType::kBFloat16, {tokens, 2048});
    const std::array buffers = {upload(start), upload(start)};
    for_each_kernel(text("a chain of {} tokens", tokens), Splits::kOneInTurn, [&](const Context& forced) {
      const auto link = [&](int i) {
        linear(buffers.at(i % 2), w, {}, {.out = buffers.at(1 - i % 2)}, stream.context(forced));
      };
      overwrite(buffers[0], start);
      for (int i = 0; i < kLinks; ++i, stream.wait()) link(i);
      const Tensor wanted = buffers[0].to({});
      overwrite(buffers[0], start);
      stream.capture([&] {
        for (int i = 0; i < kLinks; ++i) link(i);
      })();
      stream.wait();
      return same(buffers[0], wanted);
    });
  }
}

// Multiplies read weights before the previous kernel has ended, so none of pack's may still be running.
TEST_P(Streams, NothingIsLeftQueuedOnceAWeightIsPacked) {
  const Stream stream;
  for (const Encoding& encoding : weight_encodings()) {
    const QuantizedTensor q = upload(random_weight(random, encoding, {512, 2048}), Layout::kPadded);
    const PackedWeight w = pack(q, stream.context({}));
    EXPECT_TRUE(stream.is_idle()) << describe(q);
  }
}

TEST_P(Streams, RunsOnTheTensorsDeviceAndLeavesTheCurrentOne) {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  if (count < 2) GTEST_SKIP() << "needs two GPUs";
  const Device second{DeviceType::kCuda, 1};
  Product product = random_product({Format::kNvfp4}, DType::kBFloat16, 4, {64, 256});
  product.bias.reset();
  QuantizedTensor q = product.w;
  for_each_part(q, [&](std::string_view, Tensor& part) { part = part.to(second); });
  EXPECT_TRUE(
      Expected(product).admits(linear(product.x.to(second), pack(q), {}, {.out_dtype = product.out_dtype})));
  int current = -1;
  check(cudaGetDevice(&current));
  EXPECT_EQ(current, 0);
}

}  // namespace
}  // namespace nybble::test
