#include "os/cpu.hpp"

#include "os/windows/system.hpp"
#include "os/x86.hpp"

namespace nybble::os {

// Windows 11 gives them to a thread when it first uses them. Windows 10 does not know them.
bool obtain_tile_registers() {
  constexpr DWORD64 kTileConfigAndData = DWORD64{3} << 17;
  return (GetEnabledXStateFeatures() & kTileConfigAndData) == kTileConfigAndData;
}

bool has_neon_dot() { return false; }
bool has_neon_bf16() { return false; }
bool is_apple_processor() { return false; }

}  // namespace nybble::os
