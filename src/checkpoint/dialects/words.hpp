#pragma once

// Integer dialects pack unsigned fields of 4 or 8 bits into int32 words, from the lowest bits up. A field is
// its signed value plus half its range. That is how nybble holds int4, but its int8 is signed.
//
// Tensors here are on the CPU and contiguous, but need not be aligned. One without memory gives one without.

#include "core/math.hpp"
#include "formats/block_formats.hpp"
#include "nybble/quantized.hpp"

namespace nybble::checkpoint {

inline constexpr int64_t words_for(int64_t fields, int64_t bits) { return ceil_div(fields * bits, 32); }

/// The field that stands for zero under symmetric quantization.
inline uint8_t middle_field(Format format) { return static_cast<uint8_t>(1 << (code_bits(format) - 1)); }

/// With the last two axes swapped, in new memory. Elements have 1, 2 or 4 bytes.
Tensor transposed_copy(const Tensor& tensor);

/// The first `count` fields in each row of `words`, as one uint8 each.
Tensor fields_of(const Tensor& words, Format format, int64_t count);

/// The inverse. Each row is padded with zeros to a whole word.
Tensor words_of(const Tensor& fields, Format format);

/// Each byte plus `amount`, modulo 256, as a type of one byte.
Tensor plus(const Tensor& bytes, int amount, DType dtype = DType::kUInt8);

/// With the two halves of each byte exchanged.
Tensor swapped_nibbles(const Tensor& bytes);

/// From 4-bit fields in two's complement to unsigned ones.
Tensor from_signed_nibbles(const Tensor& words);

/// Whether every byte is from `least` to `least + span`, modulo 256.
bool all_within(const Tensor& bytes, int least, int span = 0);

/// nybble's codes from words that are packed along rows of `cols` weights. A view if they are the same bytes.
Tensor codes_from_words(const Tensor& words, Format format, int64_t cols);
Tensor words_from_codes(const Tensor& codes, Format format);

/// Between fields of one byte each and nybble's zero points.
Tensor zero_points_from_fields(const Tensor& fields, Format format);
Tensor fields_from_zero_points(const Tensor& zero_points, Format format);

/// GPTQ's first version subtracts 1 from every zero point. This adds `amount` to each field of each word, in
/// one addition, so that a carry passes to the next field.
Tensor plus_in_each_field(const Tensor& words, Format format, int amount);

/// Between AWQ's words, [K, N / 8] with interleaved outputs, and words that are packed along rows, [N, K /
/// 8]. Any K is padded to a multiple of 8 on the way there, and must be one on the way back.
Tensor words_from_awq(const Tensor& awq);
Tensor awq_from_words(const Tensor& words);

}  // namespace nybble::checkpoint
