#pragma once

#include "cpu/kernels.hpp"
#include "cpu/simd/simd.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

// As in Codec.
void load_floats(const void* from, DType dtype, int64_t count, float* to);
void store_floats(const float* from, int64_t count, void* to, DType dtype);
void decode(const QuantizedView& q, Run run, float* to);

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
