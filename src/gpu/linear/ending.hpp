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

/// A global scale as a multiplier. `index` is under 2^31.
NYBBLE_DEVICE float multiplier_at(const GlobalScales& scales, uint32_t index) {
  if (scales.data == nullptr) return 1;
  const float value =
      scales.data[scales.rows_each == 0 ? 0 : index / static_cast<uint32_t>(scales.rows_each)];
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
    return {global_of(piece, work.matrix, row) * (common * restore), bias_of(piece, work.matrix, row)};
  }

  static NYBBLE_DEVICE int index_of(const Piece& piece, int matrix, int row) {
    const int rows = static_cast<int>(piece.w.quantized.rows);
    return matrix * rows + lesser(row, rows - 1);
  }

  static NYBBLE_DEVICE float global_of(const Piece& piece, int matrix, int row) {
    return multiplier_at(piece.w.quantized.global, index_of(piece, matrix, row));
  }

  static NYBBLE_DEVICE float bias_of(const Piece& piece, int matrix, int row) {
    const Ending& ending = piece.ending;
    return ending.bias != nullptr ? load_float(ending.bias, ending.bias_dtype, index_of(piece, matrix, row))
                                  : 0;
  }

  /// With the token's own scale, if tokens have them. `token` counts from the item's first.
  [[nodiscard]] NYBBLE_DEVICE RowTerms for_token(const Problem& p, const Work& work, int token) const {
    if (!work.multiplies || p.x.scale.rows_each == 0) return *this;
    return {factor * multiplier_at(p.x.scale, work.first_token + token), bias};
  }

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
      : first_(&at<uint8_t>(in_global(y.data), (y_row * y.stride + col) * 2)),
        stride_(static_cast<int>(y.stride)),
        tokens_(tokens) {}

  /// Zero for a token that it may not write.
  [[nodiscard]] NYBBLE_DEVICE uint32_t read(int ahead) const { return ahead < tokens_ ? place(ahead) : 0; }

  NYBBLE_DEVICE void write(int ahead, float first, float second) {
    const uint32_t pair = round_pair<T>(first, second);
    if (ahead >= tokens_) return;
    place(ahead) = pair;
    zeros_ = multiply_add_pairs<T>(pair, 0, zeros_);
  }

  /// All `units` from that of `token`, or none.
  [[nodiscard]] NYBBLE_DEVICE SpoiledUnits spoiled(int token, int units) const {
    return zeros_ == 0 ? 0 : ~0U >> (32 - units) << token / 8;
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE uint32_t& place(int ahead) const {
    return at<uint32_t>(first_, int64_t{stride_} * (ahead * 2));
  }

  uint8_t* first_;
  int stride_;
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

  /// If `stores_pairs`: units of four sums, eight tokens apart, as one 4-byte store for each token.
  template <int kUnits>
  NYBBLE_DEVICE SpoiledUnits store_pairs(int token, const float* sums) const {
    float values[kUnits * 4];
    NYBBLE_UNROLL
    for (int i = 0; i < kUnits * 4; ++i) values[i] = (i / 2 % 2 == 0 ? first_ : second_).finish(sums[i]);
    if (p_.squares) [[unlikely]] {
      NYBBLE_UNROLL
      for (float& value : values) value *= maximum(value, 0);  // squared_relu, in two instructions
    }
    if (p_.residual.data != nullptr) [[unlikely]]
      add_residual<kUnits * 2>(writer(p_.residual, token), values);
    PairWriter<T> y = writer(piece_.ending.y, token);
    NYBBLE_UNROLL
    for (int i = 0; i < kUnits * 2; ++i) y.write(ahead_of(i), values[first_of(i)], values[first_of(i) + 2]);
    return y.spoiled(token, kUnits);
  }

  /// For any output. Callers pass sums through memory, so that one copy of this serves all of theirs.
  NYBBLE_DEVICE SpoiledUnits store_any(int token, const FourSums& four) const {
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
