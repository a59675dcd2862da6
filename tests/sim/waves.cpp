#include "sim/waves.hpp"

namespace nybble::sim {

uint64_t exchange(uint64_t value, int lane) {
  struct Operands {
    uint64_t value;
    int source;
    uint64_t result;
  } mine{value, lane};
  together(&mine, [](Lanes lanes) {
    for (void* lane_operands : lanes) {
      auto& operands = *static_cast<Operands*>(lane_operands);
      operands.result = of<Operands>(lanes, operands.source).value;
    }
  });
  return mine.result;
}

uint64_t ballot(bool vote) {
  uint64_t mine = vote ? uint64_t{1} << current->lane : 0;
  together(&mine, [](Lanes lanes) {
    uint64_t all = 0;
    for (void* lane : lanes) all |= *static_cast<uint64_t*>(lane);
    for (void* lane : lanes) *static_cast<uint64_t*>(lane) = all;
  });
  return mine;
}

const float* values_of(DType dtype) {
  const auto tabulate = [](auto decode) {
    std::vector<float> table(65536);
    for (uint32_t bits = 0; bits < table.size(); ++bits) table[bits] = decode(bits);
    return table;
  };
  static const std::vector<float> bfloat16 = tabulate(BFloat16::decode);
  static const std::vector<float> float16 = tabulate(Float16::decode);
  return (dtype == DType::kBFloat16 ? bfloat16 : float16).data();
}

}  // namespace nybble::sim
