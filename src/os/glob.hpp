#pragma once

#include <string>

namespace nybble::os {

/// Whether all of `name` matches a shell pattern with `*`, `?` and `[...]`. Dots and slashes are not special.
bool matches_glob(const std::string& pattern, const std::string& name);

}  // namespace nybble::os
