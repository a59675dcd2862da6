#pragma once

// A checked QuantizedTensor as kernels see it: contiguous arrays and plain numbers, on host or device.

#include "formats/block_formats.hpp"

namespace nybble {

/// Where scale (row, col) lies among 128 x 4 swizzled tiles, for a matrix of `cols` scales a row.
constexpr int64_t swizzled_index(int64_t row, int64_t col, int64_t cols) {
  return (row / 128 * ceil_div(cols, 4) + col / 4) * 512 + row % 32 * 16 + row / 32 % 4 * 4 + col % 4;
}

/// The largest finite number of a floating type.
constexpr float largest_of(DType dtype) {
  return dtype == DType::kFloat16 ? Float16::kMax
                                  : float_of(dtype == DType::kBFloat16 ? 0x7F7F0000 : 0x7F7FFFFF);
}

/// A weight, for a type whose largest number is `largest`. Quantizing can round a value up by a quarter, so
/// one that overshoots `largest` by no more than that is taken to have been finite, and stays so.
constexpr float decoded_value(float element, float step, float largest) {
  const float value = element * step;
  const bool overshoots = magnitude_bits(value) > bits_of(largest) &&
                          magnitude_bits(element * (step * 0.5F)) <= bits_of(largest * 0.625F);
  return overshoots ? float_of((bits_of(value) & 0x80000000) | bits_of(largest)) : value;
}

/// Global scales, each shared by a run of rows. With no data every row's is 1.
struct GlobalScales {
  float* data = nullptr;
  int64_t rows_each = 0;  ///< 0 if one number serves all rows.
  bool divides = false;

  [[nodiscard]] constexpr Global at(int64_t row) const {
    if (data == nullptr) return {};
    return {data[rows_each == 0 ? 0 : row / rows_each], divides};
  }
};

/// `matrices` matrices of `rows` x `cols`. A `row` argument counts through all of them.
/// Every pointer is aligned to its element, and no more is promised.
struct QuantizedView {
  Format format = Format::kNvfp4;
  int64_t matrices = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t block_rows = 1;  ///< At least 1, as is `block_cols`. Rectangles are cut to the matrix.
  int64_t block_cols = 1;
  uint8_t* codes = nullptr;
  void* scales = nullptr;
  DType scale_dtype = DType::kUInt8;  ///< Floating, or kUInt8 for any one-byte scale.
  bool swizzled = false;
  GlobalScales global;
  float* nested_scales = nullptr;  ///< Set, with `nested_offset`, under double quantization.
  float* nested_offset = nullptr;
  float* code_book = nullptr;      ///< Set under double quantization and for dynamic8.
  bool has_zero_points = false;    ///< A fact of the shape, which holds even where tiles replace the next.
  uint8_t* zero_points = nullptr;  ///< Indexed as the scales are.
  /// [matrices][cols], and only in what `dequantize` is given: other operations sort the columns first.
  const int32_t* group_index = nullptr;

  [[nodiscard]] constexpr int64_t total_rows() const { return matrices * rows; }
  [[nodiscard]] constexpr int64_t numel() const { return total_rows() * cols; }
  [[nodiscard]] constexpr int64_t blocks_per_row() const { return ceil_div(cols, block_cols); }

  /// Codes from the start of one row to the next.
  template <class F>
  [[nodiscard]] constexpr int64_t code_cols() const {
    if constexpr (F::kBlocking == Blocking::kAlongRows) return round_up(cols, F::kBlockSize);
    if constexpr (F::kBlocking == Blocking::kRectangles) return round_up(cols, 8 / F::kBits);
    return cols;
  }

  /// Code `index`, counting as `code_cols` does.
  template <class F>
  [[nodiscard]] constexpr uint32_t code(int64_t index) const {
    if constexpr (F::kBits == 8) return codes[index];
    const bool high = (index % 2 == 0) == F::facts().high_nibble_first;
    return codes[index / 2] >> (high ? 4 : 0) & 15U;
  }

  template <class F>
  [[nodiscard]] constexpr int64_t scale_index(int64_t row, int64_t col) const {
    if constexpr (F::kBlocking == Blocking::kAlongRows) {
      const int64_t blocks = ceil_div(cols, F::kBlockSize);
      const int64_t block = col / F::kBlockSize;
      return swizzled ? swizzled_index(row, block, blocks) : row * blocks + block;
    } else if constexpr (F::kBlocking == Blocking::kFlat) {
      return (row * cols + col) / block_cols;
    } else {
      const int64_t block_row = row / rows * ceil_div(rows, block_rows) + row % rows / block_rows;
      return block_row * blocks_per_row() + col / block_cols;
    }
  }

  /// The value of the nested scale `code` of block `index`.
  [[nodiscard]] constexpr float nested_scale(uint32_t code, int64_t index) const {
    return NestedScales::decode(code_book[code], nested_scales[index / NestedScales::kBlockSize],
                                *nested_offset);
  }

  /// Block scale `index`, without the global scale.
  template <class F>
  [[nodiscard]] constexpr float scale(int64_t index) const {
    const auto* bytes = static_cast<const uint8_t*>(scales);
    if constexpr (F::facts().has_byte_scales()) {
      return F::Scale::decode(bytes[index]);
    } else {
      if (F::facts().may_nest_scales && nested_scales != nullptr) return nested_scale(bytes[index], index);
      return load_float(scales, scale_dtype, index);
    }
  }

  /// What an element at (row, col) is multiplied by.
  template <class F>
  [[nodiscard]] constexpr float step(int64_t row, int64_t col) const {
    const float block_scale = scale<F>(scale_index<F>(row, col));
    if constexpr (F::facts().has_global_scale) return global.at(row).apply(block_scale);
    return block_scale;
  }

  /// What to subtract from the elements of block `index`: 0 for a zero point in the middle, or for none.
  template <class F>
  [[nodiscard]] constexpr float zero(int64_t index) const {
    if constexpr (F::facts().may_have_zero_points) {
      if (zero_points != nullptr) return static_cast<float>(F::decode(zero_points[index]));
    }
    return 0;
  }

  /// The decoded_value of `element` at (row, col). NaN if the column's group does not exist.
  template <class F>
  [[nodiscard]] constexpr float value(float element, int64_t row, int64_t col, float largest) const {
    if (F::facts().may_reorder_groups && group_index != nullptr) {
      const int64_t group = group_index[row / rows * cols + col];
      if (group < 0 || group >= blocks_per_row()) return kNan;
      col = group * block_cols;
    }
    if constexpr (F::facts().may_have_zero_points) element -= zero<F>(scale_index<F>(row, col));
    return decoded_value(element, step<F>(row, col), largest);
  }

  /// The same arrays as one long row, where that moves no code or scale. It spares kernels a division.
  [[nodiscard]] constexpr QuantizedView as_one_row_if_possible() const {
    const Blocking blocking = blocking_of(format);
    const bool rows_matter = cols % block_cols != 0 || swizzled || global.rows_each != 0;
    if (blocking == Blocking::kRectangles || (blocking == Blocking::kAlongRows && rows_matter)) return *this;
    QuantizedView flat = *this;
    flat.cols = numel();
    flat.matrices = flat.rows = 1;
    return flat;
  }

  /// For fp8: whether the block maximum skips NaN and infinity. See Fp8::scale_for.
  [[nodiscard]] constexpr bool block_is_matrix() const {
    return rows > 1 && block_rows == rows && block_cols == cols;
  }
};

}  // namespace nybble
