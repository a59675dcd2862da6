#include "os/cpu.hpp"

#ifdef __x86_64__
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

#include "os/x86.hpp"

namespace nybble::os {

#ifdef __x86_64__
// Linux wants to be asked, since they make signal frames larger.
bool obtain_tile_registers() {
  constexpr long kRequestPermission = 0x1023;
  constexpr long kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

#ifdef __aarch64__
bool has_neon_dot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool has_neon_bf16() { return (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0; }

bool is_apple_processor() {
  // Linux reads the register on a program's behalf, which takes a trap.
  static const bool is_apple = [] {
    constexpr unsigned long kApple = 0x61;
    unsigned long identity = 0;
    if ((getauxval(AT_HWCAP) & HWCAP_CPUID) != 0) asm volatile("mrs %0, midr_el1" : "=r"(identity));
    return (identity >> 24 & 0xFF) == kApple;
  }();
  return is_apple;
}
#else
bool has_neon_dot() { return false; }
bool has_neon_bf16() { return false; }
bool is_apple_processor() { return false; }
#endif

}  // namespace nybble::os
