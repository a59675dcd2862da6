#pragma once

#include <span>

#include "cpu/kernels.hpp"

namespace nybble::cpu {

#define NYBBLE_DECLARE_KERNELS(isa)    \
  namespace isa {                      \
  extern const Codec kCodec;           \
  extern const Multiplier kMultiplier; \
  }

struct InstructionSet {
  std::string_view name;
  Proof proof;
  bool (*runs_here)();
  const Codec& codec;
  const Multiplier& multiplier;
  const Multiplier* narrow_multiplier = nullptr;  ///< Faster, for the bfloat16 tokens that it takes.
  bool (*pays_off)() = nullptr;                   ///< If set and false, the set is used only when named.
};

/// Those built in, best first. The last runs everywhere.
std::span<const InstructionSet> instruction_sets();

/// The one that the call's overrides name, else that NYBBLE_CPU_KERNEL names, else the best that runs here.
const InstructionSet& instruction_set_for(const Call& call);

/// Whether the overrides name a set as "avx2/narrow". Tests do, to reach that multiplier where it is slower.
inline bool forces_narrow_multiplier(const Call& call) {
  return call.context.overrides.kernel.ends_with("/narrow");
}

}  // namespace nybble::cpu
