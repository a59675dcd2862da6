#pragma once

// From float32 sums to the output. Every kernel ends here, once all of K is in a sum.
//
// Sums are of rescaled weights, so one can overflow where its output would not. Each store therefore says
// whether what it wrote was finite, and the kernel hands the rest to mend.hpp.

#include "backend/blocks.hpp"
#include "gpu/linear/work.hpp"

namespace nybble::gpu {

/// In mma order: two neighbouring tokens of the first row, then of the second.
struct alignas(16) FourSums {
  float sum[4];

  static NYBBLE_DEVICE FourSums of(const float* sums) { return {{sums[0], sums[1], sums[2], sums[3]}}; }

  NYBBLE_DEVICE void operator+=(const FourSums other) {
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) sum[i] += other.sum[i];
  }
};

/// `index` is a row's, and under 2^31.
NYBBLE_DEVICE const float* scale_at(const GlobalScales& scales, uint32_t index) {
  return scales.data + (scales.rows_each == 0 ? 0 : index / static_cast<uint32_t>(scales.rows_each));
}

/// A global scale as a multiplier.
NYBBLE_DEVICE float multiplier_at(const GlobalScales& scales, uint32_t index) {
  if (scales.data == nullptr) return 1;
  const float value = *scale_at(scales, index);
  return scales.divides ? divide_roughly(1, value) : value;
}

/// What one row of the weight does to its sums.
struct alignas(8) RowTerms {
  float factor;
  float bias;

  /// `row` may lie in the padding. `restore` is the weight's, if the kernel has rescaled it.
  static NYBBLE_DEVICE RowTerms of(const Problem& p, const Piece& piece, const Work& work, int row,
                                   float restore = 1) {
    if (p.writes_parts) return {1, -0.0F};
    if (!work.multiplies) return {0, work.fill};
    const float common = p.x.scale.rows_each == 0 ? multiplier_at(p.x.scale, 0) : 1;
    const float own = global_of(piece, work.matrix, row);
    const float bias = bias_of(piece, work.matrix, row);
    return {own * (common * restore), is_nan(own) && is_finite(restore) ? kNan : bias};
  }

  /// Whether the row's outputs are NaN for a reason that mending cannot help.
  [[nodiscard]] NYBBLE_DEVICE bool is_lost() const { return is_nan(bias); }

  static NYBBLE_DEVICE int index_of(const Piece& piece, int matrix, int row) {
    const int rows = static_cast<int>(piece.w.quantized.rows);
    return matrix * rows + lesser(row, rows - 1);
  }

  /// With the factor of the row's note.
  static NYBBLE_DEVICE float global_of(const Piece& piece, int matrix, int row) {
    const int index = index_of(piece, matrix, row);
    const float noted = piece.notes != nullptr ? RowNote::factor_of(in_global(piece.notes)[index]) : 1;
    return multiplier_at(piece.w.quantized.global, index) * noted;
  }

  static NYBBLE_DEVICE float bias_of(const Piece& piece, int matrix, int row) {
    const Ending& ending = piece.ending;
    return ending.bias != nullptr ? load_float(ending.bias, ending.bias_dtype, index_of(piece, matrix, row))
                                  : 0;
  }

  /// With the token's own scale, if tokens have them. `token` counts from the item's first.
  [[nodiscard]] NYBBLE_DEVICE RowTerms for_token(const Problem& p, const Work& work, int token) const {
    if (!work.multiplies || p.x.scale.rows_each == 0) return *this;
    return times(multiplier_at(p.x.scale, work.first_token + token));
  }

  [[nodiscard]] NYBBLE_DEVICE RowTerms times(float scale) const { return {factor * scale, bias}; }

  [[nodiscard]] NYBBLE_DEVICE float finish(float sum) const { return fused_multiply_add(sum, factor, bias); }
};

NYBBLE_DEVICE void store_output(const Rows& y, int64_t index, float value) {
  if (y.dtype == DType::kFloat32) {
    at<float>(y.data, index * 4) = value;
  } else {
    const uint32_t pair =
        y.dtype == DType::kBFloat16 ? round_pair<BFloat16>(value, 0) : round_pair<Float16>(value, 0);
    at<uint16_t>(y.data, index * 2) = static_cast<uint16_t>(pair);
  }
}

/// Squares a value and adds the residual, if the problem has those, and stores it as any type. Returns
/// whether it is finite.
NYBBLE_DEVICE bool complete(const Problem& p, const Rows& y, int64_t y_row, int col, float value) {
  if (p.squares) value = squared_relu(value);
  if (p.residual.data != nullptr) value += value_at(p.residual, y_row, col);
  store_output(y, y_row * y.stride + col, value);
  return is_finite(value);
}

/// The row of `y` for a token of an item, and for this block's place in a split that goes through memory.
NYBBLE_DEVICE int64_t output_row(const Problem& p, const Work& work, int token, int part = 0) {
  return part * p.tokens + work.first_token + token;
}

/// One output. `token` counts from the item's first. Returns whether it is finite.
NYBBLE_DEVICE bool store_one(const Problem& p, const Piece& piece, const Work& work, int part, int token,
                             int row, float sum, RowTerms terms) {
  return complete(p, piece.ending.y, output_row(p, work, token, part), row,
                  terms.for_token(p, work, token).finish(sum));
}

/// A bit for each unit of eight tokens in an item: set if a thread may have stored a value that is not
/// finite.
using SpoiledUnits = uint32_t;

/// Stores a thread's pairs of neighbouring outputs, which lie some tokens apart, and notes any that is not
/// finite.
template <class T>
class PairWriter {
 public:
  /// `tokens` is how many of them, from `y_row` on, the thread may write.
  NYBBLE_DEVICE PairWriter(const Rows& y, int y_row, int col, int tokens)
      : first_(&at<T>(y.data, (y_row * y.stride + col) * 2)),
        row_bytes_(static_cast<uint32_t>(y.stride) * 2),
        tokens_(tokens) {}

  /// Zero for a token that it may not write.
  [[nodiscard]] NYBBLE_DEVICE uint32_t read(int ahead) const {
    const T* place = rows_after(first_, ahead, row_bytes_);
    return ahead < tokens_ ? at<uint32_t>(place) : 0;
  }

  NYBBLE_DEVICE void write(int ahead, float first, float second) {
    const uint32_t pair = round_pair<T>(first, second);
    T* place = rows_after(first_, ahead, row_bytes_);
    if (ahead >= tokens_) return;
    at<uint32_t>(place) = pair;
    zeros_ = multiply_add_pairs<T>(pair, 0, zeros_);
  }

  /// All `units` from that of `token`, or none. `halves` masks the outputs of a pair that count.
  [[nodiscard]] NYBBLE_DEVICE SpoiledUnits spoiled(int token, int units, uint32_t halves = ~0U) const {
    return (zeros_ & halves) == 0 ? 0 : ~0U >> (32 - units) << token / 8;
  }

 private:
  T* first_;
  uint32_t row_bytes_;
  int tokens_;
  uint32_t zeros_ = 0;  ///< Each output times zero, added up: NaN if any is not finite.
};

/// Finishes and stores the sums of two neighbouring rows, in mma order. `T` is the activation type.
template <class T>
class PairEnding {
 public:
  /// `part` is this block's place in a split that goes through memory.
  NYBBLE_DEVICE PairEnding(const Problem& p, const Piece& piece, const Work& work, int row, RowTerms first,
                           RowTerms second, int part = 0)
      : p_(p), piece_(piece), work_(work), row_(row), part_(part), first_(first), second_(second) {}

  NYBBLE_DEVICE SpoiledUnits store(int token, const FourSums& four) const {
    return p_.stores_pairs ? store_pairs<1>(token, four.sum) : store_any(token, four);
  }

  /// Units of four sums, eight tokens apart, for any output.
  template <int kUnits>
  NYBBLE_DEVICE SpoiledUnits store_units(int token, const float* sums) const {
    // The usual case is one straight run of code, since each jump would wait for instructions.
    if (p_.stores_pairs && p_.x.scale.rows_each == 0 && !p_.squares && p_.residual.data == nullptr) [[likely]]
      return write<kUnits>(token, [&](int i) { return (i / 2 % 2 == 0 ? first_ : second_).finish(sums[i]); });
    if (p_.stores_pairs) return store_pairs<kUnits>(token, sums);
    FourSums spilled[kUnits];
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) spilled[unit] = FourSums::of(sums + unit * 4);
    SpoiledUnits spoiled = 0;
    NYBBLE_NO_UNROLL
    for (int unit = 0; unit < kUnits && token + unit * 8 < work_.tokens; ++unit)
      spoiled |= store_any(token + unit * 8, spilled[unit]);
    return spoiled;
  }

  /// If `stores_pairs`: units of four sums, eight tokens apart, as one 4-byte store for each token.
  template <int kUnits>
  NYBBLE_DEVICE SpoiledUnits store_pairs(int token, const float* sums) const {
    // A wide tile has no registers for all of its values beside all of its sums.
    constexpr int kAtOnce = kUnits % 8 == 0 ? 8 : kUnits % 4 == 0 ? 4 : kUnits;
    SpoiledUnits spoiled = 0;
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; unit += kAtOnce)
      spoiled |= store_some_pairs<kAtOnce>(token + unit * 8, sums + unit * 4);
    return spoiled;
  }

  /// For any output. Callers pass sums through memory, so that one copy of this serves all of theirs.
  NYBBLE_DEVICE SpoiledUnits store_any(int token, const FourSums& four) const {
    if (piece_.ending.y.dtype == DType::kFloat32 && p_.x.scale.rows_each == 0 && !p_.squares &&
        p_.residual.data == nullptr)
      return store_floats(token, four);
    bool are_finite = true;
    NYBBLE_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float sum = i < 2 ? (i == 0 ? four.sum[0] : four.sum[1]) : (i == 2 ? four.sum[2] : four.sum[3]);
      if (token + i % 2 < work_.tokens && row_ + i / 2 < piece_.w.quantized.rows)
        are_finite &=
            store_one(p_, piece_, work_, part_, token + i % 2, row_ + i / 2, sum, i < 2 ? first_ : second_);
    }
    return are_finite ? 0 : 1U << token / 8;
  }

 private:
  template <int kUnits>
  NYBBLE_DEVICE SpoiledUnits store_some_pairs(int token, const float* sums) const {
    float values[kUnits * 4];
    if (p_.x.scale.rows_each != 0 && work_.multiplies) [[unlikely]] {
      const float* scales = in_global(p_.x.scale.data) + work_.first_token + token;
      NYBBLE_UNROLL
      for (int i = 0; i < kUnits * 2; ++i) {
        const float scale = token + ahead_of(i) < work_.tokens ? scales[ahead_of(i)] : 0;
        values[first_of(i)] = first_.times(scale).finish(sums[first_of(i)]);
        values[first_of(i) + 2] = second_.times(scale).finish(sums[first_of(i) + 2]);
      }
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kUnits * 4; ++i) values[i] = (i / 2 % 2 == 0 ? first_ : second_).finish(sums[i]);
    }
    if (p_.squares) [[unlikely]] {
      NYBBLE_UNROLL
      for (float& value : values) value *= maximum(value, 0);  // squared_relu, in two instructions
    }
    if (p_.residual.data != nullptr) [[unlikely]]
      add_residual<kUnits * 2>(writer(p_.residual, token), values);
    return write<kUnits>(token, [&](int i) { return values[i]; });
  }

  /// `value_of` takes the place of a sum.
  template <int kUnits, class ValueOf>
  NYBBLE_DEVICE SpoiledUnits write(int token, ValueOf&& value_of) const {
    PairWriter<T> y = writer(piece_.ending.y, token);
    NYBBLE_UNROLL
    for (int i = 0; i < kUnits * 2; ++i) {
      // These exits also keep the compiler from holding every store back until all values are ready.
      if (i > 0 && i % 8 == 0 && (token & -8) + ahead_of(i) >= work_.tokens) break;
      y.write(ahead_of(i), value_of(first_of(i)), value_of(first_of(i) + 2));
    }
    return y.spoiled(token, kUnits, (first_.is_lost() ? 0 : 0xFFFFU) | (second_.is_lost() ? 0 : 0xFFFF0000));
  }

  NYBBLE_DEVICE SpoiledUnits store_floats(int token, const FourSums four) const {
    const Rows& y = piece_.ending.y;
    float* first = &at<float>(in_global(y.data), (output_row(p_, work_, token, part_) * y.stride + row_) * 4);
    bool is_spoiled = false;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const RowTerms& terms = i < 2 ? first_ : second_;
      const float value = terms.finish(four.sum[i]);
      if (token + i % 2 >= work_.tokens || row_ + i / 2 >= piece_.w.quantized.rows) continue;
      first[i % 2 * y.stride + i / 2] = value;
      is_spoiled |= !is_finite(value) && !terms.is_lost();
    }
    return is_spoiled ? 1U << token / 8 : 0;
  }

  // Of a thread's i-th pair: how many tokens it lies ahead, and where its first sum is.
  static constexpr int ahead_of(int i) { return i / 2 * 8 + i % 2; }
  static constexpr int first_of(int i) { return i / 2 * 4 + i % 2; }

  [[nodiscard]] NYBBLE_DEVICE PairWriter<T> writer(const Rows& rows, int token) const {
    return {rows, work_.first_token + token, row_, row_ < piece_.w.quantized.rows ? work_.tokens - token : 0};
  }

  template <int kPairs>
  static NYBBLE_DEVICE void add_residual(const PairWriter<T>& residual, float* values) {
    constexpr int kAtOnce = kPairs % 16 == 0 ? 16 : kPairs % 8 == 0 ? 8 : 2;  // loads in flight
    NYBBLE_UNROLL
    for (int first = 0; first < kPairs; first += kAtOnce) {
      uint32_t pairs[kAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) pairs[i] = residual.read(ahead_of(first + i));
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        values[first_of(first + i)] += widen<T>(pairs[i], Half::kLow);
        values[first_of(first + i) + 2] += widen<T>(pairs[i], Half::kHigh);
      }
    }
  }

  const Problem& p_;
  const Piece& piece_;
  Work work_;
  int row_;
  int part_;
  RowTerms first_;
  RowTerms second_;
};

}  // namespace nybble::gpu
