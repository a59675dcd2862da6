#pragma once

// What the command prints. Names from files pass through `printable` or `dump` on their way here.

#include <chrono>
#include <string>
#include <vector>

#include "checkpoint/files/json.hpp"
#include "os/process.hpp"

namespace nybble::cli {

using checkpoint::Json;

/// What a subcommand has to say, both ways.
struct Outcome {
  Json json;
  std::string text;
  bool is_healthy = true;
};

/// Aligned columns. `alignment` has '<' or '>' for each.
std::string table(std::string_view alignment, const std::vector<std::vector<std::string>>& rows);

/// Such as "75.8 MB", in powers of 1000.
std::string size_text(int64_t bytes);

std::string percent_text(double share);

class Stopwatch {
 public:
  [[nodiscard]] double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// A bar on standard error, if that is a terminal. While one exists, Ctrl-C and SIGTERM make its next update
/// throw, so that partial output is removed on the way out.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void operator()(double done);

 private:
  Stopwatch stopwatch_;
  os::DeferredInterruptions interruptions_;
  bool is_shown_ = os::standard_error_is_terminal();
  int percent_ = -1;
};

}  // namespace nybble::cli
