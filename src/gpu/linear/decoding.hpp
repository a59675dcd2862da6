#pragma once

// Formats whose bits decode alike share their tensor-core kernels. Each Decoding has a Decoder in decoders/,
// and a translation unit of each kernel file: sources.cmake lists them for that.

#include <optional>
#include <utility>

#include "gpu/runtime.hpp"

namespace nybble::gpu {

enum class Decoding : uint8_t { kNvfp4, kMxfp4, kMxfp8, kFp8, kCodeBook, kInt4, kAsymmetricInt4, kInt8 };
inline constexpr int kDecodingCount = static_cast<int>(Decoding::kInt8) + 1;

/// The Decoding whose kernels multiply this one's weights by 8-bit activations, if any do.
template <Decoding kDecoding>
inline constexpr std::optional<Decoding> kByteDecoding =
    kDecoding == Decoding::kMxfp8 || kDecoding == Decoding::kCodeBook ? std::nullopt
    : kDecoding == Decoding::kAsymmetricInt4                          ? std::optional(Decoding::kInt4)
                                                                      : std::optional(kDecoding);

/// Nothing for a format that is not tiled.
constexpr std::optional<Decoding> decoding_of(const QuantizedView& q) {
  return visit_format(q.format, [&]<class F>(F) -> std::optional<Decoding> {
    if constexpr (!F::facts().is_tiled)
      return {};
    else if constexpr (std::is_same_v<F, Nvfp4>)
      return Decoding::kNvfp4;
    else if constexpr (std::is_same_v<F, Mxfp4>)
      return Decoding::kMxfp4;
    else if constexpr (std::is_same_v<F, Mxfp8> || std::is_same_v<F, Mxfp8E5M2>)
      return Decoding::kMxfp8;
    else if constexpr (std::is_same_v<F, Fp8>)
      return Decoding::kFp8;
    else if constexpr (std::is_base_of_v<NibbleBookFormat, F>)
      return Decoding::kCodeBook;
    else if constexpr (std::is_same_v<F, Int4>)
      return q.has_zero_points ? Decoding::kAsymmetricInt4 : Decoding::kInt4;
    else if constexpr (std::is_same_v<F, Int8>)
      return Decoding::kInt8;
    else
      static_assert(kIsHandled<F>);
  });
}

/// The results of `make.operator()<kDecoding>()`, indexed by Decoding.
template <class Make>
auto for_each_decoding(Make make) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{make.template operator()<static_cast<Decoding>(kIndex)>()...};
  }(std::make_integer_sequence<int, kDecodingCount>());
}

}  // namespace nybble::gpu
