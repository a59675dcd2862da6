#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <variant>

#include "nybble/quantized.hpp"

namespace nybble {

using Checkpoint = std::map<std::string, std::variant<Tensor, QuantizedTensor>, std::less<>>;

struct LoadOptions {
  /// Map the files instead of reading them, for a model larger than memory. Tensors are then copy-on-write
  /// views, read when first touched, and need not be aligned. The files must not change while they live.
  /// Parts that the files hold in another layout than nybble's, as GPTQ's and AWQ's do, are read at once.
  bool mmap = false;
};

/// Reads a model's folder, single-file or sharded, or one safetensors file, in any dialect that
/// docs/dialects.md lists. A quantized layer appears once, as [out, in] or [experts, out, in], under the name
/// of the parameter that it replaces: `<module>.weight`. Every other tensor keeps its name and type.
///
/// Each tensor owns its memory, so nothing that happens to the files afterwards changes it. Throws Error,
/// naming the file, the tensor and the cause.
NYBBLE_API Checkpoint load(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace nybble
