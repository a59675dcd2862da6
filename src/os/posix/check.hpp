#pragma once

#include <cerrno>
#include <system_error>

#include "core/paths.hpp"

namespace nybble::os {

/// Throws with the system's words for `errno` if `result` is negative.
inline void check(std::int64_t result, const fs::path& file, std::string_view action) {
  if (result < 0) fail_in(file, "cannot {}: {}", action, std::generic_category().message(errno));
}

}  // namespace nybble::os
