#include "os/cpu.hpp"

#include "os/macos/sysctl.hpp"

namespace nybble::os {

// Every Apple processor has it.
bool has_neon_dot() { return true; }

bool has_neon_bf16() {
  static const bool has_it = system_value("hw.optional.arm.FEAT_BF16") != 0;
  return has_it;
}

bool is_apple_processor() { return true; }

}  // namespace nybble::os
