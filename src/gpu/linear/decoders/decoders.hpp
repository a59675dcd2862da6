#pragma once

// Every Decoder.

#include "gpu/linear/decoders/byte_scaled.hpp"  // IWYU pragma: export
#include "gpu/linear/decoders/code_book.hpp"    // IWYU pragma: export
#include "gpu/linear/decoders/fp8.hpp"          // IWYU pragma: export
#include "gpu/linear/decoders/integer.hpp"      // IWYU pragma: export

namespace nybble::gpu {

/// Shared memory that a Decoding needs for its tables.
template <Decoding kDecoding>
inline constexpr int kTableBytes = Decoder<kDecoding, BFloat16>::kTableBytes;

}  // namespace nybble::gpu
