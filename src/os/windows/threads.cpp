// The system's own pool. MinGW's OpenMP would not share PyTorch's threads either, and it can hang a process
// that exits just after a thread that has used it.

#include "os/threads.hpp"

#include <atomic>
#include <bit>

#include "core/math.hpp"
#include "os/windows/system.hpp"

namespace nybble::os {
namespace {

int count_cores() {
  DWORD_PTR allowed = 0;
  DWORD_PTR present = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
  // A mask describes one group of at most 64, and is empty for a process that spans several.
  return allowed != 0 ? std::popcount(allowed)
                      : static_cast<int>(GetActiveProcessorCount(ALL_PROCESSOR_GROUPS));
}

struct Job {
  const std::function<void(int)>& work;
  std::atomic<int> helpers = 0;
};

void CALLBACK help(PTP_CALLBACK_INSTANCE /*call*/, void* context, PTP_WORK /*request*/) {
  Job& job = *static_cast<Job*>(context);
  job.work(++job.helpers);
}

}  // namespace

int usable_threads(int wanted) {
  static const int cores = count_cores();
  return wanted > 0 ? lesser(wanted, cores) : cores;
}

void run_on_threads(int count, const std::function<void(int)>& work) {
  Job job{work};
  const PTP_WORK request = CreateThreadpoolWork(help, &job, nullptr);
  if (request == nullptr) return work(0);
  for (int helper = 1; helper < count; ++helper) SubmitThreadpoolWork(request);
  work(0);
  WaitForThreadpoolWorkCallbacks(request, TRUE);  // Helpers that have not begun are no longer needed.
  CloseThreadpoolWork(request);
}

}  // namespace nybble::os
