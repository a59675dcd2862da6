#pragma once

// Models on the Hugging Face Hub. Its client is written in Python, so the wheel installs a script beside the
// command, and the command runs that.

#include "core/paths.hpp"

namespace nybble::cli {

/// `given` itself, unless it is OWNER/NAME or OWNER/NAME@REVISION and there is no folder OWNER here. Then the
/// folder that the model has been downloaded to.
fs::path local_model(const std::string& given);

}  // namespace nybble::cli
