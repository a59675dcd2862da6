#pragma once

// Blackwell's tensor cores and tensor memory, typed. The assembler accepts any bits as a descriptor, so here
// a multiply is a compile-time value, which is checked once and gives both the instruction and its
// descriptor.
//
//   constexpr Mma kNvfp4{.kind = Kind::kMxf4Nvf4, .m = 128, .n = 256, .a = Type::kE2M1,
//                        .scale = Type::kUe4M3, .block = 16};
//   mma<kNvfp4>(sums, A::descriptor(a, step), B::descriptor(b, step), a_scales, b_scales, step > 0);
//
// It needs nvcc 12.8 or later and no library. No Blackwell GPU has run it, so it is in nybble::experimental.

#include "nybble/device/tcgen05/allocation.hpp"    // IWYU pragma: export
#include "nybble/device/tcgen05/descriptors.hpp"   // IWYU pragma: export
#include "nybble/device/tcgen05/instructions.hpp"  // IWYU pragma: export
#include "nybble/device/tcgen05/layouts.hpp"       // IWYU pragma: export
#include "nybble/device/tcgen05/mma.hpp"           // IWYU pragma: export
