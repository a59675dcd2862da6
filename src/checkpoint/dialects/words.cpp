#include "checkpoint/dialects/words.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/views.hpp"

namespace nybble::checkpoint {
namespace {

/// Transposing goes through squares of this many rows and columns, so that both sides stay in the cache.
constexpr int64_t kTile = 16;

constexpr int kInt8Offset = 128;

/// Nibble i of AWQ's word c holds output `8 * c + kAwqOrder[i]`.
constexpr std::array<int64_t, 8> kAwqOrder = {0, 2, 4, 6, 1, 3, 5, 7};

template <class T>
T read_at(const uint8_t* bytes, int64_t index) {
  T value;
  std::memcpy(&value, bytes + index * int64_t{sizeof(T)}, sizeof(T));
  return value;
}

/// A new tensor, which `fill(source's bytes, its bytes)` writes.
template <class Fill>
Tensor made_from(const Tensor& source, DType dtype, const Shape& shape, const Fill& fill) {
  if (source.data() == nullptr) return {nullptr, dtype, shape};
  Tensor result = Tensor::empty(dtype, shape);
  fill(source.data<const uint8_t>(), result.data<uint8_t>());
  return result;
}

template <class Change>
Tensor with_each_byte(const Tensor& source, const Change& change) {
  return made_from(source, source.dtype(), source.shape(), [&](const uint8_t* from, uint8_t* to) {
    std::transform(from, from + source.nbytes(), to, change);
  });
}

/// A new tensor with rows of `length`, each of which `fill(source's row, its row)` writes over zeros.
template <class Fill>
Tensor made_by_rows(const Tensor& source, DType dtype, int64_t length, const Fill& fill) {
  const Shape rows = leading(source.shape(), 1);
  const int64_t old_bytes = source.shape().back() * size_of(source.dtype());
  const int64_t new_bytes = length * size_of(dtype);
  return made_from(source, dtype, appended(rows, length), [&](const uint8_t* from, uint8_t* to) {
    for (int64_t left = checked_numel(rows); left > 0; --left, from += old_bytes, to += new_bytes) {
      std::fill_n(to, new_bytes, 0);
      fill(from, to);
    }
  });
}

template <class Visit>
void for_each_in_tiles(int64_t rows, int64_t cols, const Visit& visit) {
  for (int64_t left = 0; left < cols; left += kTile) {
    for (int64_t top = 0; top < rows; top += kTile) {
      for (int64_t col = left; col < lesser(left + kTile, cols); ++col) {
        for (int64_t row = top; row < lesser(top + kTile, rows); ++row) visit(row, col);
      }
    }
  }
}

template <class T>
Tensor transposed_copy_of(const Tensor& tensor) {
  const int64_t cols = tensor.shape().back();
  const int64_t rows = transposed(tensor).shape().back();
  return made_from(tensor, tensor.dtype(), transposed(tensor).shape(), [&](const uint8_t* from, uint8_t* to) {
    for (int64_t first = 0; first < tensor.numel(); first += rows * cols) {
      for_each_in_tiles(rows, cols, [=](int64_t row, int64_t col) {
        reinterpret_cast<T*>(to)[first + col * rows + row] = read_at<T>(from, first + row * cols + col);
      });
    }
  });
}

/// Nibble j of word i changes places with nibble i of word j. Each step swaps the two off-diagonal quarters
/// of every square of one size.
void transpose_nibbles(std::array<uint32_t, 8>& words) {
  const auto swap_quarters = [&](size_t size, uint32_t low_halves) {
    for (size_t i = 0; i < words.size(); ++i) {
      if ((i & size) != 0) continue;
      const uint32_t difference = ((words[i] >> (4 * size)) ^ words[i + size]) & low_halves;
      words[i + size] ^= difference;
      words[i] ^= difference << (4 * size);
    }
  };
  swap_quarters(4, 0x0000FFFF);
  swap_quarters(2, 0x00FF00FF);
  swap_quarters(1, 0x0F0F0F0F);
}

void add_to_bytes(const uint8_t* from, int64_t count, int amount, uint8_t* to) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(from[i] + amount);
}

int offset_of(Format format) { return format == Format::kInt8 ? kInt8Offset : 0; }

}  // namespace

Tensor transposed_copy(const Tensor& tensor) {
  const int64_t size = size_of(tensor.dtype());
  return size == 1   ? transposed_copy_of<uint8_t>(tensor)
         : size == 2 ? transposed_copy_of<uint16_t>(tensor)
                     : transposed_copy_of<uint32_t>(tensor);
}

Tensor fields_of(const Tensor& words, Format format, int64_t count) {
  const bool is_byte = code_bits(format) == 8;
  return made_by_rows(words, DType::kUInt8, count, [=](const uint8_t* from, uint8_t* to) {
    for (int64_t i = 0; i < count; ++i) to[i] = is_byte ? from[i] : (from[i / 2] >> (i % 2 * 4)) & 0xF;
  });
}

Tensor words_of(const Tensor& fields, Format format) {
  const int64_t count = fields.shape().back();
  const int bits = code_bits(format);
  return made_by_rows(fields, DType::kInt32, words_for(count, bits), [=](const uint8_t* from, uint8_t* to) {
    for (int64_t i = 0; i < count; ++i) to[i * bits / 8] |= static_cast<uint8_t>(from[i] << (i * bits % 8));
  });
}

Tensor plus(const Tensor& bytes, int amount, DType dtype) {
  return made_from(bytes, dtype, bytes.shape(),
                   [&](const uint8_t* from, uint8_t* to) { add_to_bytes(from, bytes.numel(), amount, to); });
}

Tensor swapped_nibbles(const Tensor& bytes) {
  return with_each_byte(bytes, [](uint8_t byte) { return std::rotl(byte, 4); });
}

Tensor from_signed_nibbles(const Tensor& words) {
  return with_each_byte(words, [](uint8_t byte) { return static_cast<uint8_t>(byte ^ 0x88); });
}

bool all_within(const Tensor& bytes, int least, int span) {
  const uint8_t* values = bytes.data<uint8_t>();
  constexpr int64_t kRun = 4096;  // Long enough for vectors, and short enough to give up early.
  for (int64_t first = 0; first < bytes.nbytes(); first += kRun) {
    uint8_t largest = 0;
    for (int64_t i = first, end = lesser(first + kRun, bytes.nbytes()); i < end; ++i)
      largest = greater(largest, static_cast<uint8_t>(values[i] - least));
    if (largest > span) return false;
  }
  return true;
}

Tensor codes_from_words(const Tensor& words, Format format, int64_t cols) {
  const int64_t bytes = ceil_div(cols * code_bits(format), 8);
  if (format == Format::kInt4 && cols % 8 == 0)
    return view_as(words, DType::kUInt8, appended(leading(words.shape(), 1), bytes));
  const int offset = offset_of(format);
  return made_by_rows(words, facts_of(format).code_dtype, bytes, [=](const uint8_t* from, uint8_t* to) {
    add_to_bytes(from, bytes, -offset, to);
    if (format == Format::kInt4 && cols % 2 == 1) to[bytes - 1] &= 0xF;
  });
}

Tensor words_from_codes(const Tensor& codes, Format format) {
  const int64_t bytes = codes.shape().back();
  if (format == Format::kInt4 && bytes % 4 == 0)
    return view_as(codes, DType::kInt32, appended(leading(codes.shape(), 1), bytes / 4));
  return made_by_rows(codes, DType::kInt32, words_for(bytes, 8), [=](const uint8_t* from, uint8_t* to) {
    add_to_bytes(from, bytes, offset_of(format), to);
  });
}

Tensor zero_points_from_fields(const Tensor& fields, Format format) {
  return plus(fields, -offset_of(format), facts_of(format).code_dtype);
}

Tensor fields_from_zero_points(const Tensor& zero_points, Format format) {
  return plus(zero_points, offset_of(format));
}

Tensor plus_in_each_field(const Tensor& words, Format format, int amount) {
  const uint32_t addend =
      static_cast<uint32_t>(amount) * (code_bits(format) == 4 ? 0x11111111U : 0x01010101U);
  return made_from(words, DType::kInt32, words.shape(), [&](const uint8_t* from, uint8_t* to) {
    for (int64_t i = 0; i < words.numel(); ++i)
      reinterpret_cast<uint32_t*>(to)[i] = read_at<uint32_t>(from, i) + addend;
  });
}

Tensor words_from_awq(const Tensor& awq) {
  const int64_t inputs = awq.shape()[0];
  const int64_t across = awq.shape()[1];
  const int64_t down = words_for(inputs, 4);
  return made_from(awq, DType::kInt32, {8 * across, down}, [=](const uint8_t* from, uint8_t* to) {
    for_each_in_tiles(down, across, [=](int64_t row, int64_t col) {
      std::array<uint32_t, 8> square{};
      for (int64_t i = 0; i < lesser<int64_t>(8, inputs - 8 * row); ++i)
        square[static_cast<size_t>(i)] = read_at<uint32_t>(from, (8 * row + i) * across + col);
      transpose_nibbles(square);
      for (size_t i = 0; i < 8; ++i)
        reinterpret_cast<uint32_t*>(to)[(8 * col + kAwqOrder[i]) * down + row] = square[i];
    });
  });
}

Tensor awq_from_words(const Tensor& words) {
  const int64_t across = words.shape()[0] / 8;
  const int64_t down = words.shape()[1];
  return made_from(words, DType::kInt32, {8 * down, across}, [=](const uint8_t* from, uint8_t* to) {
    for_each_in_tiles(across, down, [=](int64_t col, int64_t row) {
      std::array<uint32_t, 8> square{};
      for (size_t i = 0; i < 8; ++i)
        square[i] = read_at<uint32_t>(from, (8 * col + kAwqOrder[i]) * down + row);
      transpose_nibbles(square);
      for (int64_t i = 0; i < 8; ++i)
        reinterpret_cast<uint32_t*>(to)[(8 * row + i) * across + col] = square[static_cast<size_t>(i)];
    });
  });
}

}  // namespace nybble::checkpoint
