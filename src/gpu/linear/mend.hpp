#pragma once

// The slow, exact way to an output that came out as infinity or NaN but may be finite. That happens in two
// cases: an activation is so large that a sum overflowed before its scales were applied, or a captured graph
// meets a new weight that its tensor cores cannot take. One thread then computes the output alone, in double.
//
// It is inlined once into each kernel, after the stores, and holds nothing that compiles to a call.

#include "gpu/linear/ending.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {

/// A row of activations, and the matrix that it meets. An output has one, or one for each of a token's
/// experts.
struct Visit {
  bool exists;
  int matrix;
  const void* x;
  float x_scale = 1;  ///< If tokens have scales of their own.
  float weight = 1;   ///< The router's.

  /// `token` counts from the item's first.
  static NYBBLE_DEVICE Visit of(const Problem& p, const Work& work, int token) {
    const int bytes = p.x.values.dtype == DType::kFloat32 ? 4 : 2;
    return {work.multiplies && !p.writes_parts, work.matrix, p.row_of_token(work.first_token + token, bytes),
            RowTerms{1, 0}.for_token(p, work, token).factor};
  }
};

/// One row of a weight. `F` need only be tiled as the weight's format is. Unless `kIsTiled`, it must be that
/// format.
template <class F, bool kIsTiled = true>
class ExactRow {
 public:
  NYBBLE_DEVICE ExactRow(const Problem& p, const Piece& piece, int row) : p_(p), piece_(piece), row_(row) {}

  /// Rules out the usual causes, such as NaN among the activations, at little cost.
  [[nodiscard]] NYBBLE_DEVICE bool may_have_failed(const Visit& visit) const {
    constexpr float kLeastToOverflow = 0x1p32F;
    const bool is_misread = piece_.rescaling != nullptr && !is_finite(piece_.rescaling->restore);
    if (!is_misread && p_.x.values.dtype == DType::kFloat16) return false;
    uint32_t most = 0;
    NYBBLE_NO_UNROLL
    for (int64_t col = 0; col < p_.w.quantized.cols && most < kInfinityBits; ++col)
      most = greater(most, magnitude_bits(activation(visit, col)));
    return most < kInfinityBits &&
           (is_misread || p_.x.scale.data != nullptr || most >= bits_of(kLeastToOverflow));
  }

  [[nodiscard]] NYBBLE_DEVICE float times(const Visit& visit) const {
    const RowTerms terms = RowTerms::of(p_, piece_, {.matrix = visit.matrix}, row_);
    const float factor = terms.factor * visit.x_scale;
    if (!is_finite(factor) || !is_finite(terms.bias)) return kNan;
    double sum = 0;
    NYBBLE_NO_UNROLL
    for (int64_t col = 0; col < p_.w.quantized.cols; ++col)
      sum += weight(visit.matrix, col) * activation(visit, col);
    return static_cast<float>((sum * factor + terms.bias) * visit.weight);
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE float activation(const Visit& visit, int64_t col) const {
    return load_float(visit.x, p_.x.values.dtype, col);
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
  [[nodiscard]] NYBBLE_DEVICE double weight(int matrix, int64_t col) const {
    const QuantizedView& q = piece_.w.quantized;
    if constexpr (F::facts().is_tiled) {
      if (kIsTiled || piece_.w.tiles != nullptr) return tiled_weight(matrix, static_cast<int>(col));
    }
    const int64_t in_all = matrix * q.rows + row_;
    const int64_t block = q.scale_index<F>(in_all, col);
    return (element(q.code<F>(in_all * q.code_cols<F>() + col)) - q.zero<F>(block)) * q.scale<F>(block);
  }

  [[nodiscard]] NYBBLE_DEVICE double tiled_weight(int matrix, int col) const {
    const PackedView& w = piece_.w;
    const TileLayout& layout = piece_.layout;
    const TileIndex tile{matrix, row_ / kPanelRows, col / kTileCols};
    const int row = row_ % kPanelRows;
    const double value = element(load_code<F>(w.tiles + tile.code_offset(layout), row, col % kTileCols));
    const int64_t index = narrow_scale_index(w.quantized, matrix, row_, col);
    if constexpr (F::facts().scales_sums) {
      return value * w.quantized.scale<F>(index);
    } else {
      const int step = col % kTileCols / 16;
      return (value - tile.zero<F>(w, layout, row, step)) *
             load_tiled_scale<F>(w.quantized, w.tiles + tile.scale_offset(layout, row, step), index);
    }
  }

  const Problem& p_;
  const Piece& piece_;
  int row_;
};

/// Mends an output that this thread has stored, if it must. The output is `combine` of the values of `sides`
/// rows, one or two, and each of those is added up over `visits`.
template <class RowOf, class VisitOf, class Combine>
NYBBLE_DEVICE void mend_output(const Problem& p, const Rows& y, int64_t y_row, int col, int sides,
                               RowOf&& row_of, int visits, VisitOf&& visit_of, Combine&& combine) {
  if (is_finite(value_at(y, y_row, col))) return;
  if (p.residual.data != nullptr && !is_finite(value_at(p.residual, y_row, col))) return;
  bool may_help = false;
  NYBBLE_NO_UNROLL
  for (int i = 0; i < visits * sides && !may_help; ++i) {
    const Visit visit = visit_of(i >> (sides - 1));
    may_help = visit.exists && row_of(i & (sides - 1)).may_have_failed(visit);
  }
  if (!may_help) return;
  float first = 0;
  float second = 0;
  NYBBLE_NO_UNROLL
  for (int i = 0; i < visits * sides; ++i) {
    const int side = i & (sides - 1);
    const Visit visit = visit_of(i >> (sides - 1));
    const float value = visit.exists ? row_of(side).times(visit) : 0;
    first += side == 0 ? value : 0;
    second += side == 0 ? 0 : value;
  }
  complete(p, y, y_row, col, combine(first, second));
}

/// For a kernel with one weight and no gate. `token` counts from the item's first.
template <class F, bool kIsTiled = true>
NYBBLE_DEVICE void mend(const Problem& p, const Work& work, int token, int row) {
  mend_output(
      p, p.ending.y, output_row(p, work, token), row, 1,
      [&](int) { return ExactRow<F, kIsTiled>(p, p, row); }, 1,
      [&](int) { return Visit::of(p, work, token); }, [](float value, float) { return value; });
}

/// Calls `body(token, side)` for each sum that a thread holds of the units, in mma order.
template <class Body>
NYBBLE_DEVICE void for_each_spoiled(SpoiledUnits units, const Work& work, Body&& body) {
  NYBBLE_NO_UNROLL
  for (int i = 0; units != 0; ++i) {
    const int token = i / 4 * 8 + lane_index() % 4 * 2 + i % 2;
    if (units % 2 == 1 && token < work.tokens) body(token, i / 2 % 2);
    if (i % 4 == 3) units /= 2;
  }
}

/// For a thread that ends every `step`-th token of one row: stores each `sum_of(token)`, then mends if it
/// must.
template <class F, bool kIsTiled = true, class SumOf>
NYBBLE_DEVICE void finish_tokens(const Problem& p, const Work& work, int part, int row, RowTerms terms,
                                 int first, int step, SumOf&& sum_of) {
  bool are_finite = true;
  NYBBLE_NO_UNROLL
  for (int token = first; token < work.tokens; token += step)
    are_finite &= store_one(p, p, work, part, token, row, sum_of(token), terms);
  if (are_finite || p.writes_parts) return;
  NYBBLE_NO_UNROLL
  for (int token = first; token < work.tokens; token += step) mend<F, kIsTiled>(p, work, token, row);
}

}  // namespace nybble::gpu
