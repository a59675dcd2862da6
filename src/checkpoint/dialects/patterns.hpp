#pragma once

// How a quantization config names modules. Readers compare its entries with the modules of a loaded model,
// whose names may differ from the checkpoint's by a prefix or by a family's renames.

#include <set>

#include "checkpoint/dialect.hpp"

namespace nybble::checkpoint {

/// Regular expressions for Python's `re.match` that catch every dense module and no quantized one. Each uses
/// as little of a name as it can, so that it holds whatever comes before.
std::set<std::string> dense_patterns(const Contents& contents);

/// Regular expressions that catch this module and no other.
std::vector<std::string> patterns_for(const std::string& module, const models::Architecture& architecture);

/// The dense modules for readers that take each entry as a regular expression for a name's start, or as text
/// for its end.
std::vector<std::string> modules_to_skip(const Contents& contents);

/// The module that holds a routed expert's own layer: "mlp.experts" for "mlp.experts.7.up_proj". Empty if
/// `module` is no such layer.
std::string experts_holding(const std::string& module);

}  // namespace nybble::checkpoint
