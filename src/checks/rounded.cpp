#include "checks/rounded.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "formats/reference.hpp"

namespace nybble::checks {

Activations rounding_of(std::string_view kernel) {
  for (const Activations rounded : {Activations::kFp8, Activations::kInt8}) {
    if (kernel.find(text("_{}_", name_of(rounded))) != std::string_view::npos) return rounded;
  }
  return Activations::kExact;
}

float rounded_activation(float value, float most, Activations rounded) {
  if (!is_finite(most)) return kNan;
  if (most == 0) return 0;
  const float top = rounded == Activations::kFp8 ? E4M3::kMax : 127;
  const float scaled = value * (top / most);
  return (rounded == Activations::kFp8 ? E4M3::decode(E4M3::saturate(scaled)) : std::nearbyint(scaled)) *
         (most / top);
}

void round_token(std::span<float> token, Activations rounded) {
  uint32_t most = 0;
  for (const float value : token) most = greater(most, magnitude_bits(value));
  for (float& value : token) value = rounded_activation(value, float_of(most), rounded);
}

float entering_weight(const QuantizedView& w, int64_t row, int64_t col, Activations rounded) {
  const float exact = reference::value(w, row, col);
  if (rounded == Activations::kExact || w.format != Format::kNvfp4 || exact == 0) return exact;
  const float product = E2M1::decode(w.code<Nvfp4>(row * w.code_cols<Nvfp4>() + col)) *
                        w.scale<Nvfp4>(w.scale_index<Nvfp4>(row, col));
  int exponent = 0;
  const float fraction = std::frexp(product / 6, &exponent);
  return exact * (E4M3::decode(E4M3::saturate(fraction)) / fraction);
}

}  // namespace nybble::checks
