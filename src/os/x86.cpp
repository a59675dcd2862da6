#include "os/x86.hpp"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "os/cpu.hpp"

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

bool has_amx() {
  static const bool granted = [] {
    constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
    unsigned unused = 0;
    unsigned features = 0;
    return has_avx512_bf16() && __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
           (features & kBf16AndTiles) == kBf16AndTiles && obtain_tile_registers();
  }();
  return granted;
}

bool is_amd_processor() { return __builtin_cpu_is("amd"); }
#else
bool has_avx2() { return false; }
bool has_avx512() { return false; }
bool has_avx512_bf16() { return false; }
bool has_amx() { return false; }
bool is_amd_processor() { return false; }
#endif

}  // namespace nybble::os
