#include "support/device_test.hpp"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <cstring>

#include "core/fail.hpp"
#include "ops/parts.hpp"

namespace nybble::test {
namespace {

constexpr int64_t kGuardBytes = 256;
constexpr std::array kSplitsInTurn = {2, 3, -1, 8};
constexpr std::array kAllSplits = {2, 3, -1, 8, 4, 5, 6, 7};

std::string current_check;
std::set<DeviceType> lost_devices;

void report_and_die(int signal) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, current_check.data(), current_check.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

const DeviceInfo* find_device(Device device) {
  static const std::vector<DeviceInfo> all = devices();
  const auto found = std::ranges::find(all, device, &DeviceInfo::device);
  return found == all.end() ? nullptr : &*found;
}

/// Between contiguous bytes on the host and on a device.
void copy_bytes(const Tensor& from, const Tensor& to) {
  const Device device = to.device().type == DeviceType::kCpu ? from.device() : to.device();
  if (to.numel() > 0) backend_for(device).copy(from, to, {device, {}});
}

Tensor poison_bytes(int64_t count) {
  Tensor bytes = Tensor::empty(DType::kUInt8, {count});
  fill_bytes(bytes, kPoison);
  return bytes;
}

bool is_poison(const Tensor& bytes) {
  const Tensor host = bytes.to({});
  return std::count(host.data<uint8_t>(), host.data<uint8_t>() + host.numel(), kPoison) == host.numel();
}

void check_guards(const Tensor& memory, int64_t guard_bytes) {
  try {
    const int64_t end = memory.numel() - guard_bytes;
    if (!is_poison(slice(memory, 0, guard_bytes)) || !is_poison(slice(memory, end, memory.numel()))) {
      ADD_FAILURE() << "a write beside an allocation of " << end - guard_bytes << " bytes" << current_check;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): TearDown reports a device that has failed.
  }
}

/// Calls `visit(index, offset)` for each element, with its offset in bytes from the start of the buffer.
template <class Visitor>
void for_each_element(const Placed& placed, Visitor visit) {
  const Tensor& view = placed.view;
  const int64_t size = size_of(view.dtype());
  Shape position(view.shape().size());
  int64_t offset = view.data<uint8_t>() - placed.buffer.data<uint8_t>();
  for (int64_t index = 0; index < view.numel(); ++index) {
    visit(index, offset);
    for (size_t axis = position.size(); axis-- > 0;) {
      offset += view.strides()[axis] * size;
      if (++position[axis] < view.shape()[axis]) break;
      offset -= std::exchange(position[axis], 0) * view.strides()[axis] * size;
    }
  }
}

/// The strides, and the elements that they span.
std::pair<Shape, int64_t> arrange(const Shape& shape, Layout layout) {
  Shape strides(shape.size());
  int64_t span = layout == Layout::kEveryOther ? 2 : 1;
  for (size_t i = 0; i < shape.size(); ++i) {
    const size_t axis = layout == Layout::kTransposed ? i : shape.size() - 1 - i;
    strides[axis] = layout == Layout::kReversed ? -span : span;
    span *= shape[axis];
    if (i == 0 && layout == Layout::kPadded) span = round_up(span + 1, 16);
    if (i == 0 && layout == Layout::kOddStride) span = (span + 1) | 1;
  }
  return {strides, span};
}

}  // namespace

std::string_view describe(Layout layout) {
  constexpr std::array<std::string_view, kLayouts.size()> kNames = {
      "contiguous", "padded", "offset", "odd stride", "transposed", "every other", "reversed", "unaligned"};
  return kNames.at(static_cast<size_t>(layout));
}

void Placed::poison() const { copy_bytes(poison_bytes(buffer.numel()), buffer); }

Tensor Placed::read() const {
  const Tensor bytes = Tensor::empty(DType::kUInt8, buffer.shape());
  copy_bytes(buffer, bytes);
  if (view.is_contiguous() && view.nbytes() == buffer.nbytes()) {
    return viewed_as(bytes, view.dtype(), view.shape());
  }
  Tensor elements = Tensor::empty(view.dtype(), view.shape());
  const int64_t size = size_of(view.dtype());
  for_each_element(*this, [&](int64_t index, int64_t offset) {
    std::memcpy(elements.data<uint8_t>() + index * size, bytes.data<uint8_t>() + offset, size);
    std::memset(bytes.data<uint8_t>() + offset, kPoison, size);
  });
  if (!is_poison(bytes)) throw Error("a write between or beside the elements of the output");
  return elements;
}

Allocator dirty_allocator(int64_t guard_bytes) {
  return [guard_bytes](Device device, size_t bytes) {
    const Tensor memory =
        Tensor::empty(DType::kUInt8, {static_cast<int64_t>(bytes) + 2 * guard_bytes}, device);
    copy_bytes(poison_bytes(memory.numel()), memory);
    return std::shared_ptr<void>(memory.data<uint8_t>() + guard_bytes,
                                 [memory, guard_bytes](void*) { check_guards(memory, guard_bytes); });
  };
}

void DeviceTest::SetUp() {
  if (find_device(device()) == nullptr) GTEST_SKIP() << "no such device";
  if (lost_devices.contains(GetParam())) GTEST_SKIP() << "the device failed in an earlier test";
  for (const int signal : {SIGTERM, SIGINT, SIGSEGV, SIGABRT, SIGILL}) std::signal(signal, report_and_die);
  context.allocator = dirty_allocator(kGuardBytes);
}

void DeviceTest::TearDown() {
  current_check.clear();
  if (IsSkipped()) return;
  try {
    synchronize(device());
  } catch (const Error& error) {
    lost_devices.insert(GetParam());
    FAIL() << error.what();
  }
  if (declined_ > 0 && accepted_ == 0 && !HasFailure())
    GTEST_SKIP() << "the chosen kernels declined every problem";
}

const DeviceInfo& DeviceTest::info() { return *find_device(device()); }

std::optional<Tensor> DeviceTest::upload(const std::optional<Tensor>& tensor) const {
  return tensor ? std::optional(upload(*tensor)) : std::nullopt;
}

QuantizedTensor DeviceTest::upload(QuantizedTensor q, Layout layout) const {
  for_each_part(q, [&](std::string_view, Tensor& part) { part = place(part, layout).view; });
  return q;
}

QuantizeOptions DeviceTest::upload(QuantizeOptions options) const {
  options.global_scale = upload(options.global_scale);
  options.scales = upload(options.scales);
  options.zero_points = upload(options.zero_points);
  options.group_index = upload(options.group_index);
  return options;
}

Placed DeviceTest::poisoned(DType dtype, const Shape& shape, Layout layout) const {
  const int64_t size = size_of(dtype);
  const auto [strides, span] = arrange(shape, layout);
  const int64_t lead = layout == Layout::kOffset ? size : layout == Layout::kUnaligned ? 1 : 0;
  const Tensor buffer = Tensor::empty(DType::kUInt8, {lead + span * size}, device(), context);
  const int64_t start = layout == Layout::kReversed && span > 0 ? (span - 1) * size : lead;
  return {{buffer.data<uint8_t>() + start, dtype, shape, device(), strides, buffer.owner()}, buffer};
}

Placed DeviceTest::place(const Tensor& tensor, Layout layout) const {
  Placed placed = poisoned(tensor.dtype(), tensor.shape(), layout);
  Tensor bytes = viewed_as(tensor, DType::kUInt8, {tensor.nbytes()});
  if (layout != Layout::kContiguous) {
    bytes = poison_bytes(placed.buffer.numel());
    const int64_t size = size_of(tensor.dtype());
    for_each_element(placed, [&](int64_t index, int64_t offset) {
      std::memcpy(bytes.data<uint8_t>() + offset, tensor.data<uint8_t>() + index * size, size);
    });
  }
  copy_bytes(bytes, placed.buffer);
  return placed;
}

void DeviceTest::check_once(const std::string& subject, const std::string& details,
                            const std::function<testing::AssertionResult()>& check) {
  if (failed_.contains(subject)) return;
  current_check = text("\nduring {}: {}\n", subject, details);
  std::string fault;
  try {
    const testing::AssertionResult result = check();
    if (result) return;
    fault = result.message();
  } catch (const Error& error) {
    fault = error.what();
  }
  failed_.insert(subject);
  ADD_FAILURE() << subject << ": " << details << "\n  " << fault;
  synchronize(device());  // Ends the test if the device is lost.
}

bool DeviceTest::is_sampled() { return multiplies_++ % std::stoul(setting("NYBBLE_TEST_ONE_IN", "1")) == 0; }

void DeviceTest::for_each_kernel(const std::string& details, Splits splits,
                                 const std::function<testing::AssertionResult(const Context&)>& check,
                                 Activations permitted) {
  const std::string only = setting("NYBBLE_TEST_KERNELS", "");
  std::vector<std::string> names = {""};
  for (const KernelInfo& kernel : info().kernels) {
    if (rounding_of(kernel.name) != permitted) continue;
    names.push_back(kernel.name);
    if (GetParam() == DeviceType::kCpu) names.push_back(kernel.name + "/narrow");
  }
  size_t turn = turn_++;
  for (const std::string& name : names) {
    const std::string label = name.empty() ? "auto" : name;
    if (!label.starts_with(only)) continue;
    std::vector<int> counts = {0};
    if (GetParam() != DeviceType::kCpu) {
      if (splits == Splits::kAll) counts.insert(counts.end(), kAllSplits.begin(), kAllSplits.end());
      if (splits == Splits::kOneInTurn) counts.push_back(kSplitsInTurn.at(turn++ % kSplitsInTurn.size()));
    }
    for (const int split_k : counts) {
      if (!is_sampled()) continue;
      Context forced = context;
      forced.overrides = {.kernel = name, .split_k = split_k};
      check_once("kernel " + label, text("split_k {}, {}", split_k, details), [&] {
        try {
          testing::AssertionResult result = check(forced);
          ++accepted_;
          return result;
        } catch (const detail::KernelDeclined&) {
          if (name.empty()) throw;
          ++declined_;
          return testing::AssertionSuccess();
        }
      });
    }
  }
}

}  // namespace nybble::test
