#pragma once

// The config of AMD's Quark. It describes each kind of layer with a specification of its weights and one of
// its inputs, and picks a layer's kind with globs. As with GPTQ, nybble lets the tensors pick.

#include <nlohmann/json_fwd.hpp>
#include <string>

namespace nybble::checkpoint {

/// What it names that nybble cannot run. Empty if nothing, or if it is another library's config.
std::string unsupported_in_quark(const nlohmann::json& quantization);

/// Its kinds of layer, as the `config_groups` of compressed-tensors. Unsigned integers get `"signed": false`.
nlohmann::json quark_groups(const nlohmann::json& quantization);

}  // namespace nybble::checkpoint
