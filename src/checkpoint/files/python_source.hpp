#pragma once

// Which other files a model's Python code refers to. The code is only scanned, never run. The answers are
// candidates: most of them do not exist.

#include <set>
#include <string>

#include "core/paths.hpp"

namespace nybble::checkpoint {

/// Where a module such as "layers.attention" or "..shared" and its packages would lie, seen from `folder`.
std::set<fs::path> files_of_module(std::string_view module, fs::path folder);

/// Where the modules that `code` imports would lie, if the code lies in `folder`.
std::set<fs::path> imported_files(std::string_view code, const fs::path& folder);

/// The strings in `code` that look like the name of a file.
std::set<std::string> quoted_file_names(std::string_view code);

}  // namespace nybble::checkpoint
