#pragma once

// Each format's facts and its arithmetic for one block. Encoders match one peer bit for bit, which fixes the
// order of operations. `absmax` is a maximum over magnitude_bits(), so it is not finite if any value is not;
// such a block gets a NaN scale and the codes of zero.

#include <string_view>

#include "formats/code_books.hpp"
#include "formats/elements.hpp"
#include "nybble/ops.hpp"

namespace nybble {

/// Where a format's blocks lie, and so how its codes and scales are indexed.
enum class Blocking : uint8_t {
  kAlongRows,   ///< A fixed length within a row, which is padded to whole blocks. Low nibble first.
  kFlat,        ///< Over the flattened tensor; the last block may be short. High nibble first.
  kRectangles,  ///< Rows by columns of each matrix; blocks at the edges may be short.
};

/// One global scale, in either convention. The stored number is never inverted, since that would round it.
struct Global {
  float value = 1;
  bool divides = false;

  [[nodiscard]] constexpr float apply(float x) const { return divides ? x / value : x * value; }
};

/// value = element * (block scale * global scale). Encodes as NVIDIA Model Optimizer does.
struct Nvfp4 {
  using Element = E2M1;
  using Scale = E4M3;
  static constexpr Format kFormat = Format::kNvfp4;
  static constexpr Blocking kBlocking = Blocking::kAlongRows;
  static constexpr int kBits = 4;
  static constexpr int kBlockSize = 16;

  /// From the tensor's largest finite magnitude. The floor keeps every block's step above zero.
  static constexpr float global_for(float absmax, bool divides) {
    constexpr float kRange = E2M1::kMax * E4M3::kMax;
    if (absmax == 0) return 1;
    return divides ? lesser(kRange / absmax, power_of_two(126))
                   : greater(absmax / kRange, power_of_two(-126));
  }

  static constexpr uint32_t scale_for(float absmax, Global global) {
    constexpr uint32_t kOne = 0x38;
    if (absmax == 0) return kOne;
    if (!is_finite(absmax) || !(global.value > 0) || !is_finite(global.value)) return E4M3::kNanCode;
    const float ideal =
        global.divides ? global.value * (absmax / E2M1::kMax) : absmax / (E2M1::kMax * global.value);
    return ideal == 0 ? kOne : greater(E4M3::saturate(ideal), 1U);
  }

  /// What one unit of an element is worth.
  static constexpr float step(uint32_t scale, Global global) { return global.apply(E4M3::decode(scale)); }

  /// From x / step. Adding zero turns -0 into +0.
  static constexpr uint32_t encode(float quotient) { return E2M1::saturate(quotient + 0.0F); }
};

/// OCP microscaling: value = element * 2^(scale - 127). Encodes as torchao does.
template <class ElementType, Format kName>
struct Mx {
  using Element = ElementType;
  using Scale = E8M0;
  static constexpr Format kFormat = kName;
  static constexpr Blocking kBlocking = Blocking::kAlongRows;
  static constexpr int kBits = Element::kBits;
  static constexpr int kBlockSize = 32;

  static constexpr uint32_t scale_for(float absmax, ScaleRule rule) {
    constexpr uint32_t kMantissa = (1U << 23) - 1;
    if (!is_finite(absmax)) return E8M0::kNanCode;
    if (rule == ScaleRule::kRceil) {
      const uint32_t ideal = bits_of(absmax * (1 / Element::kMax));
      return ideal <= bits_of(E8M0::decode(0)) ? 0 : (ideal + kMantissa) >> 23;
    }
    const uint32_t carry = rule == ScaleRule::kCeil   ? kMantissa
                           : rule == ScaleRule::kEven ? 1U << (22 - Element::kMantissaBits)
                                                      : 0;
    constexpr uint32_t kTop = Element::kMaxExponent;
    return greater((bits_of(absmax) + carry) >> 23, kTop) - kTop;
  }

  /// The exact reciprocal of a finite scale.
  static constexpr float inverse(uint32_t scale) { return E8M0::decode(254 - scale); }

  /// From x * inverse.
  static constexpr uint32_t encode(float quotient) { return Element::saturate(quotient); }
};

using Mxfp4 = Mx<E2M1, Format::kMxfp4>;
using Mxfp8 = Mx<E4M3, Format::kMxfp8>;
using Mxfp8E5M2 = Mx<E5M2, Format::kMxfp8E5M2>;

/// value = code book entry * the block's largest magnitude. Encodes as bitsandbytes' PyTorch back end does.
template <Format kName, int kCodeBits, int kDefaultBlockSize>
struct CodeBookFormat {
  static constexpr Format kFormat = kName;
  static constexpr Blocking kBlocking = Blocking::kFlat;
  static constexpr int kBits = kCodeBits;
  static constexpr int kBlockSize = kDefaultBlockSize;
  static constexpr int kMinBlockSize = 32;
  static constexpr int kMaxBlockSize = 4096;
  static constexpr float kLeastDivisor = 1e-38F;

  /// For the host. Kernels take a copy as an argument.
  static constexpr const CodeBook<1 << kBits>& book() {
    if constexpr (kName == Format::kNf4)
      return kNf4Book;
    else if constexpr (kName == Format::kFp4)
      return kFp4Book;
    else
      return kDynamic8Book;
  }

  static constexpr float scale_for(float absmax, bool is_short) {
    if (!is_finite(absmax)) return kNan;
    return is_short ? greater(absmax, kLeastDivisor) : absmax;
  }

  static constexpr float inverse(float scale) { return 1 / greater(scale, kLeastDivisor); }

  /// What to look up in the code book. A short last block divides where the others multiply.
  static constexpr float normalize(float x, float scale, bool is_short) {
    return is_short ? x / scale : x * inverse(scale);
  }
};

using Nf4 = CodeBookFormat<Format::kNf4, 4, 64>;
using Fp4 = CodeBookFormat<Format::kFp4, 4, 64>;
using Dynamic8 = CodeBookFormat<Format::kDynamic8, 8, 4096>;

/// Double quantization: block scales, less their mean, are stored as dynamic8.
struct NestedScales {
  static constexpr int kBlockSize = 256;
  /// dynamic8 has no NaN. If a scale needs one, the tensor's own code book gives up its entry for -5.5e-7,
  /// and scales that would have used that entry take the next, which is zero.
  static constexpr uint32_t kNanCode = 126;

  static constexpr uint32_t encode(uint32_t nearest, float scale, bool book_has_nan) {
    if (!is_finite(scale)) return kNanCode;
    return book_has_nan && nearest == kNanCode ? kNanCode + 1 : nearest;
  }

  static constexpr float decode(float entry, float nested_scale, float offset) {
    return entry * nested_scale + offset;
  }
};

/// value = element * scale. Encodes as compressed-tensors does, which computes in the weight's own type.
struct Fp8 {
  using Element = E4M3;
  static constexpr Format kFormat = Format::kFp8;
  static constexpr Blocking kBlocking = Blocking::kRectangles;
  static constexpr int kBits = 8;

  /// A block that is a whole matrix of several rows skips NaN and infinity in `absmax`, so that they spoil
  /// only their own elements.
  static constexpr float scale_for(float absmax, DType dtype) {
    if (!is_finite(absmax)) return kNan;
    const float scale = round_to(dtype, absmax / E4M3::kMax);
    const int precision = dtype == DType::kFloat32 ? 23 : dtype == DType::kFloat16 ? 10 : 7;
    return scale == 0 ? power_of_two(-precision) : scale;
  }

  static constexpr uint32_t encode(float x, float scale, DType dtype) {
    if (!is_finite(scale)) return 0;
    return is_finite(x) ? E4M3::saturate(round_to(dtype, x / scale) + 0.0F) : E4M3::kNanCode;
  }
};

/// Calls `visitor` with an object of the format's traits type.
template <class Visitor>
constexpr decltype(auto) visit_format(Format format, Visitor&& visitor) {
  switch (format) {
    case Format::kNvfp4:
      return visitor(Nvfp4{});
    case Format::kMxfp4:
      return visitor(Mxfp4{});
    case Format::kMxfp8:
      return visitor(Mxfp8{});
    case Format::kMxfp8E5M2:
      return visitor(Mxfp8E5M2{});
    case Format::kNf4:
      return visitor(Nf4{});
    case Format::kFp4:
      return visitor(Fp4{});
    case Format::kFp8:
      return visitor(Fp8{});
    case Format::kDynamic8:
      break;
  }
  return visitor(Dynamic8{});
}

template <class F>
concept MxFormat = std::is_same_v<typename F::Scale, E8M0>;

constexpr Blocking blocking_of(Format format) {
  return visit_format(format, [](auto traits) { return decltype(traits)::kBlocking; });
}

constexpr int code_bits(Format format) {
  return visit_format(format, [](auto traits) { return decltype(traits)::kBits; });
}

constexpr bool is_mx(Format format) {
  return visit_format(format, [](auto traits) { return MxFormat<decltype(traits)>; });
}

}  // namespace nybble
