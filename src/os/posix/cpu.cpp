#include "os/cpu.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace nybble::os {

#ifdef __x86_64__
// Every processor with these two has F16C, which older compilers cannot ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}

bool is_amd_processor() { return __builtin_cpu_is("amd"); }
#else
bool has_avx2() { return false; }
bool has_avx512() { return false; }
bool has_avx512_bf16() { return false; }
bool is_amd_processor() { return false; }
#endif

#if defined(__aarch64__) && defined(__linux__)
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

bool has_amx() {
#if defined(__x86_64__) && defined(__linux__)
  static const bool granted = [] {
    constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
    // Linux wants to be asked for the tile registers, which make signal frames larger.
    constexpr long kRequestPermission = 0x1023;
    constexpr long kTileData = 18;
    unsigned unused = 0;
    unsigned features = 0;
    return has_avx512_bf16() && __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
           (features & kBf16AndTiles) == kBf16AndTiles &&
           syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  }();
  return granted;
#else
  return false;
#endif
}

}  // namespace nybble::os
