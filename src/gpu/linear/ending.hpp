#pragma once

// From float32 sums to the output. Every kernel ends here, once all of K is in a sum.
//
// Sums are of rescaled weights, so one can overflow where its output would not. Each store therefore says
// whether what it wrote was finite, and the kernel hands the rest to mend.hpp.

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
  static NYBBLE_DEVICE RowTerms of(const Problem& p, const Work& work, int row, float restore = 1) {
    if (p.writes_parts()) return {1, -0.0F};
    if (!work.multiplies) return {0, work.fill};
    const int rows = static_cast<int>(p.w.quantized.rows);
    const int index = work.matrix * rows + lesser(row, rows - 1);
    const float common = p.x.scale.rows_each == 0 ? multiplier_at(p.x.scale, 0) : 1;
    return {multiplier_at(p.w.quantized.global, index) * (common * restore),
            p.ending.bias != nullptr ? load_float(p.ending.bias, p.ending.bias_dtype, index) : 0};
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

/// One output, of any type. `token` counts from the item's first. Returns whether it is finite.
NYBBLE_DEVICE bool store_one(const Problem& p, const Work& work, int part, int token, int row, float sum,
                             RowTerms terms) {
  const float value = terms.for_token(p, work, token).finish(sum);
  store_output(p.ending.y, part * p.split_stride + (work.first_token + token) * p.ending.y.stride + row,
               value);
  return is_finite(value);
}

/// A bit for each unit of eight tokens in an item: set if a thread may have stored a value that is not
/// finite.
using SpoiledUnits = uint32_t;

/// Finishes and stores the sums of two neighbouring rows, in mma order. `T` is the activation type.
template <class T>
class PairEnding {
 public:
  /// `part` is this block's place in a split that goes through memory.
  NYBBLE_DEVICE PairEnding(const Problem& p, const Work& work, int row, RowTerms first, RowTerms second,
                           int part = 0)
      : p_(p), work_(work), row_(row), part_(part), first_(first), second_(second) {}

  NYBBLE_DEVICE SpoiledUnits store(int token, const FourSums& four) const {
    return p_.stores_pairs ? store_pairs<1>(token, four.sum) : store_any(token, four);
  }

  /// If `stores_pairs`: units of four sums, eight tokens apart, as one 4-byte store for each token.
  template <int kUnits>
  NYBBLE_DEVICE SpoiledUnits store_pairs(int token, const float* sums) const {
    auto* y = static_cast<uint8_t*>(p_.ending.y.data) +
              ((work_.first_token + token) * p_.ending.y.stride + row_) * 2;
    const int left = row_ < p_.w.quantized.rows ? work_.tokens - token : 0;
    uint32_t zeros = 0;  // Each output times zero, added up: NaN if any is not finite.
    NYBBLE_UNROLL
    for (int i = 0; i < kUnits * 2; ++i) {
      const float* sum = sums + i / 2 * 4 + i % 2;
      const int ahead = i / 2 * 8 + i % 2;
      const uint32_t pair = round_pair<T>(first_.finish(sum[0]), second_.finish(sum[2]));
      if (ahead < left) {
        at<uint32_t>(y, int64_t{static_cast<int>(p_.ending.y.stride)} * (ahead * 2)) = pair;
        zeros = multiply_add_pairs<T>(pair, 0, zeros);
      }
    }
    return zeros == 0 ? 0 : ~0U >> (32 - kUnits) << token / 8;
  }

  /// For any output. Callers pass sums through memory, so that one copy of this serves all of theirs.
  NYBBLE_DEVICE SpoiledUnits store_any(int token, const FourSums& four) const {
    bool are_finite = true;
    NYBBLE_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float sum = i < 2 ? (i == 0 ? four.sum[0] : four.sum[1]) : (i == 2 ? four.sum[2] : four.sum[3]);
      if (token + i % 2 < work_.tokens && row_ + i / 2 < p_.w.quantized.rows)
        are_finite &= store_one(p_, work_, part_, token + i % 2, row_ + i / 2, sum, i < 2 ? first_ : second_);
    }
    return are_finite ? 0 : 1U << token / 8;
  }

 private:
  const Problem& p_;
  Work work_;
  int row_;
  int part_;
  RowTerms first_;
  RowTerms second_;
};

}  // namespace nybble::gpu
