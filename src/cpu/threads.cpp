#include "cpu/threads.hpp"

#include <omp.h>

#include <atomic>

#include "os/process.hpp"

namespace nybble::cpu {
namespace {

constexpr int64_t kLeastSharedWork = int64_t{1} << 16;

/// A forked child inherits GNU OpenMP's pool without its threads, and would wait for them for ever.
bool pool_is_from_a_parent() {
  static const int64_t owner = os::process_id();
  return os::process_id() != owner;
}

}  // namespace

// One thread or all of them: GNU OpenMP ends the threads that a smaller team leaves out.
Team::Team(const Call& call, int64_t work) {
  const int wanted = call.context.threads > 0 ? call.context.threads : omp_get_max_threads();
  if (wanted > 1 && work >= kLeastSharedWork && !pool_is_from_a_parent()) {
    size_ = lesser(wanted, omp_get_num_procs());
  }
}

void Team::for_each(int64_t count, const std::function<void(int64_t, int)>& task) const {
  if (size_ == 1 || count == 1) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  // Shares shrink as the work runs out. Long ones keep memory streaming; short ones even out the finish.
  std::atomic<int64_t> next = 0;
#pragma omp parallel num_threads(size_)
  for (int64_t first = next; first < count; first = next) {
    const int64_t end = first + ceil_div(count - first, 3 * size_);
    if (!next.compare_exchange_weak(first, end)) continue;
    for (int64_t index = first; index < end; ++index) task(index, omp_get_thread_num());
  }
}

}  // namespace nybble::cpu
