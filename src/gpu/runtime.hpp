#pragma once

// Everything that the back end's host code asks of a GPU runtime. Failures throw Error.

#include <array>
#include <string>
#include <vector>

#include "backend/backend.hpp"
#include "nybble/device/target.hpp"

// One library holds this folder once for each platform. Renaming the namespace in the copies keeps their
// symbols apart. An inline namespace would not: clang does not reopen one for `namespace nybble::gpu`.
#if defined(NYBBLE_PLATFORM_HIP)
#define gpu hip_gpu
#elif defined(NYBBLE_PLATFORM_SYCL)
#define gpu sycl_gpu
#endif

namespace nybble::gpu {

inline constexpr int kMaxClusterSize = 8;
/// Sizes whatever host and device must agree on. Only kernels may use kWaveSize.
inline constexpr int kMinWaveSize = 32;

constexpr bool is_nan(float x) { return magnitude_bits(x) > kInfinityBits; }

constexpr int floor_log2(int64_t x) { return static_cast<int>(std::bit_width(static_cast<uint64_t>(x))) - 1; }

/// Whether a GPU has AMD's MFMA or WMMA, and this build uses them.
constexpr bool has_matrix_instructions(device::Target code) {
  return code.has(device::Feature::kMfma) || code.has(device::Feature::kWmma);
}

/// Whether its 16-bit matrix instructions read subnormals as zero.
constexpr bool flushes_subnormals(device::Target code) { return code == device::gfx(0x90a); }

/// The facts that kernel selection needs.
struct Gpu {
  Device device;
  std::string name;
  std::string architecture;
  int multiprocessors = 0;
  int wave_size = 0;
  int max_threads = 1024;    ///< In a block. Every GPU allows 512.
  int shared_per_block = 0;  ///< Bytes, as is the next.
  int shared_per_multiprocessor = 0;
  bool has_code = false;  ///< Whether this build holds kernels that it can run.
  bool has_wgmma = false;
  bool overlaps_launches = false;
  Proof proof = Proof::kCompiled;
  /// By cluster size: how many clusters run at once when each block has a multiprocessor to itself.
  std::array<int, kMaxClusterSize + 1> clusters{};
  /// The built target that serves it. Its features are the ones that kernels may use.
  nybble::device::Target code;
};

std::vector<std::string> built_targets();

/// Empty if there is no driver.
const std::vector<Gpu>& gpus();

/// A call's stream. Its device is current for as long as it lives.
class Stream {
 public:
  explicit Stream(const Call& call);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  [[nodiscard]] const Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] const Context& context() const { return call_.context; }
  [[nodiscard]] const Call& call() const { return call_; }

  /// From the runtime's pool, and freed in stream order.
  [[nodiscard]] std::shared_ptr<void> allocate(size_t bytes) const;
  void zero(void* data, size_t bytes) const;
  /// Either side may be host memory, which must stay as it is until `synchronize`.
  void copy(void* to, const void* from, size_t bytes) const;
  void synchronize() const;

  /// `cause` is a whole sentence. A kernel that was asked for by name needs no excuse.
  void report_slow_path(std::string_view cause) const {
    if (context().on_slow_path && context().overrides.kernel.empty()) context().on_slow_path(cause);
  }

  [[nodiscard]] std::shared_ptr<void> scratch(int64_t bytes) const {
    const auto size = static_cast<size_t>(bytes);
    return call_.context.allocator ? call_.context.allocator(call_.device, size) : allocate(size);
  }

  [[nodiscard]] std::shared_ptr<void> zeroed_scratch(int64_t bytes) const {
    std::shared_ptr<void> memory = scratch(bytes);
    zero(memory.get(), static_cast<size_t>(bytes));
    return memory;
  }

 private:
  Call call_;
  const Gpu* gpu_ = nullptr;
  int to_restore_ = 0;  ///< What the platform needs to make the caller's device current again.
};

struct Grid {
  int64_t blocks = 1;
  int shared_bytes = 0;
  int threads = 0;  ///< 0: the kernel's kThreads.
  int cluster = 1;
  /// The kernel may start before its predecessor ends. It must call wait_for_predecessor() before it writes
  /// global memory, or reads any but a packed weight's: whatever writes one of those synchronizes.
  bool overlaps = false;
  /// A block may wait for one with a lower index, for GPUs start blocks in that order.
  bool is_ordered = false;
};

/// Blocks for a kernel whose threads stride over `items`: enough to fill the device, and no more.
inline int64_t blocks_to_stride(const Gpu& gpu, int64_t items, int threads) {
  return lesser<int64_t>(ceil_div(items, threads), int64_t{gpu.multiprocessors} * (2048 / threads));
}

}  // namespace nybble::gpu
