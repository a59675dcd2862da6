#pragma once

// From float32 sums to the output. A thread holds sums of two neighbouring rows.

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

/// output = sum * factor + bias.
struct alignas(8) RowTerms {
  float factor;
  float bias;

  /// `row` may lie in the padding.
  static NYBBLE_DEVICE RowTerms of(const Problem& p, const Work& work, int row, bool with_bias = true) {
    if (!work.multiplies) return {0, work.fill};
    const int rows = static_cast<int>(p.w.quantized.rows);
    const int index = work.matrix * rows + lesser(row, rows - 1);
    const float common = p.x_scale.rows_each == 0 ? multiplier_at(p.x_scale, 0) : 1;
    return {multiplier_at(p.w.quantized.global, index) * (common * p.constants.restore),
            with_bias && p.bias != nullptr ? load_float(p.bias, p.bias_dtype, index) : 0};
  }
};

/// One output, of any type. `token` counts from the item's first.
NYBBLE_DEVICE void store_one(const Problem& p, const Work& work, int part, int token, int row, float sum,
                             RowTerms terms) {
  token += work.first_token;
  if (work.multiplies && p.x_scale.rows_each != 0) terms.factor *= multiplier_at(p.x_scale, token);
  const float value = fused_multiply_add(sum, terms.factor, terms.bias);
  const int64_t index = part * p.split_stride + token * p.y.stride + row;
  if (p.y.dtype == DType::kFloat32) {
    at<float>(p.y.data, index * 4) = value;
  } else {
    const uint32_t pair =
        p.y.dtype == DType::kBFloat16 ? round_pair<BFloat16>(value, 0) : round_pair<Float16>(value, 0);
    at<uint16_t>(p.y.data, index * 2) = static_cast<uint16_t>(pair);
  }
}

/// Scales, biases, rounds and stores. `T` is the activation type.
template <class T>
class Epilogue {
 public:
  /// `part` is this block's place in a split that goes through memory.
  NYBBLE_DEVICE Epilogue(const Problem& p, const Work& work, int row, RowTerms first, RowTerms second,
                         int part = 0)
      : p_(p), work_(work), row_(row), part_(part), first_(first), second_(second) {}

  NYBBLE_DEVICE void store(int token, const FourSums& four) const {
    if (p_.stores_pairs)
      store_pairs<1>(token, four.sum);
    else
      store_any(token, four);
  }

  /// If `stores_pairs`: groups of four sums, eight tokens apart, as one 4-byte store for each token.
  template <int kGroups>
  NYBBLE_DEVICE void store_pairs(int token, const float* sums) const {
    auto* y = static_cast<uint8_t*>(p_.y.data) + ((work_.first_token + token) * p_.y.stride + row_) * 2;
    const int left = row_ < p_.w.quantized.rows ? work_.tokens - token : 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kGroups * 2; ++i) {
      const float* sum = sums + i / 2 * 4 + i % 2;
      const int ahead = i / 2 * 8 + i % 2;
      const uint32_t pair = round_pair<T>(fused_multiply_add(sum[0], first_.factor, first_.bias),
                                          fused_multiply_add(sum[2], second_.factor, second_.bias));
      if (ahead < left) at<uint32_t>(y, int64_t{static_cast<int>(p_.y.stride)} * (ahead * 2)) = pair;
    }
  }

  /// For any output. Callers pass sums through memory, so that one copy of this serves all of theirs.
  NYBBLE_DEVICE void store_any(int token, const FourSums& four) const {
    NYBBLE_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float sum = i < 2 ? (i == 0 ? four.sum[0] : four.sum[1]) : (i == 2 ? four.sum[2] : four.sum[3]);
      if (token + i % 2 < work_.tokens && row_ + i / 2 < p_.w.quantized.rows) {
        store_one(p_, work_, part_, token + i % 2, row_ + i / 2, sum, i < 2 ? first_ : second_);
      }
    }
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
