#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <variant>

#include "nybble/quantized.hpp"

namespace nybble {

using Checkpoint = std::map<std::string, std::variant<Tensor, QuantizedTensor>, std::less<>>;

/// Opens a model's folder, single-file or sharded, or one safetensors file, in any dialect that
/// docs/command.md lists. A quantized layer appears once, as [out, in] or [experts, out, in], under the name
/// of the parameter that it replaces: `<module>.weight`. Every other tensor keeps its name and type.
///
/// Tensors are copy-on-write views of the files, read when first touched, and need not be aligned. Each keeps
/// its own file mapped, so it may outlive the map. Throws Error, naming the file, the tensor and the cause.
NYBBLE_API Checkpoint load(const std::filesystem::path& path);

}  // namespace nybble
