#include "cpu/threads.hpp"

#include <atomic>

#include "os/threads.hpp"

namespace nybble::cpu {
namespace {

constexpr int64_t kLeastSharedWork = int64_t{1} << 16;

}  // namespace

// One thread or all of them: GNU OpenMP ends the threads that a smaller team leaves out.
Team::Team(const Call& call, int64_t work) {
  if (work >= kLeastSharedWork) size_ = os::usable_threads(call.context.threads);
}

void Team::for_each(int64_t count, const std::function<void(int64_t, int)>& task) const {
  if (size_ == 1 || count == 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  // Shares shrink as the work runs out. Long ones keep memory streaming; short ones even out the finish.
  std::atomic<int64_t> next = 0;
  const auto take_shares = [&](int worker) {
    for (int64_t first = next; first < count; first = next) {
      const int64_t end = first + ceil_div(count - first, 3 * size_);
      if (!next.compare_exchange_weak(first, end)) continue;
      for (int64_t index = first; index < end; ++index) task(index, worker);
    }
  };
  os::run_on_threads(size_, std::cref(take_shares));  // By reference, so that nothing is allocated.
}

}  // namespace nybble::cpu
