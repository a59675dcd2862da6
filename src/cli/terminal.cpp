#include "cli/terminal.hpp"

#include <unistd.h>

#include <csignal>
#include <cstdio>

namespace nybble::cli {
namespace {

constexpr auto kInterruptions = {SIGINT, SIGTERM, SIGHUP};

volatile std::sig_atomic_t received_signal = 0;

void remember_signal(int number) { received_signal = number; }

/// Leaves alone those that are ignored, as under nohup.
void handle_interruptions(void (*handler)(int)) {
  for (const int number : kInterruptions) {
    if (std::signal(number, handler) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

}  // namespace

std::string table(std::string_view alignment, const std::vector<std::vector<std::string>>& rows) {
  std::vector<size_t> widths(alignment.size());
  for (const auto& row : rows) {
    for (size_t i = 0; i < row.size(); ++i)
      widths[i] = greater(widths[i], lesser<size_t>(row[i].size(), 100));
  }
  std::string result;
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      line += alignment[i] == '<' ? text("{:<{}}  ", row[i], widths[i]) : text("{:>{}}  ", row[i], widths[i]);
    }
    result += line.erase(line.find_last_not_of(' ') + 1) + '\n';
  }
  return result;
}

std::string size_text(int64_t bytes) {
  if (bytes < 1000) return text("{} B", bytes);
  double size = static_cast<double>(bytes) / 1000;
  const char* prefix = "kMGTPE";
  while (size >= 999.95) {
    size /= 1000;
    ++prefix;
  }
  return text("{:.1f} {}B", size, *prefix);
}

std::string percent_text(double share) { return text("{:.2f}%", 100 * share); }

ProgressBar::ProgressBar() : is_shown_(isatty(STDERR_FILENO) != 0) { handle_interruptions(remember_signal); }

ProgressBar::~ProgressBar() {
  handle_interruptions(SIG_DFL);
  if (percent_ >= 0) std::fputs("\r\033[K", stderr);
}

void ProgressBar::operator()(double done) {
  if (received_signal != 0) fail<Error>("interrupted; nothing was written");
  const int percent = static_cast<int>(100 * done);
  if (!is_shown_ || percent == percent_ || percent == 0) return;
  percent_ = percent;
  constexpr size_t kWidth = 40;
  const std::string filled(static_cast<size_t>(done * kWidth), '#');
  const double left = stopwatch_.seconds() * (1 - done) / done;
  std::fputs(text("\r[{:.<{}}] {:3}%  {:.0f} s left\033[K", filled, kWidth, percent, left).c_str(), stderr);
}

int interrupting_signal() { return received_signal; }

}  // namespace nybble::cli
