#pragma once

// The instructions that this processor has and this system lets a program use. Each answer is false on a
// processor of another architecture.

namespace nybble::os {

/// With FMA and F16C.
bool has_avx2();
/// Its F, BW, DQ and VL parts.
bool has_avx512();
/// With VBMI.
bool has_avx512_bf16();
/// Tiles of bfloat16. The first call asks the system for their registers.
bool has_amx();
/// The dot product of bytes.
bool has_neon_dot();
bool has_neon_bf16();

bool is_amd_processor();
bool is_apple_processor();

}  // namespace nybble::os
