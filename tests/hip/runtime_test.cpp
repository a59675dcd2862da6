// The installed library, with a mock runtime, a real one or none. It looks for one only once, so each suite
// needs a process of its own.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "mock_runtime.hpp"
#include "nybble/nybble.hpp"

namespace nybble {
namespace {

constexpr Device hip(int index) { return {DeviceType::kHip, index}; }

mock::Record& record_of(void* runtime) {
  return reinterpret_cast<decltype(&nybble_mock_record)>(dlsym(runtime, "nybble_mock_record"))();
}

template <class Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::vector<DeviceInfo> hip_devices() {
  std::vector<DeviceInfo> all = devices();
  std::erase_if(all, [](const DeviceInfo& info) { return info.device.type != DeviceType::kHip; });
  return all;
}

#define EXPECT_HOLDS(text, part) EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text)

TEST(WithoutRuntime, CallsSayWhatToInstall) {
  if (dlopen("libamdhip64.so.7", RTLD_LAZY) || dlopen("libamdhip64.so.6", RTLD_LAZY) ||
      dlopen("/opt/rocm/lib/libamdhip64.so", RTLD_LAZY)) {
    GTEST_SKIP() << "ROCm is installed";
  }
  EXPECT_TRUE(hip_devices().empty());
  EXPECT_HOLDS(error_of([] { synchronize(hip(0)); }), "install ROCm 6 or later");
}

TEST(RealRuntime, TakesTheCodeAndFindsNoDevice) {
  if (!hip_devices().empty()) GTEST_SKIP() << "there is a device";
  EXPECT_HOLDS(error_of([] { synchronize(hip(0)); }), "HIP failed to find a device");
}

TEST(OnTheSearchPath, IsLoadedOnFirstUse) {
  EXPECT_EQ(std::ranges::count(targets(), "gfx942"), 1);
  EXPECT_EQ(dlopen("libamdhip64.so.7", RTLD_LAZY | RTLD_NOLOAD), nullptr);
  EXPECT_EQ(hip_devices().size(), mock::kDevices.size());
  EXPECT_NE(dlopen("libamdhip64.so.7", RTLD_LAZY | RTLD_NOLOAD), nullptr);
}

/// As under PyTorch, whose copy is on no search path. Another copy is.
class AlreadyLoaded : public testing::Test {
 protected:
  void SetUp() override { record.launches.clear(); }
  void TearDown() override { EXPECT_EQ(record.live_allocations, 0); }

  [[nodiscard]] Tensor on(int device, DType dtype, const Shape& shape) const {
    return Tensor::empty(dtype, shape, hip(device), context);
  }

  mock::Record& record = record_of(dlopen(NYBBLE_BUNDLED_RUNTIME, RTLD_LAZY));
  Context context{.stream = &record};
};

TEST_F(AlreadyLoaded, GetsEveryKernelOnFirstUse) {
  EXPECT_TRUE(record.registered.empty());
  synchronize(hip(0));
  EXPECT_EQ(dlopen("libamdhip64.so.7", RTLD_LAZY | RTLD_NOLOAD), nullptr);
  EXPECT_GT(record.registered.size(), 50U);
  for (const std::string& name : record.registered) EXPECT_FALSE(name.starts_with("missing")) << name;
}

TEST_F(AlreadyLoaded, EachDeviceHasItsOwnKernels) {
  std::string found;
  for (const DeviceInfo& info : hip_devices()) {
    found += info.name + " is " + info.architecture + ":";
    for (const KernelInfo& kernel : info.kernels) {
      found += " " + kernel.name;
      EXPECT_EQ(kernel.proof, Proof::kSimulated);
    }
    found += "\n";
  }
  EXPECT_EQ(found,
            "Mock Instinct is gfx942: matrix_16x32 matrix_64x128 fma\n"
            "Mock Radeon 7 is gfx1100: matrix_16x32 matrix_64x128 fma\n"
            "Mock Radeon 6 is gfx1030: fma\n"
            "Mock Future is gfx1999:\n");
}

TEST_F(AlreadyLoaded, LaunchesFollowEachDevicesWaveSize) {
  for (const int device : {0, 1, 2}) {
    const Tensor x = on(device, DType::kBFloat16, {4, 256});
    const PackedWeight w =
        pack(quantize(on(device, DType::kBFloat16, {256, 256}), Format::kNvfp4, {}, context), context);
    const Tensor y = linear(x, w, {}, {}, {.stream = context.stream, .overrides = {.split_k = 1}});
    const mock::Launch multiply = record.launches.back();
    const unsigned wave_size = mock::kDevices.at(device).wave_size;
    EXPECT_HOLDS(multiply.kernel, device == 2 ? "FmaLinear" : "MatrixLinear");
    EXPECT_EQ(multiply.threads, device == 2 ? 128 : 8 * wave_size);
    EXPECT_EQ(multiply.blocks, device == 2 ? 4U : 8U);
    for (const void* data : {x.data(), y.data()})
      EXPECT_NE(multiply.arguments.find(reinterpret_cast<const char*>(&data), 0, sizeof(void*)),
                std::string::npos);

    gemm(x, on(device, DType::kFloat8E4M3Fnuz, {256, 8}), {}, context);
    EXPECT_HOLDS(record.launches.back().kernel, device == 2 ? "FmaGemm" : "MatrixGemm");
    EXPECT_EQ(record.launches.back().threads, device == 2 ? 256 : 4 * wave_size);
    dequantize(quantize(x, Format::kNf4, {.double_quant = true}, context), DType::kFloat16, context);

    for (const mock::Launch& launch : std::exchange(record.launches, {})) {
      EXPECT_EQ(launch.device, device) << launch.kernel;
      EXPECT_EQ(launch.stream, context.stream) << launch.kernel;
    }
    EXPECT_EQ(record.current_device, 0);
  }
}

TEST_F(AlreadyLoaded, ErrorsNameTheCause) {
  EXPECT_HOLDS(error_of([] { synchronize(hip(3)); }),
               "hip:3 (Mock Future) is gfx1999, but nybble was built for gfx");
  EXPECT_HOLDS(error_of([] { synchronize(hip(3)); }), "add it to NYBBLE_HIP_TARGETS");
  EXPECT_HOLDS(error_of([] { synchronize(hip(4)); }), "there is no device hip:4; this machine has 4");
  record.refusal = "out of luck";
  EXPECT_HOLDS(error_of([&] { quantize(on(1, DType::kFloat32, {64}), Format::kNf4); }),
               "HIP failed to launch a kernel: out of luck");
  record.refusal.clear();
  EXPECT_EQ(record.current_device, 0);
}

}  // namespace
}  // namespace nybble
