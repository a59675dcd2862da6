#include <algorithm>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "core/fail.hpp"
#include "gpu/platform/sycl/queue.hpp"
#include "gpu/targets.hpp"
#include "os/library.hpp"

namespace nybble::gpu {
namespace {

namespace info = sycl::info::device;

// What the largest of the kernels need. Those that can use more threads ask Gpu::max_threads.
constexpr int kLeastThreads = 512;
constexpr int kLeastSharedBytes = 48 << 10;

/// A queue of one version of the runtime means nothing to another. PyTorch loads its own before nybble does.
void check_one_runtime() {
  const std::string own = text("libsycl.so.{}", __LIBSYCL_MAJOR_VERSION);
  const std::string first = os::find_loaded_library("libsycl.so.");
  if (first == os::find_loaded_library(own)) return;
  fail<Error>(
      "this process uses {}, but nybble was built for {}; rebuild it with the same release of oneAPI, which "
      "for PyTorch is torch.version.xpu",
      first, own);
}

/// Each GPU appears once for every driver interface. Level Zero's are the ones that PyTorch numbers.
std::vector<sycl::device> choose_devices() {
  constexpr uint32_t kIntel = 0x8086;
  const char* setting = std::getenv("NYBBLE_SYCL_CPU");
  const bool wants_cpu = setting != nullptr && setting == std::string_view("1");
  std::vector<sycl::device> found = sycl::device::get_devices();
  std::erase_if(found, [&](const sycl::device& device) {
    return wants_cpu ? !device.is_cpu() : !device.is_gpu() || device.get_info<info::vendor_id>() != kIntel;
  });
  const auto is_other = [](const sycl::device& device) {
    return device.get_backend() != sycl::backend::ext_oneapi_level_zero;
  };
  if (!std::ranges::all_of(found, is_other)) std::erase_if(found, is_other);
  return found;
}

struct Slot {
  sycl::device device;
  std::once_flag once;
  std::optional<sycl::queue> queue;  ///< Made on first use, so that listing devices starts none.
};

/// Never freed: SYCL's runtime may be gone by the time that static destructors run.
std::deque<Slot>& slots() {
  static auto* all = checked("find a device", [] {
    check_one_runtime();
    auto found = std::make_unique<std::deque<Slot>>();
    for (const sycl::device& device : choose_devices()) found->emplace_back(device);
    return found.release();
  });
  return *all;
}

/// What the kernels need and the device does not have, or an empty string.
std::string lack_of(const sycl::device& device) {
  if (std::ranges::count(device.get_info<info::sub_group_sizes>(), kWaveSize) == 0)
    return text("sub-groups of {}", kWaveSize);
  if (device.get_info<info::max_work_group_size>() < kLeastThreads)
    return text("work-groups of {}", kLeastThreads);
  if (device.get_info<info::local_mem_size>() < kLeastSharedBytes)
    return text("{} KiB of local memory", kLeastSharedBytes >> 10);
  return device.has(sycl::aspect::usm_device_allocations) ? "" : "unified shared memory";
}

/// An Xe core is the counterpart of a multiprocessor. SYCL's compute units are the vector engines in those.
int count_cores(const sycl::device& device) {
  const auto units = static_cast<int>(device.get_info<info::max_compute_units>());
  if (!device.has(sycl::aspect::ext_intel_gpu_eu_count_per_subslice)) return units;
  const auto each = device.get_info<sycl::ext::intel::info::device::gpu_eu_count_per_subslice>();
  return ceil_div(units, greater(static_cast<int>(each), 1));
}

Gpu describe(const sycl::device& device, int index) {
  constexpr int kKeptBytes = 256;  // for the launch's own use of local memory
  const int shared = static_cast<int>(device.get_info<info::local_mem_size>()) - kKeptBytes;
  return {.device = {DeviceType::kSycl, index},
          .name = device.get_info<info::name>(),
          .architecture = built_targets().front(),
          .multiprocessors = count_cores(device),
          .wave_size = kWaveSize,
          .max_threads = static_cast<int>(lesser<size_t>(device.get_info<info::max_work_group_size>(), 1024)),
          .shared_per_block = shared,
          .shared_per_multiprocessor = shared,
          .has_code = lack_of(device).empty(),
          .proof = Proof::kSimulated};
}

/// On the platform's default context, so that its memory is good on PyTorch's queues and most others.
sycl::queue start(const sycl::device& device, const Gpu& gpu) {
  const auto rethrow = [](const sycl::exception_list& errors) {
    for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
  };
  sycl::queue queue(device, rethrow, sycl::property::queue::in_order());
  if (const std::string_view fault = find_fault(queue); !fault.empty()) {
    fail<Error>(
        "{} ({}) {}, so its results would be wrong; unset any SYCL_PROGRAM_* variables, or "
        "update its driver",
        name_of(gpu.device), gpu.name, fault);
  }
  return queue;
}

void check_queue(const sycl::queue& queue, const sycl::device& device, const Gpu& gpu) {
  if (!queue.is_in_order()) fail("`stream` is out of order; make it with sycl::property::queue::in_order");
  if (queue.get_device() == device) return;
  fail(
      "`stream` is not a queue of {} ({}), but of another device ({}); if the program numbers devices "
      "otherwise than `nybble info`, hide the rest with ONEAPI_DEVICE_SELECTOR",
      name_of(gpu.device), gpu.name, queue.get_device().get_info<info::name>());
}

}  // namespace

void fail_to(std::string_view action, std::string_view cause) {
  fail<Error>("SYCL failed to {}: {}", action, cause);
}

std::vector<std::string> built_targets() { return {"spir64"}; }

const std::vector<Gpu>& gpus() {
  static const std::vector<Gpu> all = [] {
    std::vector<Gpu> found;
    try {
      found.resize(slots().size());
    } catch (const Error&) {
      return found;  // A call on a device gives the reason.
    }
    for (int index = 0; index < std::ssize(found); ++index)
      found[index] = checked("describe a device", [&] { return describe(slots()[index].device, index); });
    return found;
  }();
  return all;
}

Stream::Stream(const Call& call) : call_(call) {
  const auto index = static_cast<size_t>(call.device.index);
  if (index < slots().size() && !gpus()[index].has_code) {
    fail<Error>("{} ({}) lacks {}, which nybble's kernels need", name_of(call.device), gpus()[index].name,
                lack_of(slots()[index].device));
  }
  check_usable(call.device);
  gpu_ = &gpus()[index];
  Slot& slot = slots()[index];
  checked("start a device", [&] {
    std::call_once(slot.once, [&] { slot.queue = start(slot.device, *gpu_); });
    if (context().stream != nullptr) check_queue(queue_of(*this), slot.device, *gpu_);
  });
}

Stream::~Stream() = default;

sycl::queue& queue_of(const Stream& stream) {
  void* given = stream.context().stream;
  return given != nullptr ? *static_cast<sycl::queue*>(given) : *slots()[stream.gpu().device.index].queue;
}

// sycl::free neither waits for the queue nor takes a place in it, so the deleter waits.
std::shared_ptr<void> Stream::allocate(size_t bytes) const {
  constexpr size_t kAlignment = 256;
  if (bytes == 0) return nullptr;
  sycl::queue& queue = queue_of(*this);
  void* data =
      checked("allocate memory", [&] { return sycl::aligned_alloc_device(kAlignment, bytes, queue); });
  if (data == nullptr) fail_to("allocate memory", text("{} has no room for {} bytes", gpu().name, bytes));
  return {
      data, [queue](void* memory) mutable {
        try {
          queue.wait();
          sycl::free(memory, queue);
        } catch (const sycl::exception&) {  // NOLINT(bugprone-empty-catch): it may be in use, so it leaks.
        }
      }};
}

void Stream::zero(void* data, size_t bytes) const {
  if (bytes > 0) checked("clear memory", [&] { queue_of(*this).memset(data, 0, bytes); });
}

void Stream::copy(void* to, const void* from, size_t bytes) const {
  if (bytes > 0) checked("copy memory", [&] { queue_of(*this).memcpy(to, from, bytes); });
}

void Stream::synchronize() const {
  checked("finish a queue's work", [&] { queue_of(*this).wait_and_throw(); });
}

}  // namespace nybble::gpu
