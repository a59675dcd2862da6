#include <cstdlib>

#include "core/fail.hpp"
#include "cpu/instruction_sets.hpp"

namespace nybble::cpu {
namespace {

std::string_view name_from_environment() {
  static const std::string name = [] {
    const char* value = std::getenv("NYBBLE_CPU_KERNEL");
    return value != nullptr ? value : "";
  }();
  return name;
}

}  // namespace

const InstructionSet& instruction_set_for(const Call& call) {
  const std::string_view forced = call.context.overrides.kernel;
  const bool narrow = forces_narrow_multiplier(call);
  const std::string_view name = forced.empty() ? name_from_environment()
                                : narrow       ? forced.substr(0, forced.find('/'))
                                               : forced;
  for (const InstructionSet& set : instruction_sets()) {
    const bool wanted = name.empty() ? set.pays_off == nullptr || set.pays_off() : name == set.name;
    if (!wanted || !set.runs_here()) continue;
    if (narrow && set.narrow_multiplier == nullptr)
      throw detail::KernelDeclined(text("kernel {} declines: it multiplies only in float32", name));
    return set;
  }
  std::vector<std::string_view> names;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.runs_here()) names.push_back(set.name);
  }
  fail("{} is \"{}\", which this CPU does not run; choose from {}",
       forced.empty() ? "NYBBLE_CPU_KERNEL" : "`kernel`", name, fmt::join(names, ", "));
}

}  // namespace nybble::cpu
