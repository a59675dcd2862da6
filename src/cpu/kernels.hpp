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

/// One thread's share of `gemm`, widened to float32. Entries past the edges hold anything.
struct alignas(64) GemmBlock {
  static constexpr int kLines = 128;
  static constexpr int kDepth = 64;

  float a[kDepth][kLines];
  float b[kDepth][kLines];
  float sums[kLines][kLines];
};

/// Conversions, each bit for bit as the scalar reference has it.
struct Codec {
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
inline constexpr int kMaxPanelRows = 32;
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
  const uint8_t* x;  ///< [chunk][token] from `first_col`: kChunkCols operands, or their split form.
  int64_t x_chunk_bytes;
  bool x_was_bfloat16;  ///< Then a code book may be rounded to bfloat16 too.
  float* sums;          ///< [tokens][kStripRows]
  Workspace& workspace;
  const Codec& codec;
};

struct Multiplier {
  /// float32, or bfloat16 for one that needs tiles and, unless it has a `split`, takes subnormals for zero.
  DType operand;
  int least_tokens;  ///< With fewer, a float32 multiplier is faster.
  void (*multiply)(const StripProduct& product);
  /// Adds a * b to the block's sums. Only a float32 multiplier needs one.
  void (*multiply_block)(GemmBlock& block, int rows, int cols, int depth) = nullptr;
  /// If set, it takes only 4-bit weights, and each chunk of a token in the `split_bytes` that this writes.
  /// `alone` promises that every product will have one token.
  void (*split)(const uint16_t* x, int cols, Format format, bool alone, void* to) = nullptr;
  int split_bytes = 0;
};

}  // namespace nybble::cpu
