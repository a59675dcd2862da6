#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string>
#include <utility>

#include "nybble/error.hpp"

namespace nybble {

std::string vtext(fmt::string_view pattern, fmt::format_args args);

/// `fmt::format`, with the formatter compiled once instead of in every file. A Shape prints as [2, 3].
template <class... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... args) {
  return vtext(pattern, fmt::make_format_args(args...));
}

template <class Exception = ArgumentError, class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Exception(text(message, std::forward<Args>(args)...));
}

}  // namespace nybble
