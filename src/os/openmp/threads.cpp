// In a process with PyTorch, OpenMP's threads are PyTorch's own. A second pool would compete with that one,
// which goes on spinning after its work.

#include "os/threads.hpp"

#include <omp.h>

#include "core/math.hpp"
#include "os/process.hpp"

namespace nybble::os {
namespace {

/// A forked child inherits GNU OpenMP's pool without its threads, and would wait for them for ever.
bool pool_is_from_a_parent() {
  static const std::int64_t owner = process_id();
  return process_id() != owner;
}

}  // namespace

int usable_threads(int wanted) {
  const int count = wanted > 0 ? wanted : omp_get_max_threads();
  return count == 1 || pool_is_from_a_parent() ? 1 : lesser(count, omp_get_num_procs());
}

void run_on_threads(int count, const std::function<void(int)>& work) {
#pragma omp parallel num_threads(count)
  work(omp_get_thread_num());
}

}  // namespace nybble::os
