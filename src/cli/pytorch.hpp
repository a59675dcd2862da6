#pragma once

// What the command leaves to PyTorch, which it reaches through a script that pip installs beside it.

#include "checkpoint/commands/recipe.hpp"
#include "cli/terminal.hpp"

namespace nybble::cli {

/// The text that a model is run on, and where.
struct ModelRun {
  std::string text;  ///< A file. Empty: the model writes its own.
  std::optional<int64_t> tokens;
  uint32_t seed = 0;
  bool trust_remote_code = false;
  std::string device;  ///< "auto": the best that PyTorch reaches too.
  int threads = 0;
};

/// Sets `recipe.calibrate`, for a recipe that is otherwise complete and outlives its use.
void calibrate_with_pytorch(checkpoint::Recipe& recipe, const ModelRun& run);

/// With `layers`, it also lists that many of the costliest.
Outcome evaluate(const std::string& model, const std::string& original, const ModelRun& run, int layers);

}  // namespace nybble::cli
