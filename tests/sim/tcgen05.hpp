#pragma once

// tcgen05 for one block, from each instruction's text and raw operands. It shares no code with the header
// that builds them, so a mistake in either shows. Whatever it does not model is a fault.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace nybble::sim {

struct MmaOperands {
  uint32_t d;
  uint64_t a;
  bool a_is_address;
  uint64_t b;
  uint32_t descriptor;
  bool accumulate;
  std::vector<uint64_t> extra;  ///< Addresses of scales, or masks.
  bool scales_d = false;
};

void execute(std::string_view name, uint32_t address = 0, uint64_t operand = 0);
void execute_mma(std::string_view name, const MmaOperands& operands);
/// ld or st.
void execute_transfer(std::string_view name, std::span<uint32_t> registers, uint32_t address, int split);

}  // namespace nybble::sim
