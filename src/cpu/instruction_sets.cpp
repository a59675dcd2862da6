#include "cpu/instruction_sets.hpp"

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace nybble::cpu {

NYBBLE_DECLARE_KERNELS(portable)
NYBBLE_DECLARE_KERNELS(avx2)
NYBBLE_DECLARE_KERNELS(avx512)
NYBBLE_DECLARE_KERNELS(avx512_bf16)
NYBBLE_DECLARE_KERNELS(amx)
NYBBLE_DECLARE_KERNELS(neon)

namespace avx2 {
extern const Multiplier kFixedPointMultiplier;
}

namespace {

bool always() { return true; }

#ifdef __x86_64__
// Every processor with these two has F16C, which older compilers cannot ask about.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() { return has_avx512() && __builtin_cpu_supports("avx512bf16"); }

// Intel's vector dot product has little more than half the rate of its float32 multiply.
bool has_fast_dot() { return __builtin_cpu_is("amd"); }

bool has_amx() {
#ifdef __linux__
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
#endif

constexpr InstructionSet kInstructionSets[] = {
#ifdef __x86_64__
    {"amx", Proof::kHardware, has_amx, avx512::kCodec, avx512::kMultiplier, &amx::kMultiplier},
    {"avx512_bf16", Proof::kHardware, has_avx512_bf16, avx512::kCodec, avx512::kMultiplier,
     &avx512_bf16::kMultiplier, has_fast_dot},
    {"avx512", Proof::kHardware, has_avx512, avx512::kCodec, avx512::kMultiplier},
    {"avx2", Proof::kHardware, has_avx2, avx2::kCodec, avx2::kMultiplier, &avx2::kFixedPointMultiplier},
#elif defined(__aarch64__)
    {"neon", Proof::kSimulated, always, neon::kCodec, neon::kMultiplier},
#endif
    {"portable", Proof::kHardware, always, portable::kCodec, portable::kMultiplier},
};

}  // namespace

std::span<const InstructionSet> instruction_sets() { return kInstructionSets; }

}  // namespace nybble::cpu
