#pragma once

// The slow, exact way to an output that came out as infinity or NaN but may be finite. That happens in two
// cases: an activation is so large that a sum overflowed before its scales were applied, or a captured graph
// meets a new weight that its kernels are not ready for. One thread then computes the output alone, in
// double.
//
// It is inlined once into each kernel, after the stores, and holds nothing that compiles to a call.

#include "formats/float64.hpp"
#include "gpu/linear/ending.hpp"
#include "gpu/linear/rounding.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {

/// A row of activations, and the matrix that it meets. An output has one, or one for each of a token's
/// experts.
struct Visit {
  bool exists;
  int matrix;
  const void* x;
  float x_scale = 1;                          ///< If tokens have scales of their own.
  float weight = 1;                           ///< The router's.
  Activations rounded = Activations::kExact;  ///< What `x` holds.
  const float* mantissas = nullptr;           ///< If `x` is in blocks: that of its first.

  /// `token` counts from the item's first.
  static NYBBLE_DEVICE Visit of(const Problem& p, const Work& work, int token,
                                Activations rounded = Activations::kExact) {
    if (rounded != Activations::kExact) {
      const int row = work.first_token + token;
      return {work.multiplies,
              work.matrix,
              &at<uint8_t>(p.rounded.codes.data, row * p.rounded.codes.stride),
              p.rounded.scales[row],
              1,
              rounded};
    }
    const int bytes = p.x.values.dtype == DType::kFloat32 ? 4 : 2;
    return {work.multiplies && !p.writes_parts, work.matrix, p.row_of_token(work.first_token + token, bytes),
            RowTerms{1, 0}.for_token(p, work, token).factor};
  }

  /// For a problem whose `x` is in blocks.
  static NYBBLE_DEVICE Visit in_x_blocks(const Problem& p, const Work& work, int token) {
    Visit visit = of(p, work, token);
    visit.mantissas = p.x_blocks.mantissas + p.x_blocks.place_of(work.first_token + token, 0);
    return visit;
  }
};

/// One row of a weight. `F` need only be tiled as the weight's format is. Unless `kIsTiled`, it must be that
/// format.
template <class F, bool kIsTiled = true>
class ExactRow {
 public:
  NYBBLE_DEVICE ExactRow(const Problem& p, const Piece& piece, int row) : p_(p), piece_(piece), row_(row) {}

  /// Whether it is not finite whatever the activations, or is left to `compute_odd_rows`.
  [[nodiscard]] NYBBLE_DEVICE bool is_lost(const Visit& visit) const {
    return !is_finite(finish(0, visit)) ||
           (!is_misread() && is_nan(RowTerms::global_of(piece_, visit.matrix, row_)));
  }

  /// Rules out the usual causes, such as NaN among the activations, at little cost.
  [[nodiscard]] NYBBLE_DEVICE bool may_have_failed(const Visit& visit) const {
    constexpr float kLeastToOverflow = 0x1p32F;
    if (visit.rounded != Activations::kExact) {
      return !piece_.rescaling->serves_bytes() || p_.x.values.dtype != DType::kFloat16 ||
             piece_.ending.y.dtype != DType::kFloat16;
    }
    if (!is_misread() && p_.x.values.dtype == DType::kFloat16) return false;
    const uint32_t most = largest_activation(visit);
    return most < kInfinityBits && (is_misread() || p_.x.scale.data != nullptr ||
                                    visit.mantissas != nullptr || most >= bits_of(kLeastToOverflow));
  }

  [[nodiscard]] NYBBLE_DEVICE float times(const Visit& visit) const {
    Float64 sum = 0;
    NYBBLE_NO_UNROLL
    for (int64_t col = 0; col < p_.w.quantized.cols; ++col)
      sum += weight(visit.matrix, col) * activation(visit, col);
    return finish(sum, visit);
  }

  /// From the sum of each `weight` times its activation.
  [[nodiscard]] NYBBLE_DEVICE float finish(Float64 sum, const Visit& visit) const {
    const Float64 global =
        multiplier_at(piece_.w.quantized.global, RowTerms::index_of(piece_, visit.matrix, row_));
    const float x_scale =
        p_.x.scale.rows_each == 0 ? multiplier_at(p_.x.scale, 0) * visit.x_scale : visit.x_scale;
    return static_cast<float>((sum * global * x_scale + RowTerms::bias_of(piece_, visit.matrix, row_)) *
                              visit.weight);
  }

  /// Without the global scale.
  [[nodiscard]] NYBBLE_DEVICE Float64 weight(int matrix, int64_t col) const {
    const QuantizedView& q = piece_.w.quantized;
    if constexpr (F::facts().is_tiled) {
      if (kIsTiled || piece_.w.tiles != nullptr) return tiled_weights<1>(matrix, static_cast<int>(col))[0];
    }
    const int64_t in_all = matrix * q.rows + row_;
    const int64_t block = q.scale_index<F>(in_all, col);
    return (element(q.code<F>(in_all * q.code_cols<F>() + col)) - q.zero<F>(block)) * q.scale<F>(block);
  }

  /// The same, of a few neighbours in the tiles. `col` is a multiple of their count, so they share a scale.
  template <int kCount>
  [[nodiscard]] NYBBLE_DEVICE std::array<Float64, kCount> tiled_weights(int matrix, int col) const {
    const PackedView& w = piece_.w;
    const TileLayout& layout = piece_.layout;
    const TileIndex tile{matrix, row_ / kPanelRows, col / kTileCols};
    const int row = row_ % kPanelRows;
    const int first = col & (kTileCols - kCount);
    const int64_t index = narrow_scale_index<F>(w.quantized, matrix, row_, col);
    const float zero = tile.zero<F>(w, layout, row, first / 16);
    const float scale =
        F::facts().scales_sums
            ? w.quantized.scale<F>(index)
            : load_tiled_scale<F>(w, layout, w.tiles + tile.scale_offset(layout, row, first / 16),
                                  matrix * w.quantized.rows + row_, index);
    std::array<Float64, kCount> weights;
    NYBBLE_UNROLL
    for (int i = 0; i < kCount; ++i)
      weights[i] = (element(load_code<F>(w.tiles + tile.code_offset(layout), row, first | i)) - zero) * scale;
    return weights;
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE bool is_misread() const {
    return piece_.rescaling != nullptr && !is_finite(piece_.rescaling->restore);
  }

  /// As magnitude_bits. It stops at one that is not finite.
  [[nodiscard]] NYBBLE_DEVICE uint32_t largest_activation(const Visit& visit) const {
    const int64_t cols = p_.w.quantized.cols;
    const bool has_chunks =
        p_.x.values.dtype == DType::kBFloat16 && reinterpret_cast<std::uintptr_t>(visit.x) % 16 == 0;
    uint32_t most = 0;
    int64_t col = 0;
    NYBBLE_NO_UNROLL
    for (; has_chunks && col + 8 <= cols && most < kInfinityBits; col += 8) {
      const Chunk chunk = at<Chunk>(visit.x, col * 2);
      NYBBLE_UNROLL
      for (const uint32_t pair : chunk.word)
        most = greater(most, greater(pair & 0x7FFF0000, pair << 17 >> 1));
    }
    NYBBLE_NO_UNROLL
    for (; col < cols && most < kInfinityBits; ++col)
      most = greater(most, magnitude_bits(activation(visit, col)));
    return most;
  }

  [[nodiscard]] NYBBLE_DEVICE float activation(const Visit& visit, int64_t col) const {
    const float mantissa = visit.mantissas != nullptr ? visit.mantissas[p_.x_blocks.place_of(0, col)] : 1;
    if (visit.rounded == Activations::kExact) return load_float(visit.x, p_.x.values.dtype, col) * mantissa;
    const uint8_t code = at<uint8_t>(visit.x, rounded_place(col));
    return visit.rounded == Activations::kFp8 ? E4M3::decode(code) : static_cast<int8_t>(code);
  }

  [[nodiscard]] NYBBLE_DEVICE Float64 element(uint32_t code) const {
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
  NYBBLE_NO_UNROLL
  for (int i = 0; i < visits * sides; ++i) {
    const Visit visit = visit_of(i >> (sides - 1));
    if (visit.exists && row_of(i & (sides - 1)).is_lost(visit)) return;
  }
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
template <class F, bool kIsTiled = true, Activations kRounded = Activations::kExact>
NYBBLE_DEVICE void mend(const Problem& p, const Work& work, int token, int row) {
  mend_output(
      p, p.ending.y, output_row(p, work, token), row, 1,
      [&](int) { return ExactRow<F, kIsTiled>(p, p, row); }, 1,
      [&](int) { return Visit::of(p, work, token, kRounded); }, [](float value, float) { return value; });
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
