#pragma once

// Messages about files. A name may hold any bytes, so it is escaped before anyone sees it.

#include <filesystem>
#include <string>
#include <string_view>

#include "core/fail.hpp"

namespace nybble {

namespace fs = std::filesystem;

/// With control characters and invalid UTF-8 escaped, so that a terminal shows it and does not obey it.
inline std::string printable(std::string_view raw) {
  const std::string quoted = text("{:?}", raw);
  return quoted.substr(1, quoted.size() - 2);
}

/// Throws an Error that opens with the file's path.
template <class... Args>
[[noreturn]] void fail_in(const fs::path& file, fmt::format_string<Args...> cause, Args&&... args) {
  fail<Error>("{}: {}", printable(file.string()), vtext(cause, fmt::make_format_args(args...)));
}

}  // namespace nybble
