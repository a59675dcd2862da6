// Linked in place of src/cpu/instruction_sets.cpp.

#include "cpu/instruction_sets.hpp"

namespace nybble::cpu {

NYBBLE_DECLARE_KERNELS(portable)
NYBBLE_DECLARE_KERNELS(emulated_avx512)
NYBBLE_DECLARE_KERNELS(emulated_avx512_bf16)
NYBBLE_DECLARE_KERNELS(emulated_amx)

std::span<const InstructionSet> instruction_sets() {
  const auto emulated = [](std::string_view name, const Multiplier* for_bfloat16) {
    return InstructionSet{
        name,        Proof::kSimulated, [] { return true; }, portable::kCodec, emulated_avx512::kMultiplier,
        for_bfloat16};
  };
  static const InstructionSet sets[] = {emulated("avx512", nullptr),
                                        emulated("avx512_bf16", &emulated_avx512_bf16::kMultiplier),
                                        emulated("amx", &emulated_amx::kMultiplier)};
  return sets;
}

}  // namespace nybble::cpu
