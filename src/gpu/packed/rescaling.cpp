#include "gpu/packed/rescaling.hpp"

#include <algorithm>

namespace nybble::gpu {
namespace {

template <class Element>
std::optional<Rescaling> for_exponent_scales(ExponentRange scales, NarrowType type) {
  const int least_element = 1 - Element::kBias - Element::kMantissaBits;
  const int least_narrow = 1 - type.bias - type.mantissa_bits;
  const int lift = type.gain<Element>() - scales.top;
  const int multiplier = type.top_multiplier<Element>();
  const bool exact = type.gain<Element>() + least_element - scales.span >= least_narrow &&
                     multiplier - scales.span > -type.bias;
  // Scaling the weights down must not push small products out of float32's range.
  if (!exact || (lift < 0 && scales.span > 64)) return {};
  const int byte_to_exponent = multiplier + type.bias - (scales.top + 127);
  return Rescaling{.scale_bias = both_halves(byte_to_exponent) << type.mantissa_bits,
                   .scale_floor = both_halves(greater(-byte_to_exponent, 0)),
                   .normalize = power_of_two(lesser(kTopByteExponent<Mxfp4> - scales.top, 126)),
                   .restore = power_of_two(-lift)};
}

template <class Element>
std::optional<Rescaling> for_scaled_sums(const QuantizedView& q, ExponentRange scales, NarrowType type) {
  // Sums are carried from one scale to the next by their ratio, which must stay far from overflow. Each
  // scale and its reciprocal must be normal numbers.
  const bool scale_changes = q.block_cols < q.cols;
  if (scale_changes && (scales.span > 40 || scales.top - scales.span == -127 || scales.top >= 126)) return {};
  return Rescaling{.restore = power_of_two(-type.gain<Element>())};
}

std::optional<Rescaling> for_code_book(ExponentRange scales, NarrowType type) {
  // In float16 the largest scale moves to 2^14. Moving down would round small weights more than float16 does.
  const int lift = type.is_bf16 ? 0 : 14 - scales.top;
  if (lift < 0 && scales.span > 20) return {};
  return Rescaling{.normalize = power_of_two(lift), .restore = power_of_two(-lift)};
}

std::optional<Rescaling> for_integers(ExponentRange scales, NarrowType type) {
  // The largest scale moves as near to the top of the type's range as a float32 factor can take it.
  const int normalize = lesser(type.bias - 1 - scales.top, 127);
  const int lift = normalize + integer_lift(type) + 1 - type.bias - type.mantissa_bits;
  // Moving down must neither make weights subnormal, nor push small products out of float32's range.
  const bool stay_normal = scales.top - scales.span + lift > -type.bias;
  if ((lift < 0 && !stay_normal) || (lift < -7 && scales.span > 64) || lift < -126) return {};
  return Rescaling{.normalize = power_of_two(normalize), .restore = power_of_two(-lift)};
}

/// In bfloat16. No element is under 2^-16 of its scale, and a decoder either keeps the scales as they are or
/// moves the largest to about 1.
bool may_decode_to_subnormals(ExponentRange scales) { return lesser(scales.top, 0) - scales.span < -100; }

}  // namespace

std::optional<Rescaling> rescaling_for(const QuantizedView& q, ExponentRange scales, NarrowType type,
                                       device::Target code) {
  return visit_format(q.format, [&]<class F>(F) -> std::optional<Rescaling> {
    if (!HasE4M3Scales<F> && type.is_bf16 && flushes_subnormals(code) && may_decode_to_subnormals(scales))
      return {};
    if constexpr (!F::facts().is_tiled)
      return {};
    else if constexpr (HasE4M3Scales<F>)
      // Their whole range fits either 16-bit type.
      return Rescaling{.normalize = power_of_two(std::clamp(kTopByteExponent<F> - scales.top, 0, 16)),
                       .restore = 128};
    else if constexpr (HasExponentScales<F>)
      return for_exponent_scales<typename F::Element>(scales, type);
    else if constexpr (F::facts().scales_sums)
      return for_scaled_sums<typename F::Element>(q, scales, type);
    else if constexpr (HasCodeBook<F>)
      return for_code_book(scales, type);
    else if constexpr (HasIntegerCodes<F>)
      return for_integers(scales, type);
    else
      static_assert(kIsHandled<F>);
  });
}

}  // namespace nybble::gpu
