#pragma once

#include "checkpoint/dialect.hpp"

namespace nybble::checkpoint {

/// Why plain transformers would misread a model with these layers and these other tensors, or fail to load
/// it, whatever its config said. Empty if it would not. The command and `save_pretrained` both pass this on.
std::vector<std::string> reader_notes(const std::vector<Layer>& layers, const Tensors& dense,
                                      const Dialect& dialect, const models::Architecture& architecture);

/// By engine, why it could not serve these layers with its own kernels. Those that could are left out.
std::map<std::string, std::string> engine_notes(const std::vector<Layer>& layers, const Dialect& dialect,
                                                const models::Architecture& architecture);

}  // namespace nybble::checkpoint
