#include "os/process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <initializer_list>

#include "os/posix/check.hpp"
#include "os/posix/system.hpp"
#include "os/script.hpp"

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

/// Until the child writes or ends. A request to stop that comes meanwhile is passed on to it.
void await_output(int pipe, pid_t child) {
  constexpr int kMilliseconds = 100;
  for (pollfd wanted{.fd = pipe, .events = POLLIN}; received_signal == 0;) {
    if (poll(&wanted, 1, kMilliseconds) > 0) return;
  }
  kill(child, SIGTERM);
}

}  // namespace

std::int64_t process_id() { return getpid(); }

std::vector<std::string> arguments(int argc, char** argv) { return {argv + (argc > 0 ? 1 : 0), argv + argc}; }

bool print(std::FILE* stream, std::string_view utf8) {
  return std::fwrite(utf8.data(), 1, utf8.size(), stream) == utf8.size() && std::fflush(stream) == 0;
}

bool standard_error_is_terminal() { return isatty(STDERR_FILENO) != 0; }

std::optional<std::string> output_of(const fs::path& program, const std::string& argument) {
  // The system would cut an interpreter's path at a space, or for its length.
  const std::string interpreter = interpreter_of(program);
  std::vector<const char*> words = {program.c_str(), argument.c_str(), nullptr};
  if (access(interpreter.c_str(), X_OK) == 0) words.insert(words.begin(), interpreter.c_str());

  std::array<int, 2> ends{};
  check(pipe(ends.data()), program, "run it");
  for (const int end : ends) fcntl(end, F_SETFD, FD_CLOEXEC);
  const auto [reading, writing] = ends;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, writing, STDOUT_FILENO);
  pid_t child = 0;
  const int error =
      posix_spawn(&child, words[0], &actions, nullptr, const_cast<char**>(words.data()), environment());
  posix_spawn_file_actions_destroy(&actions);
  close(writing);

  if (error == 0) await_output(reading, child);
  std::string output;
  std::array<char, 4096> piece{};
  for (ssize_t count = 0; (count = read(reading, piece.data(), piece.size())) > 0;)
    output.append(piece.data(), static_cast<size_t>(count));
  close(reading);
  if (error != 0) fail_in(program, "cannot run it: {}", std::generic_category().message(error));
  int status = 0;
  check(waitpid(child, &status, 0), program, "wait for it");
  return status == 0 ? std::optional(output) : std::nullopt;
}

DeferredInterruptions::DeferredInterruptions() { handle_interruptions(remember_signal); }

DeferredInterruptions::~DeferredInterruptions() { handle_interruptions(SIG_DFL); }

bool was_interrupted() { return received_signal != 0; }

void obey_interruption() {
  if (was_interrupted()) std::raise(received_signal);
}

void survive_file_size_limit() { std::signal(SIGXFSZ, SIG_IGN); }

}  // namespace nybble::os
