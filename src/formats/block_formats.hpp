#pragma once

// Each format's facts and its arithmetic for one block. Encoders match one peer bit for bit, which fixes the
// order of operations. `absmax` is a maximum over magnitude_bits(), so it is not finite if any value is not;
// such a block gets a NaN scale and the codes of zero.

#include "formats/code_books.hpp"
#include "formats/elements.hpp"
#include "formats/facts.hpp"
#include "nybble/ops.hpp"

namespace nybble {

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
  static constexpr Blocking kBlocking = Blocking::kAlongRows;
  static constexpr int kBits = 4;
  static constexpr int kBlockSize = 16;

  static consteval FormatFacts facts() {
    return {.name = "nvfp4",
            .element = ElementKind::kE2M1,
            .code_bits = kBits,
            .code_dtype = DType::kUInt8,
            .blocking = kBlocking,
            .block_lengths = {kBlockSize, kBlockSize, kBlockSize},
            .scale = ScaleKind::kE4M3,
            .has_global_scale = true,
            .may_swizzle_scales = true,
            .may_search = true,
            .is_tiled = true,
            .exact_in_bfloat16 = true};
  }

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
template <class ElementType>
struct Mx {
  using Element = ElementType;
  using Scale = E8M0;
  static constexpr Blocking kBlocking = Blocking::kAlongRows;
  static constexpr int kBits = Element::kBits;
  static constexpr int kBlockSize = 32;

  static consteval FormatFacts facts_with(std::string_view name, ElementKind element, DType code_dtype) {
    return {.name = name,
            .element = element,
            .code_bits = kBits,
            .code_dtype = code_dtype,
            .blocking = kBlocking,
            .block_lengths = {kBlockSize, kBlockSize, kBlockSize},
            .scale = ScaleKind::kE8M0,
            .may_swizzle_scales = true,
            .may_search = true,
            .has_exponent_rules = true,
            .is_tiled = true,
            .exact_in_bfloat16 = true};
  }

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

struct Mxfp4 : Mx<E2M1> {
  static consteval FormatFacts facts() { return facts_with("mxfp4", ElementKind::kE2M1, DType::kUInt8); }
};

struct Mxfp8 : Mx<E4M3> {
  static consteval FormatFacts facts() { return facts_with("mxfp8", ElementKind::kE4M3, DType::kFloat8E4M3); }
};

struct Mxfp8E5M2 : Mx<E5M2> {
  static consteval FormatFacts facts() {
    return facts_with("mxfp8_e5m2", ElementKind::kE5M2, DType::kFloat8E5M2);
  }
};

/// value = code book entry * the block's largest magnitude. Encodes as bitsandbytes' PyTorch back end does.
/// Each such format has a `book()`, which is for the host: kernels take a copy as an argument.
template <int kCodeBits>
struct CodeBookFormat {
  static constexpr Blocking kBlocking = Blocking::kFlat;
  static constexpr int kBits = kCodeBits;
  static constexpr int kMinBlockSize = 32;
  static constexpr int kMaxBlockSize = 4096;
  static constexpr float kLeastDivisor = 1e-38F;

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

struct NibbleBookFormat : CodeBookFormat<4> {
  static constexpr int kBlockSize = 64;

  static consteval FormatFacts facts_with(std::string_view name) {
    return {.name = name,
            .element = ElementKind::kFixedBook,
            .code_bits = kBits,
            .code_dtype = DType::kUInt8,
            .high_nibble_first = true,
            .blocking = kBlocking,
            .block_lengths = {kMinBlockSize, kBlockSize, kMaxBlockSize},
            .scale = ScaleKind::kFloat32,
            .may_nest_scales = true,
            .may_search = true,
            .is_tiled = true};
  }
};

struct Nf4 : NibbleBookFormat {
  static consteval FormatFacts facts() { return facts_with("nf4"); }
  static constexpr const CodeBook<16>& book() { return kNf4Book; }
};

struct Fp4 : NibbleBookFormat {
  static consteval FormatFacts facts() { return facts_with("fp4"); }
  static constexpr const CodeBook<16>& book() { return kFp4Book; }
};

struct Dynamic8 : CodeBookFormat<8> {
  static constexpr int kBlockSize = kMaxBlockSize;

  static consteval FormatFacts facts() {
    return {.name = "dynamic8",
            .element = ElementKind::kStoredBook,
            .code_bits = kBits,
            .code_dtype = DType::kUInt8,
            .blocking = kBlocking,
            .block_lengths = {kMinBlockSize, kBlockSize, kMaxBlockSize},
            .scale = ScaleKind::kFloat32,
            .multiplies = false};
  }
  static constexpr const CodeBook<256>& book() { return kDynamic8Book; }
};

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

  /// The entry nearest to a scale at the top of float's range may lie beyond it. The book ascends.
  static constexpr uint32_t kept_finite(uint32_t nearest, const float* book, float nested_scale,
                                        float offset) {
    while (book[nearest] > 0 && !is_finite(decode(book[nearest], nested_scale, offset))) --nearest;
    return nearest;
  }
};

/// value = element * scale. Encodes as compressed-tensors does, which computes in the weight's own type.
struct Fp8 {
  using Element = E4M3;
  static constexpr Blocking kBlocking = Blocking::kRectangles;
  static constexpr int kBits = 8;

  static consteval FormatFacts facts() {
    return {.name = "fp8",
            .element = ElementKind::kE4M3,
            .code_bits = kBits,
            .code_dtype = DType::kFloat8E4M3,
            .blocking = kBlocking,
            .scale = ScaleKind::kFloating,
            .is_tiled = true,
            .scales_sums = true};
  }

  /// A block that is a whole matrix of several rows skips NaN and infinity in `absmax`, so that they spoil
  /// only their own elements.
  static constexpr float scale_for(float absmax, DType dtype) {
    if (!is_finite(absmax)) return kNan;
    const float scale = round_to(dtype, absmax / E4M3::kMax);
    return scale == 0 ? power_of_two(-mantissa_bits(dtype)) : scale;
  }

  static constexpr uint32_t encode(float x, float scale, DType dtype) {
    if (!is_finite(scale)) return 0;
    return is_finite(x) ? E4M3::saturate(round_to(dtype, x / scale) + 0.0F) : E4M3::kNanCode;
  }
};

/// value = (code - zero point) * scale. A zero point is stored as a code is. affine.hpp has the encoder.
template <int kCodeBits>
struct Integer {
  static constexpr Blocking kBlocking = Blocking::kRectangles;
  static constexpr int kBits = kCodeBits;
  static constexpr int kLeast = -(1 << (kBits - 1));
  static constexpr int kMost = -kLeast - 1;
  static constexpr int kGroupMultiple = 32;

  static consteval FormatFacts facts_with(std::string_view name, DType code_dtype, int usual_group) {
    return {.name = name,
            .element = ElementKind::kInteger,
            .code_bits = kBits,
            .code_dtype = code_dtype,
            .blocking = kBlocking,
            .block_lengths = {.least = kGroupMultiple, .usual = usual_group},
            .scale = ScaleKind::kFloating,
            .may_have_zero_points = true,
            .may_reorder_groups = true,
            .may_search = true,
            .is_tiled = true};
  }

  /// The signed integer that a code or a zero point stands for. Nibbles are stored plus 8.
  static constexpr int decode(uint32_t code) {
    return kBits == 4 ? static_cast<int>(code) + kLeast : static_cast<std::int8_t>(code);
  }
  static constexpr uint32_t encode(int integer) {
    return static_cast<uint32_t>(kBits == 4 ? integer - kLeast : integer & 0xFF);
  }
};

struct Int4 : Integer<4> {
  static consteval FormatFacts facts() { return facts_with("int4", DType::kUInt8, 128); }
};

struct Int8 : Integer<8> {
  static consteval FormatFacts facts() { return facts_with("int8", DType::kInt8, 0); }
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
      return visitor(Dynamic8{});
    case Format::kInt4:
      return visitor(Int4{});
    case Format::kInt8:
      break;
  }
  return visitor(Int8{});
}

/// The same, for a format that is known to be int4 or int8.
template <class Visitor>
constexpr decltype(auto) visit_integers(Format format, Visitor&& visitor) {
  return format == Format::kInt4 ? visitor(Int4{}) : visitor(Int8{});
}

inline constexpr int kFormatCount = static_cast<int>(Format::kInt8) + 1;

constexpr FormatFacts facts_of(Format format) {
  return visit_format(format, []<class F>(F) { return F::facts(); });
}

static_assert(facts_of(static_cast<Format>(kFormatCount)).name == Int8::facts().name,
              "kFormatCount leaves out a format that visit_format knows");

constexpr Blocking blocking_of(Format format) { return facts_of(format).blocking; }
constexpr int code_bits(Format format) { return facts_of(format).code_bits; }
constexpr bool has_integer_codes(Format format) { return facts_of(format).element == ElementKind::kInteger; }

template <class F>
concept HasExponentScales = F::facts().scale == ScaleKind::kE8M0;
template <class F>
concept HasE4M3Scales = F::facts().scale == ScaleKind::kE4M3;
template <class F>
concept HasCodeBook = F::facts().has_code_book();
template <class F>
concept HasMinifloatCodes = requires { F::Element::kMaxCode; };
template <class F>
concept HasIntegerCodes = F::facts().element == ElementKind::kInteger;

/// What each code of a 4-bit format stands for, before any zero point or scale.
template <class F>
constexpr std::array<float, 16> nibble_values() {
  std::array<float, 16> values{};
  for (uint32_t code = 0; code < 16; ++code) {
    if constexpr (HasCodeBook<F>)
      values[code] = F::book().values[code];
    else if constexpr (HasMinifloatCodes<F>)
      values[code] = F::Element::decode(code);
    else if constexpr (HasIntegerCodes<F>)
      values[code] = static_cast<float>(F::decode(code));
    else
      static_assert(kIsHandled<F>);
  }
  return values;
}

}  // namespace nybble
