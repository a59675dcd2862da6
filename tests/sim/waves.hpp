#pragma once

// What the simulated instructions of both vendors are made of.

#include <type_traits>

#include "formats/elements.hpp"
#include "sim/machine.hpp"

namespace nybble::sim {

using Lanes = std::span<void* const>;

template <class Operands>
Operands& of(Lanes lanes, int lane) {
  if (lane < 0 || lane >= std::ssize(lanes)) fault("a lane that the wave does not have");
  return *static_cast<Operands*>(lanes[lane]);
}

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, BFloat16> ? DType::kBFloat16 : DType::kFloat16;

/// Refuses a grid that the simulated GPU would, and otherwise runs it.
void launch(const gpu::Grid& grid, int most_threads, const gpu::Stream& stream,
            const std::function<void()>& body);

uint64_t exchange(uint64_t value, int lane);
uint64_t ballot(bool vote);

/// The value of every 16-bit pattern.
const float* values_of(DType dtype);

inline uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xFF) * (b >> shift & 0xFF);
  return sum;
}

}  // namespace nybble::sim
