#include "cli/terminal.hpp"

namespace nybble::cli {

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

/// Spaces wipe out the last line, as not every console on Windows obeys escape sequences.
constexpr size_t kLineWidth = 64;

ProgressBar::~ProgressBar() {
  if (percent_ >= 0) os::print(stderr, text("\r{:{}}\r", "", kLineWidth));
}

void ProgressBar::operator()(double done) {
  if (os::was_interrupted()) fail<Error>("interrupted; nothing was written");
  const int percent = static_cast<int>(100 * done);
  if (!is_shown_ || percent == percent_ || percent == 0) return;
  percent_ = percent;
  constexpr size_t kWidth = 40;
  const std::string filled(static_cast<size_t>(done * kWidth), '#');
  const double left = stopwatch_.seconds() * (1 - done) / done;
  const std::string line = text("[{:.<{}}] {:3}%  {:.0f} s left", filled, kWidth, percent, left);
  os::print(stderr, text("\r{:{}}", line, kLineWidth));
}

}  // namespace nybble::cli
