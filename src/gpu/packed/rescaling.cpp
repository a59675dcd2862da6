// Tensor cores take a weight as 16-bit numbers. An element's bits, moved into such a number's fields, are
// worth the element times a small power of two; one multiply by a rescaled block scale then gives the weight
// times 1 / restore. This file finds those powers, and says when no choice of them is exact.

#include "gpu/linear/problem.hpp"

namespace nybble::gpu {
namespace {

struct Target {
  bool is_bf16;
  int mantissa_bits = is_bf16 ? 7 : 10;
  int bias = is_bf16 ? 127 : 15;  ///< Also the greatest exponent.

  [[nodiscard]] int least_exponent() const { return 1 - bias - mantissa_bits; }
};

constexpr uint32_t both_halves(int value) { return static_cast<uint32_t>(value) * 0x10001U; }

/// The exponent of the largest multiplier: all that fits, short of taking an element past float16's range.
template <class Element>
int top_multiplier(Target target) {
  return lesser(target.bias, target.bias - Element::kBias + 15 - Element::kMaxExponent);
}

/// Under the largest multiplier, a decoded element is worth 2^gain of itself.
template <class Element>
int gain(Target target) {
  return top_multiplier<Element>(target) - (target.bias - Element::kBias);
}

template <class Element>
DecodeConstants for_element(Decoding decoding, Target target) {
  const int shift = target.mantissa_bits - Element::kMantissaBits;
  return {.decoding = decoding,
          .element_multiplier = 1U << shift,
          .element_mask = both_halves(0x8000 | 0x7F << shift)};
}

template <class F>
std::optional<DecodeConstants> for_mx(ExponentRange tiling, Target target) {
  using Element = typename F::Element;
  const int least_element = 1 - Element::kBias - Element::kMantissaBits;
  const int lift = gain<Element>(target) - tiling.top_exponent;
  const int multiplier = top_multiplier<Element>(target);
  const bool exact =
      gain<Element>(target) + least_element - tiling.exponent_span >= target.least_exponent() &&
      multiplier - tiling.exponent_span > -target.bias;
  // Scaling the weights down must not push small products out of float32's range.
  if (!exact || (lift < 0 && tiling.exponent_span > 64)) return {};

  DecodeConstants constants =
      for_element<Element>(F::kBits == 4 ? Decoding::kMxfp4 : Decoding::kMxfp8, target);
  const int byte_to_exponent = multiplier + target.bias - (tiling.top_exponent + 127);
  constants.restore = power_of_two(-lift);
  constants.scale_bias = both_halves(byte_to_exponent) << target.mantissa_bits;
  constants.scale_floor = both_halves(greater(-byte_to_exponent, 0));
  return constants;
}

std::optional<DecodeConstants> for_fp8(const PackedView& w, Target target) {
  const bool scale_changes = w.quantized.block_cols < w.quantized.cols;
  const int span = w.tiling.exponent_span;
  // Sums are carried from one scale to the next by their ratio, which must stay far from overflow.
  if (scale_changes && (span > 40 || w.tiling.top_exponent - span == -127)) return {};
  DecodeConstants constants = for_element<E4M3>(Decoding::kFp8, target);
  constants.restore = power_of_two(-gain<E4M3>(target));
  constants.scale_bias = both_halves(top_multiplier<E4M3>(target) + target.bias) << target.mantissa_bits;
  constants.sum_shift = scale_changes ? floor_log2(w.quantized.block_cols / kTileCols) : 30;
  return constants;
}

std::optional<DecodeConstants> for_code_book(const CodeBook<16>& book, ExponentRange tiling, Target target) {
  // In float16 the largest scale moves to 2^14. Moving down would round small weights more than float16 does.
  const int lift = target.is_bf16 ? 0 : 14 - tiling.top_exponent;
  if (lift < 0 && tiling.exponent_span > 20) return {};
  DecodeConstants constants{
      .decoding = Decoding::kCodeBook, .restore = power_of_two(-lift), .normalize = power_of_two(lift)};
  for (int code = 0; code < 16; ++code) {
    store_float(constants.book.data(), target.is_bf16 ? DType::kBFloat16 : DType::kFloat16, code,
                book.values[code]);
  }
  return constants;
}

/// In bfloat16. No element is under 2^-16 of its scale, and a decoder either keeps the scales as they are or
/// moves the largest to about 1.
bool may_decode_to_subnormals(ExponentRange tiling) {
  return lesser(tiling.top_exponent, 0) - tiling.exponent_span < -100;
}

}  // namespace

std::optional<DecodeConstants> decode_constants(const PackedView& w, DType activations, device::Target code) {
  if (w.tiles == nullptr || activations == DType::kFloat32) return {};
  const Target target{activations == DType::kBFloat16};
  if (target.is_bf16 && flushes_subnormals(code) && may_decode_to_subnormals(w.tiling)) return {};
  return visit_format(w.quantized.format, [&]<class F>(F) -> std::optional<DecodeConstants> {
    if constexpr (F::kFormat == Format::kNvfp4)
      return DecodeConstants{.decoding = Decoding::kNvfp4, .restore = 128};
    else if constexpr (HasExponentScales<F>)
      return for_mx<F>(w.tiling, target);
    else if constexpr (F::kFormat == Format::kFp8)
      return for_fp8(w, target);
    else if constexpr (F::kBits == 4)
      return for_code_book(F::book(), w.tiling, target);
    else
      return {};
  });
}

}  // namespace nybble::gpu
