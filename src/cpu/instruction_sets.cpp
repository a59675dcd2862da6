#include "cpu/instruction_sets.hpp"

#include "os/cpu.hpp"

namespace nybble::cpu {

NYBBLE_DECLARE_KERNELS(portable)
NYBBLE_DECLARE_KERNELS(avx2)
NYBBLE_DECLARE_KERNELS(avx512)
NYBBLE_DECLARE_KERNELS(avx512_bf16)
NYBBLE_DECLARE_KERNELS(amx)
NYBBLE_DECLARE_KERNELS(neon)
NYBBLE_DECLARE_KERNELS(neon_dot)
NYBBLE_DECLARE_KERNELS(neon_bf16)

namespace avx2 {
extern const Multiplier kFixedPointMultiplier;
}

namespace {

bool always() { return true; }

#ifdef __x86_64__
// Intel's vector dot product has little more than half the rate of its float32 multiply.
bool has_fast_dot() { return os::is_amd_processor(); }
#elif defined(__aarch64__)
// Apple's has little more than half the rate of its float32 multiply.
bool has_fast_dot() { return !os::is_apple_processor(); }
#endif

constexpr InstructionSet kInstructionSets[] = {
#ifdef __x86_64__
    // A Xeon has run the inner loops of this. The whole has run only over stand-ins.
    {"amx", Proof::kSimulated, os::has_amx, avx512::kCodec, avx512::kMultiplier, &amx::kMultiplier},
    {"avx512_bf16", Proof::kHardware, os::has_avx512_bf16, avx512::kCodec, avx512::kMultiplier,
     &avx512_bf16::kMultiplier, has_fast_dot},
    {"avx512", Proof::kHardware, os::has_avx512, avx512::kCodec, avx512::kMultiplier},
    {"avx2", Proof::kHardware, os::has_avx2, avx2::kCodec, avx2::kMultiplier, &avx2::kFixedPointMultiplier},
#elif defined(__aarch64__)
    {"neon_bf16", Proof::kSimulated, os::has_neon_bf16, neon::kCodec, neon::kMultiplier,
     &neon_bf16::kMultiplier, has_fast_dot},
    {"neon_dot", Proof::kSimulated, os::has_neon_dot, neon::kCodec, neon::kMultiplier,
     &neon_dot::kMultiplier},
    {"neon", Proof::kSimulated, always, neon::kCodec, neon::kMultiplier},
#endif
    {"portable", Proof::kHardware, always, portable::kCodec, portable::kMultiplier},
};

}  // namespace

std::span<const InstructionSet> instruction_sets() { return kInstructionSets; }

}  // namespace nybble::cpu
