#pragma once

// Paths as text, and messages about files. A name may hold any bytes, so it is escaped before anyone sees it.

#include <algorithm>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace nybble {

namespace fs = std::filesystem;

/// Text is UTF-8 everywhere. On Windows, `fs::path(text)` would read it in another encoding.
inline fs::path to_path(std::string_view utf8) { return std::u8string(utf8.begin(), utf8.end()); }

/// In UTF-8, with forward slashes. Windows takes them too, and they need no escaping.
inline std::string to_text(const fs::path& path) {
  const std::u8string utf8 = path.u8string();
  std::string result(utf8.begin(), utf8.end());
  std::ranges::replace(result, char{fs::path::preferred_separator}, '/');
  return result;
}

/// With control characters and invalid UTF-8 escaped, so that a terminal shows it and does not obey it.
inline std::string printable(std::string_view raw) {
  const std::string quoted = text("{:?}", raw);
  return quoted.substr(1, quoted.size() - 2);
}

/// Throws an Error that opens with the file's path.
template <class... Args>
[[noreturn]] void fail_in(const fs::path& file, fmt::format_string<Args...> cause, Args&&... args) {
  fail<Error>("{}: {}", printable(to_text(file)), vtext(cause, fmt::make_format_args(args...)));
}

}  // namespace nybble
