#pragma once

// Rounding under scales that the caller has chosen. Under an encoder's own scales it gives that encoder's
// codes. Back ends make two passes over the bytes of codes: `spoil_scales`, then `round_byte`.
// The integer formats need none of this: their encoders take given scales.

#include "formats/quantized_view.hpp"
#include "formats/source.hpp"

namespace nybble {

template <class F>
struct Rounder {
  static constexpr int kCodesPerByte = 8 / F::kBits;

  /// A copy of the format's code book, if it has one, so that a kernel gets it as an argument.
  static constexpr auto copy_of_book() {
    if constexpr (HasCodeBook<F>)
      return F::book();
    else
      return nullptr;
  }

  Source x;
  QuantizedView q;
  decltype(copy_of_book()) book = copy_of_book();

  [[nodiscard]] constexpr int64_t bytes() const {
    return ceil_div(q.total_rows() * q.code_cols<F>(), kCodesPerByte);
  }

  /// As in the encoders, a block's scale becomes NaN if no code can stand for one of its values.
  constexpr void spoil_scales(int64_t byte) const {
    if (F::kBlocking == Blocking::kRectangles && q.block_is_matrix()) return;
    if (q.nested_scales != nullptr) return;  // Nesting has kept the encoder's NaNs.
    for_each_value(byte, [&](int /*place*/, int64_t row, int64_t col) {
      if (has_a_code(x.at(row, col), row)) return;
      if constexpr (F::facts().has_byte_scales())
        static_cast<uint8_t*>(q.scales)[q.scale_index<F>(row, col)] = F::Scale::kNanCode;
      else
        store_float(q.scales, q.scale_dtype, q.scale_index<F>(row, col), kNan);
    });
  }

  constexpr void round_byte(int64_t byte) const {
    uint32_t first = zero_code();
    uint32_t second = first;
    for_each_value(byte, [&](int place, int64_t row, int64_t col) {
      (place == 0 ? first : second) = code_of(row, col);
    });
    q.codes[byte] = static_cast<uint8_t>(kCodesPerByte == 1             ? first
                                         : F::facts().high_nibble_first ? first << 4 | second
                                                                        : first | second << 4);
  }

 private:
  [[nodiscard]] constexpr bool has_a_code(float value, int64_t row) const {
    const float global = q.global.at(row).value;
    return is_finite(value) && (value == 0 || (global > 0 && is_finite(global)));
  }

  /// Skips padding.
  template <class Visitor>
  constexpr void for_each_value(int64_t byte, Visitor visit) const {
    for (int place = 0; place < kCodesPerByte; ++place) {
      const int64_t index = byte * kCodesPerByte + place;
      const int64_t row = index / q.code_cols<F>();
      const int64_t col = index - row * q.code_cols<F>();
      if (row < q.total_rows() && col < q.cols) visit(place, row, col);
    }
  }

  [[nodiscard]] constexpr uint32_t zero_code() const {
    if constexpr (HasCodeBook<F>) return book.nearest(0);
    return 0;
  }

  [[nodiscard]] constexpr uint32_t code_of(int64_t row, int64_t col) const {
    const float value = x.at(row, col);
    const float step = q.step<F>(row, col);
    // A value that is not finite, and has not spoiled its scale, must stay NaN even under a scale of zero.
    if (!is_finite(step) || (step == 0 && is_finite(value))) return zero_code();
    if constexpr (HasCodeBook<F>) {
      const bool is_short = (q.scale_index<F>(row, col) + 1) * q.block_cols > q.numel();
      return book.nearest(F::normalize(step < 0 ? -value : value, float_of(magnitude_bits(step)), is_short));
    } else if constexpr (std::is_same_v<F, Fp8>) {
      return F::encode(value, step, x.dtype);
    } else {
      static_assert(HasMinifloatCodes<F>);
      return F::encode(value / step);
    }
  }
};

}  // namespace nybble
