#include "os/process.hpp"

#include <unistd.h>

#include <csignal>
#include <initializer_list>

namespace nybble::os {
namespace {

volatile std::sig_atomic_t received_signal = 0;

void remember_signal(int number) { received_signal = number; }

/// Leaves alone those that are ignored, as under nohup.
void handle_interruptions(void (*handler)(int)) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(number, handler) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

}  // namespace

std::int64_t process_id() { return getpid(); }

bool standard_error_is_terminal() { return isatty(STDERR_FILENO) != 0; }

DeferredInterruptions::DeferredInterruptions() { handle_interruptions(remember_signal); }

DeferredInterruptions::~DeferredInterruptions() { handle_interruptions(SIG_DFL); }

bool was_interrupted() { return received_signal != 0; }

void obey_interruption() {
  if (was_interrupted()) std::raise(received_signal);
}

void survive_file_size_limit() { std::signal(SIGXFSZ, SIG_IGN); }

}  // namespace nybble::os
