#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace nybble {

enum class DeviceType : std::uint8_t { kCpu, kCuda, kHip, kSycl };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

/// Returns `bytes` of uninitialized memory on `device`, aligned to 64 bytes. On a GPU, nybble drops scratch
/// as soon as the work that uses it is queued, so reuse must be ordered on the call's stream.
using Allocator = std::function<std::shared_ptr<void>(Device device, std::size_t bytes)>;

namespace detail {

/// Lets nybble's tests and benchmarks bypass kernel selection. Not a stable interface.
struct Overrides {
  std::string_view kernel;  ///< A name from `DeviceInfo::kernels`, or a prefix that several share.
  int split_k = 0;          ///< -1: spread K evenly over the multiprocessors, in a kernel that can.
  bool serial_launches = false;
  std::string* chosen = nullptr;  ///< Receives the name of the kernel that a multiply on a GPU runs.
};

}  // namespace detail

/// How one call runs. Without an allocator, a GPU result is freed on the stream that made it: that stream
/// must outlive it, and work on other streams that reads it must have finished by then.
struct Context {
  void* stream = nullptr;       ///< A `cudaStream_t`, `hipStream_t` or `sycl::queue*`; null is the default.
  Allocator allocator;          ///< For results and scratch. Empty: the heap, or the stream's memory pool.
  int threads = 0;              ///< Most CPU threads to use. 0: as many as the caller may run on.
  detail::Overrides overrides;  ///< Not a stable interface.
  /// If set, it is called with the cause whenever a multiply takes a slow path.
  std::function<void(std::string_view cause)> on_slow_path;
};

}  // namespace nybble
