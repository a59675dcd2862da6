#pragma once

// An OperandTile as tcgen05 sees it.

#include "gpu/linear/fp4/operands.hpp"
#include "nybble/device/tcgen05.hpp"

namespace nybble::gpu::blackwell {

namespace tcgen05 = experimental::tcgen05;

template <class F>
inline constexpr tcgen05::Mma kTileMma{
    .kind = HasExponentScales<F> ? tcgen05::Kind::kMxf4 : tcgen05::Kind::kMxf4Nvf4,
    .m = kLines,
    .n = kLines,
    .a = tcgen05::Type::kE2M1,
    .scale = HasExponentScales<F> ? tcgen05::Type::kUe8M0 : tcgen05::Type::kUe4M3,
    .block = F::kBlockSize};

/// As many as 227 KiB holds.
inline constexpr int kTcgen05Stages = 6;

using TileCodes = tcgen05::KMajorTile<kLines, kLineBytes>;

template <class F>
using TileScales = tcgen05::ScaleTile<kTileMma<F>, kLines, kLineCols>;

}  // namespace nybble::gpu::blackwell
