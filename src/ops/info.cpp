#include "nybble/info.hpp"

#include "core/fail.hpp"
#include "ops/operands.hpp"

namespace nybble {
namespace {

/// Null if it is not built in.
const Backend* find_backend(DeviceType type) {
  if (type == DeviceType::kCpu) return &cpu_backend();
#ifdef NYBBLE_WITH_CUDA
  if (type == DeviceType::kCuda) return &cuda_backend();
#endif
#ifdef NYBBLE_WITH_HIP
  if (type == DeviceType::kHip) return &hip_backend();
#endif
#ifdef NYBBLE_WITH_SYCL
  if (type == DeviceType::kSycl) return &sycl_backend();
#endif
  return nullptr;
}

template <class Item>
std::vector<Item> from_every_backend(std::vector<Item> (Backend::*list)() const) {
  std::vector<Item> all;
  for (const DeviceType type : {DeviceType::kCpu, DeviceType::kCuda, DeviceType::kHip, DeviceType::kSycl}) {
    if (const Backend* backend = find_backend(type)) {
      for (Item& item : (backend->*list)()) all.push_back(std::move(item));
    }
  }
  return all;
}

}  // namespace

const Backend& backend_for(Device device) {
  if (const Backend* backend = find_backend(device.type)) return *backend;
  fail("this build of nybble cannot run on {}: its targets are {}; rebuild it {}", name_of(device),
       fmt::join(targets(), ", "),
       device.type == DeviceType::kSycl ? "with NYBBLE_SYCL=ON for Intel's GPUs, which PyTorch calls xpu"
                                        : "with that GPU's toolkit installed");
}

std::string_view version() { return NYBBLE_VERSION; }

std::vector<std::string> targets() { return from_every_backend(&Backend::targets); }

std::vector<DeviceInfo> devices() { return from_every_backend(&Backend::devices); }

void synchronize(Device device, const Context& context) {
  backend_for(device).synchronize({device, context});
}

}  // namespace nybble
