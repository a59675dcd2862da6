#pragma once

// The fixture of tests that run on every device.
//
// NYBBLE_TEST_KERNELS, if set, is the prefix of the only kernels to multiply with. It isolates one that
// takes the device down. Automatic selection goes by "auto".
// NYBBLE_TEST_ONE_IN, if set, thins the multiplies to one in so many, which the simulator needs to be quick.

#include <gtest/gtest.h>

#include <set>
#include <string>
#include <vector>

#include "checks/rounded.hpp"
#include "nybble/nybble.hpp"
#include "support/compare.hpp"
#include "support/data.hpp"

namespace nybble::test {

/// As a float of any type it is NaN, so it spoils a sum that reads it and shows in an output that keeps it.
inline constexpr uint8_t kPoison = 0xFF;

enum class Layout : uint8_t {
  kContiguous,
  kPadded,      ///< Rows lie apart, each aligned to 16 bytes.
  kOffset,      ///< Contiguous, one element past an aligned address.
  kOddStride,   ///< Rows lie apart, most of them unaligned.
  kTransposed,  ///< The first axis runs fastest.
  kEveryOther,
  kReversed,   ///< Every stride is negative.
  kUnaligned,  ///< Contiguous, one byte past an aligned address.
};

inline constexpr std::array kLayouts = {Layout::kContiguous, Layout::kPadded,     Layout::kOffset,
                                        Layout::kOddStride,  Layout::kTransposed, Layout::kEveryOther,
                                        Layout::kReversed,   Layout::kUnaligned};

using checks::describe;
using checks::rounding_of;
std::string_view describe(Layout layout);

/// A view into a buffer whose other bytes are poison.
struct Placed {
  Tensor view;
  Tensor buffer;

  void poison() const;
  /// The elements, contiguous on the host. Throws if any other byte of the buffer has changed.
  [[nodiscard]] Tensor read() const;
};

/// The values of split_k to force on a GPU, beside the kernel's own choice.
enum class Splits : uint8_t {
  kNone,
  kOneInTurn,  ///< One that changes with each call.
  kAll,
};

class DeviceTest : public testing::TestWithParam<DeviceType> {
 protected:
  void SetUp() override;
  void TearDown() override;

  [[nodiscard]] static Device device() { return {GetParam()}; }
  [[nodiscard]] static const DeviceInfo& info();

  [[nodiscard]] Tensor upload(const Tensor& tensor) const { return place(tensor, Layout::kContiguous).view; }
  [[nodiscard]] std::optional<Tensor> upload(const std::optional<Tensor>& tensor) const;
  [[nodiscard]] QuantizedTensor upload(QuantizedTensor q, Layout layout = Layout::kContiguous) const;
  [[nodiscard]] QuantizeOptions upload(QuantizeOptions options) const;
  [[nodiscard]] Placed place(const Tensor& tensor, Layout layout) const;
  [[nodiscard]] Placed poisoned(DType dtype, const Shape& shape, Layout layout = Layout::kContiguous) const;

  /// Runs `check` under `subject`, unless that has already failed in this test: one fault, one report.
  /// `details` is also printed if the process is killed or crashes meanwhile.
  void check_once(const std::string& subject, const std::string& details,
                  const std::function<testing::AssertionResult()>& check);

  /// Whether the next multiply is one that NYBBLE_TEST_ONE_IN keeps.
  bool is_sampled();

  /// `check_once` for automatic selection and for each kernel of the device, forced. A forced kernel may
  /// decline. selection_test.cpp says which must not. Kernels that round activations take part
  /// only if that is `permitted`, and then in place of the others.
  void for_each_kernel(const std::string& details, Splits splits,
                       const std::function<testing::AssertionResult(const Context&)>& check,
                       Activations permitted = Activations::kExact);

  /// Its allocator hands out poison, between guard bands that are checked on release.
  Context context;
  Random random{1};

 private:
  std::set<std::string> failed_;
  size_t turn_ = 0;
  size_t multiplies_ = 0;
  size_t accepted_ = 0;
  size_t declined_ = 0;
};

/// Poisoned memory. Without guard bands, it is a sanitizer that notices a stray access.
Allocator dirty_allocator(int64_t guard_bytes);

}  // namespace nybble::test

#define NYBBLE_ON_EVERY_DEVICE(Suite)                                                  \
  INSTANTIATE_TEST_SUITE_P(Cpu, Suite, testing::Values(::nybble::DeviceType::kCpu));   \
  INSTANTIATE_TEST_SUITE_P(Cuda, Suite, testing::Values(::nybble::DeviceType::kCuda)); \
  INSTANTIATE_TEST_SUITE_P(Hip, Suite, testing::Values(::nybble::DeviceType::kHip));   \
  INSTANTIATE_TEST_SUITE_P(Sycl, Suite, testing::Values(::nybble::DeviceType::kSycl))
