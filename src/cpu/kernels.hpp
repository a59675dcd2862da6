#pragma once

// What the sources in kernels/ export. They are compiled once for each instruction set and run on one thread;
// the files beside this one split the work.

#include "backend/backend.hpp"
#include "cpu/tiles.hpp"
#include "formats/affine.hpp"

namespace nybble::cpu {

/// The most values that one call of a codec's kernel takes, unless it is a `load` or a `store`. Every
/// block length of nf4, fp4 and dynamic8 divides it.
inline constexpr int kMaxRun = 4096;

/// Adjacent values of one row.
struct Run {
  int64_t row;
  int64_t col;
  int count;
};

/// Conversions, each bit for bit as the scalar reference has it.
struct Codec {
  /// From a floating type or an 8-bit float.
  void (*load)(const void* from, DType dtype, int64_t count, float* to);
  void (*store)(const float* from, int64_t count, void* to, DType dtype);
  /// Each element, less any zero point, times its step.
  void (*decode)(const QuantizedView& q, Run run, float* to);
  /// In magnitude. NaN does.
  bool (*any_exceeds)(const float* values, int count, float limit);
  /// The greatest of their magnitude_bits.
  uint32_t (*largest)(const Source& x, Run run, bool skip_non_finite);
  /// Codes and scales, from the start of a block. For flat formats the run may go on into later rows.
  void (*encode_blocks)(const Source& x, const QuantizedView& q, ScaleRule rule, Run run);
  void (*encode_fp8)(const Source& x, const QuantizedView& q, float scale, Run run);

  // For int4 and int8, on values that `read` has fetched. They lie in one block.

  /// Source::at of each.
  void (*read)(const Source& x, Run run, float* to);
  affine::Extremes (*extremes)(const float* values, int count);
  /// The sum of affine::Encoder::error. `dtype` is the source's.
  uint64_t (*integer_error)(const float* values, int count, const QuantizedView& q, DType dtype,
                            affine::Fit fit, float unit);
  /// Writes the codes of `run`, which starts at a byte.
  void (*encode_integers)(const float* values, Run run, const QuantizedView& q, DType dtype, affine::Fit fit);
};

/// A product goes through K in chunks of this many columns.
inline constexpr int kChunkCols = 256;
/// The shortest stretch of columns that tiles let share a scale.
inline constexpr int kLeastSpan = 16;
inline constexpr int kMaxPanelRows = 64;

// A bfloat16 multiplier meets no subnormal if activations and scales are at least this large: the least
// element is 2^-16, and a product's last place is 2^-14 of it.
inline constexpr int kLeastActivationExponent = -64;
inline constexpr int kLeastScaleExponent = -32;

/// A multiplier may read activations, and write sums, for tokens up to the next multiple of this.
inline constexpr int kTokenPadding = 16;

/// One thread's memory for a product.
struct alignas(64) Workspace {
  static constexpr int kScales = kChunkCols / kLeastSpan * kStripRows;

  float scales[2 * kScales];  ///< A chunk's scales, then the zero point of each.
  uint32_t panel[kChunkCols * kMaxPanelRows];
};

/// sums[t][n] += x[t, cols] * w[first_row + n, cols] for one strip and some whole chunks, without the global
/// scale. Sums for rows past the end of the matrix mean nothing.
struct StripProduct {
  const PackedView& w;
  int64_t matrix;
  int64_t first_row;  ///< Within the matrix.
  int64_t first_col;
  int64_t end_col;
  int tokens;
  int peers;  ///< These tokens and those that another multiplier took. Bits may depend on this count alone.
  const uint8_t* x;  ///< [chunk][token] from `first_col`: kChunkCols operands, or their split form.
  int64_t x_chunk_bytes;
  bool x_was_bfloat16;  ///< Then a code book may be rounded to bfloat16 too.
  float* sums;          ///< [tokens][kStripRows]
  Workspace& workspace;
  const Codec& codec;
};

/// One thread's share of `gemm`: sums[strip][token][line] += a[token] * b[line], over all of K. As in
/// `linear`, the lines of `a` are called tokens, and those of `b` lie in strips.
struct GemmBlock {
  /// With no more, a product is bound by reading `b`.
  static constexpr int kFewTokens = 16;
  static constexpr int kMaxTokens = 256;
  static constexpr int kMaxLines = 512;
  static constexpr int kMaxLinesForFewTokens = 1024;

  struct alignas(64) Memory {
    float x[(kMaxTokens + kTokenPadding) * kChunkCols];
    uint32_t panels[(kChunkCols + 1) * kMaxLines];
    float sums[kMaxTokens * kMaxLines];
  };

  const Gemm& problem;
  int64_t first_token;
  int tokens;
  int64_t first_line;
  int lines;
  Memory& memory;
  const Codec& codec;
};

struct Multiplier {
  std::string_view name;
  /// float32, or bfloat16 for a narrow multiplier. That needs tiles and, unless it has a `split`, takes
  /// subnormals for zero.
  DType operand;
  void (*multiply)(const StripProduct& product);
  /// Only a float32 multiplier has one.
  void (*multiply_block)(const GemmBlock& block) = nullptr;
  /// Whether a narrow multiplier is exact for the token `x`, and, unless `at_any_cost`, faster than float32.
  bool (*takes)(const uint16_t* x, const QuantizedView& w, int peers, bool at_any_cost) = nullptr;
  /// If set, it takes only 4-bit weights, and each chunk of a token in the `split_bytes` that this writes.
  void (*split)(const uint16_t* x, int cols, Format format, int peers, void* to) = nullptr;
  int split_bytes = 0;
};

}  // namespace nybble::cpu
