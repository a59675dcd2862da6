#pragma once

// This process and its terminal. Signals belong to the whole process, so only programs change their handling.

#include <cstdint>
#include <cstdio>
#include <optional>
#include <vector>

#include "core/paths.hpp"

namespace nybble::os {

/// Differs in a forked child.
std::int64_t process_id();

/// Those of `main` in UTF-8, without the program's name.
std::vector<std::string> arguments(int argc, char** argv);

/// Writes UTF-8 to `stdout` or `stderr` at once, and leaves its line ends as they are. False if that fails.
bool print(std::FILE* stream, std::string_view utf8);

bool standard_error_is_terminal();

/// The file of the running program, free of links.
fs::path own_program();

/// Runs a script to its end, in the interpreter that its first line names, and returns what it printed.
/// Nothing if it failed. It shares standard error.
std::optional<std::string> output_of(const fs::path& program, const std::string& argument);

/// While one exists, Ctrl-C and other requests to stop are remembered instead of ending the process.
class DeferredInterruptions {
 public:
  DeferredInterruptions();
  DeferredInterruptions(const DeferredInterruptions&) = delete;
  DeferredInterruptions& operator=(const DeferredInterruptions&) = delete;
  ~DeferredInterruptions();
};

bool was_interrupted();

/// Ends the process as the remembered request would have, if there was one.
void obey_interruption();

/// Past a limit on file sizes, a write then fails as on a full disk instead of ending the process.
void survive_file_size_limit();

}  // namespace nybble::os
