#include <limits>

#include "core/fail.hpp"
#include "gpu/platform/hip/library.hpp"
#include "gpu/targets.hpp"

namespace nybble::gpu {
namespace {

void check(int status, const char* action) {
  if (status == 0) return;
  hip_library().get_last_error();  // so that later calls do not report it again
  fail<Error>("HIP failed to {}: {}", action, hip_library().get_error_string(status));
}

int count_devices() {
  int count = 0;
  check(hip_library().get_device_count(&count), "find a device");
  return count;
}

Gpu describe(int index) {
  const auto ask = [&](Attribute attribute) {
    int value = 0;
    check(hip_library().device_get_attribute(&value, attribute, index), "describe a device");
    return value;
  };
  DeviceProperties properties{};
  check(hip_library().get_device_properties(&properties, index), "describe a device");
  const std::string_view architecture = properties.architecture.data();
  return with_code({.device = {DeviceType::kHip, index},
                    .name = properties.name.data(),
                    .architecture = std::string(architecture.substr(0, architecture.find(':'))),
                    .multiprocessors = ask(Attribute::kMultiprocessors),
                    .wave_size = ask(Attribute::kWaveSize),
                    .shared_per_block = ask(Attribute::kSharedPerBlock),
                    .shared_per_multiprocessor = ask(Attribute::kSharedPerBlock)},
                   built_targets());
}

}  // namespace

std::vector<std::string> built_targets() { return {NYBBLE_HIP_TARGETS}; }

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> all = [] {
    std::vector<Gpu> found;
    try {
      found.resize(count_devices());
    } catch (const Error&) {
      return found;  // A call on a device gives the reason.
    }
    for (size_t index = 0; index < found.size(); ++index) found[index] = describe(static_cast<int>(index));
    return found;
  }();
  return all;
}

Stream::Stream(const Call& call) : call_(call) {
  if (gpus().empty()) count_devices();
  check_usable(call.device);
  gpu_ = &gpus()[call.device.index];
  check(hip_library().get_device(&to_restore_), "read the current device");
  check(hip_library().set_device(call.device.index), "select a device");
}

Stream::~Stream() {
  if (to_restore_ != call_.device.index) hip_library().set_device(to_restore_);
}

// Not from the stream's pool, whose users report lost writes and crashes under ROCm 7.
std::shared_ptr<void> Stream::allocate(size_t bytes) const {
  if (bytes == 0) return nullptr;
  void* data = nullptr;
  check(hip_library().allocate(&data, bytes), "allocate memory");
  return {data, [&hip = hip_library(), index = call_.device.index](void* memory) {
            int current = index;
            hip.get_device(&current);
            hip.set_device(index);
            hip.free(memory);  // waits for the device
            hip.set_device(current);
          }};
}

void Stream::zero(void* data, size_t bytes) const {
  check(hip_library().memset_async(data, 0, bytes, context().stream), "clear memory");
}

void Stream::copy(void* to, const void* from, size_t bytes) const {
  check(hip_library().memcpy_async(to, from, bytes, kCopyByAddress, context().stream), "copy memory");
}

void Stream::synchronize() const {
  check(hip_library().stream_synchronize(context().stream), "finish a stream's work");
}

void launch_function(const void* function, const void* argument, const Grid& grid, const Stream& stream) {
  if (grid.blocks * grid.threads > std::numeric_limits<uint32_t>::max()) {
    fail("this needs {} threads, and one launch on an AMD GPU has fewer than 2^32; pass the tensor in pieces",
         grid.blocks * grid.threads);
  }
  void* arguments[] = {const_cast<void*>(argument)};
  check(hip_library().launch_kernel(function, {static_cast<unsigned>(grid.blocks)},
                                    {static_cast<unsigned>(grid.threads)}, arguments, grid.shared_bytes,
                                    stream.context().stream),
        "launch a kernel");
}

}  // namespace nybble::gpu
