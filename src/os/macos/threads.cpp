// The system's own pool. macOS has no OpenMP, and a copy of ours would end a process in which PyTorch's had
// started. Little is lost by not sharing PyTorch's threads: on Apple's processors they sleep when idle.

#include "os/threads.hpp"

#include <dispatch/dispatch.h>
#include <libproc.h>
#include <unistd.h>

#include "core/math.hpp"
#include "os/macos/sysctl.hpp"

namespace nybble::os {
namespace {

/// The pool crashes a forked child if any code of the parent has used it, as Apple's own libraries do.
bool is_forked_child() {
  proc_bsdshortinfo process{};
  return proc_pidinfo(getpid(), PROC_PIDT_SHORTBSDINFO, 0, &process, sizeof process) > 0 &&
         (process.pbsi_flags & PROC_FLAG_EXEC) == 0;
}

}  // namespace

int usable_threads(int wanted) {
  static const int cores = greater(system_value("hw.logicalcpu"), 1);
  // An efficiency core would finish its share long after the others.
  static const int fastest_cores = system_value("hw.perflevel0.logicalcpu");
  const int usual = fastest_cores > 0 ? fastest_cores : cores;
  return wanted == 1 || is_forked_child() ? 1 : lesser(wanted > 0 ? wanted : usual, cores);
}

void run_on_threads(int count, const std::function<void(int)>& work) {
  using Work = std::function<void(int)>;
  dispatch_apply_f(count, DISPATCH_APPLY_AUTO, const_cast<Work*>(&work), [](void* context, size_t worker) {
    (*static_cast<const Work*>(context))(static_cast<int>(worker));
  });
}

}  // namespace nybble::os
