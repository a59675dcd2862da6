#pragma once

namespace nybble::os {

/// Whether this process may use AMX's registers, asking for them if the system wants that. x86.cpp answers
/// the rest of cpu.hpp's questions about x86-64 in the same way everywhere.
bool obtain_tile_registers();

}  // namespace nybble::os
