#pragma once

#include "checkpoint/commands/commands.hpp"
#include "cli/terminal.hpp"

namespace nybble::cli {

/// For `quantize` and `convert`: sizes, the error, and what was left unquantized.
Outcome describe_written(const checkpoint::Report& report, const std::filesystem::path& folder,
                         double seconds);

/// For `inspect`: every layer, then the faults.
Outcome describe_inspected(const checkpoint::Report& report);

}  // namespace nybble::cli
