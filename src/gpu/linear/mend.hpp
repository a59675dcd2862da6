#pragma once

// The slow, exact way to an output that came out as infinity or NaN but may be finite. That happens in two
// cases: an activation is so large that a sum overflowed before its scales were applied, or a captured graph
// meets a new weight that its tensor cores cannot take. One thread then computes the output alone, in double.
//
// It is inlined once into each kernel, after the stores, and holds nothing that compiles to a call.

#include "gpu/linear/ending.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {

/// `F` need only be tiled as the weight's format is. Unless `kIsTiled`, it must be that format.
template <class F, bool kIsTiled = true>
class Mender {
 public:
  NYBBLE_DEVICE Mender(const Problem& p, const Work& work) : p_(p), work_(work) {}

  /// One output that this thread has stored. `token` counts from the item's first.
  NYBBLE_DEVICE void mend(int token, int row) const {
    const Rows& y = p_.ending.y;
    const int64_t index = (work_.first_token + token) * y.stride + row;
    if (p_.writes_parts() || !work_.multiplies || is_finite(load_float(y.data, y.dtype, index))) return;
    const RowTerms terms = RowTerms::of(p_, work_, row).for_token(p_, work_, token);
    if (!is_finite(terms.factor) || !is_finite(terms.bias) || !may_be_finite(token)) return;
    double sum = 0;
    NYBBLE_NO_UNROLL
    for (int64_t col = 0; col < p_.w.quantized.cols; ++col) sum += weight(row, col) * activation(token, col);
    store_output(y, index, static_cast<float>(sum * terms.factor + terms.bias));
  }

  /// What a PairEnding reported of `row` and the next.
  NYBBLE_DEVICE void mend_units(SpoiledUnits units, int row) const {
    NYBBLE_NO_UNROLL
    for (int i = 0; units != 0; ++i) {
      const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
      if (units % 2 == 1 && token < work_.tokens && row + i / 2 % 2 < p_.w.quantized.rows)
        mend(token, row + i / 2 % 2);
      if (i % 4 == 3) units /= 2;
    }
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE float activation(int token, int64_t col) const {
    const Rows& x = p_.x.values;
    return load_float(x.data, x.dtype, (work_.first_token + token) * x.stride + col);
  }

  /// Rules out the usual causes, such as NaN among the activations, at little cost.
  [[nodiscard]] NYBBLE_DEVICE bool may_be_finite(int token) const {
    constexpr float kLeastToOverflow = 0x1p32F;
    const bool is_misread = p_.rescaling != nullptr && !is_finite(p_.rescaling->restore);
    if (!is_misread && p_.x.values.dtype == DType::kFloat16) return false;
    uint32_t most = 0;
    NYBBLE_NO_UNROLL
    for (int64_t col = 0; col < p_.w.quantized.cols && most < kInfinityBits; ++col)
      most = greater(most, magnitude_bits(activation(token, col)));
    return most < kInfinityBits &&
           (is_misread || p_.x.scale.data != nullptr || most >= bits_of(kLeastToOverflow));
  }

  [[nodiscard]] NYBBLE_DEVICE double element(uint32_t code) const {
    if constexpr (F::kBits == 4)
      return p_.nibble_values[code];
    else if constexpr (std::is_same_v<F, Mxfp8>)  // It shares its kernels with E5M2's format.
      return facts_of(p_.w.quantized.format).element == ElementKind::kE5M2 ? E5M2::decode(code)
                                                                           : E4M3::decode(code);
    else if constexpr (HasIntegerCodes<F>)
      return F::decode(code);
    else
      return F::Element::decode(code);
  }

  /// Without the global scale.
  [[nodiscard]] NYBBLE_DEVICE double weight(int row, int64_t col) const {
    const QuantizedView& q = p_.w.quantized;
    if constexpr (F::facts().is_tiled) {
      if (kIsTiled || p_.w.tiles != nullptr) return tiled_weight(row, static_cast<int>(col));
    }
    const int64_t in_all = work_.matrix * q.rows + row;
    const int64_t block = q.scale_index<F>(in_all, col);
    return (element(q.code<F>(in_all * q.code_cols<F>() + col)) - q.zero<F>(block)) * q.scale<F>(block);
  }

  [[nodiscard]] NYBBLE_DEVICE double tiled_weight(int row, int col) const {
    const QuantizedView& q = p_.w.quantized;
    const TileIndex tile{work_.matrix, row / kPanelRows, col / kTileCols};
    const double value =
        element(load_code<F>(p_.w.tiles + tile.code_offset(p_.layout), row % kPanelRows, col % kTileCols));
    const int64_t index = narrow_scale_index(q, work_.matrix, row, col);
    if constexpr (F::facts().scales_sums) {
      return value * q.scale<F>(index);
    } else {
      const int step = col % kTileCols / 16;
      const int64_t offset = tile.scale_offset(p_.layout, row % kPanelRows, step);
      return (value - tile.zero<F>(p_.w, p_.layout, row % kPanelRows, step)) *
             load_tiled_scale<F>(q, p_.w.tiles + offset, index);
    }
  }

  const Problem& p_;
  const Work& work_;
};

/// For a thread that ends every `step`-th token of one row: stores each `sum_of(token)`, then mends if it
/// must.
template <class F, bool kIsTiled = true, class SumOf>
NYBBLE_DEVICE void finish_tokens(const Problem& p, const Work& work, int part, int row, RowTerms terms,
                                 int first, int step, SumOf&& sum_of) {
  bool are_finite = true;
  NYBBLE_NO_UNROLL
  for (int token = first; token < work.tokens; token += step)
    are_finite &= store_one(p, work, part, token, row, sum_of(token), terms);
  if (are_finite) return;
  NYBBLE_NO_UNROLL
  for (int token = first; token < work.tokens; token += step) Mender<F, kIsTiled>(p, work).mend(token, row);
}

}  // namespace nybble::gpu
