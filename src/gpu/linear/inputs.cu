#include "gpu/eight.hpp"
#include "gpu/linear/inputs.hpp"
#include "gpu/linear/terms.hpp"

namespace nybble::gpu {
namespace {

constexpr int kChunkCols = 8;
constexpr int kFoldedRun = 8;  ///< The tokens of one unit of sums.

/// A thread makes `kEach` chunks of a row that is padded with zeros to whole tiles.
template <int kThreads, int kEach>
struct RowChunks {
  int64_t stride;
  uint32_t row_blocks = static_cast<uint32_t>(ceil_div(stride, kChunkCols * kThreads * kEach));

  [[nodiscard]] NYBBLE_DEVICE int64_t row() const { return block_index() / row_blocks; }
  [[nodiscard]] NYBBLE_DEVICE int64_t col(int chunk = 0) const {
    return ((int64_t{block_index() % row_blocks} * kEach + chunk) * kThreads + thread_index()) * kChunkCols;
  }
};

/// See input_blocks.hpp. A scale of zero, infinity or NaN enters whole.
struct CutScale {
  float power;
  float mantissa = 1;

  NYBBLE_DEVICE explicit CutScale(float scale) : power(scale) {
    constexpr int kMostExponent = 100;  // Under it, no element overflows or becomes subnormal.
    if (scale == 0 || !is_finite(scale)) return;
    const int exponent = static_cast<int>(magnitude_bits(scale) >> 23) - 127;
    const int kept = greater(lesser(exponent, kMostExponent), -kMostExponent);
    power = power_of_two(kept);
    mantissa = scale * power_of_two(-kept);
  }
};

/// Without blocks, a token has one scale, which goes to `x_blocks.mantissas` as it is.
template <class F>
struct DecodeElements {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerMultiprocessor = 8;
  static constexpr int kEach = 4;  // loaded together, so that the whole grid is resident at once
  using Codes = std::conditional_t<F::kBits == 4, uint32_t, uint64_t>;
  static_assert(!F::facts().high_nibble_first);

  QuantizedView q;
  RowChunks<kThreads, kEach> chunks;
  void* values;
  InputBlocks x_blocks;
  int64_t blocks_per_row = q.blocks_per_row();
  bool are_aligned = q.cols % kChunkCols == 0 && is_aligned(q.codes, sizeof(Codes));

  NYBBLE_DEVICE void operator()() const {
    const int64_t row = chunks.row();
    const int64_t first_block = q.block_rows == 1 ? row * blocks_per_row : q.scale_index<F>(row, 0);
    const auto block_of = [&](int64_t col) {
      return first_block + (x_blocks.exist() ? lesser(col >> x_blocks.shift, blocks_per_row - 1) : 0);
    };
    release_successor();
    wait_for_predecessor();
    Codes codes[kEach];
    float scales[kEach];
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      codes[i] = codes_at(row, chunks.col(i));
      scales[i] = q.scale<F>(block_of(chunks.col(i)));
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int64_t col = chunks.col(i);
      if (col >= chunks.stride) return;
      const CutScale cut(x_blocks.exist() ? scales[i] : 1);
      at<Chunk>(values, (row * chunks.stride + col) * 2) =
          decoded(codes[i], q.zero<F>(block_of(col)), cut.power, q.cols - col);
      if (!x_blocks.exist()) {
        if (col == 0) x_blocks.mantissas[row] = scales[i];
      } else if (col >> x_blocks.shift << x_blocks.shift == col) {
        const CutScale next(q.scale<F>(block_of(col + (1 << x_blocks.shift))));
        x_blocks.mantissas[x_blocks.place_of(row, col)] = cut.mantissa;
        x_blocks.ratios[x_blocks.place_of(row, col)] = divide_roughly(cut.mantissa, next.mantissa);
      }
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Codes codes_at(int64_t row, int64_t col) const {
    const int64_t first = row * q.code_cols<F>() + col;
    if (are_aligned && col < q.cols) return at<Codes>(q.codes, first / kChunkCols * sizeof(Codes));
    Codes codes = 0;
    NYBBLE_NO_UNROLL
    for (int i = 0; i < kChunkCols && col + i < q.cols; ++i)
      codes |= Codes{q.code<F>(first + i)} << i * F::kBits;
    return codes;
  }

  /// `count` columns are left in the row.
  static NYBBLE_DEVICE Chunk decoded(Codes codes, float zero, float power, int64_t count) {
    Eight<BFloat16> eight;
    NYBBLE_UNROLL
    for (int i = 0; i < kChunkCols; ++i) {
      const auto code = static_cast<uint32_t>(codes >> i * F::kBits) & ((1U << F::kBits) - 1);
      if constexpr (HasIntegerCodes<F>)
        eight.values[i] = (static_cast<float>(F::decode(code)) - zero) * power;
      else
        eight.values[i] = F::Element::decode(code) * power;
      if (i >= count) eight.values[i] = 0;
    }
    return eight.rounded();
  }
};

/// Tokens go in runs: the first terms of a run, then its second terms, and so on.
struct SplitInput {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 4;
  using Chunks = RowChunks<kThreads, 1>;

  Rows x;
  int64_t tokens;
  int64_t cols;
  int terms;
  int run;  ///< A power of two.
  Chunks chunks;
  void* values;
  Groups groups;
  int experts;
  int32_t* offsets;  ///< The groups', counting terms. Bad ones stay bad.
  bool are_aligned_floats =
      x.dtype == DType::kFloat32 && x.stride % 4 == 0 && is_aligned(x.data, sizeof(Chunk));

  NYBBLE_DEVICE void operator()() const {
    const int64_t token = chunks.row();
    const int64_t col = chunks.col();
    release_successor();
    wait_for_predecessor();
    for (int64_t expert = grid_thread_index(); expert < experts; expert += grid_threads())
      offsets[expert] =
          static_cast<int32_t>(greater<int64_t>(lesser(groups.end_of(expert), tokens + 1), -1) * terms);
    if (col >= chunks.stride) return;
    float rest[kChunkCols];
    if (are_aligned_floats && token < tokens && col + kChunkCols <= cols) {
      const auto halves = at<std::array<Chunk, 2>>(x.data, (token * x.stride + col) * 4);
      NYBBLE_UNROLL
      for (int i = 0; i < kChunkCols; ++i) rest[i] = float_of(halves[i / 4].word[i % 4]);
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kChunkCols; ++i)
        rest[i] = token < tokens && col + i < cols ? value_at(x, token, col + i) : 0;
    }
    int64_t row = (token & -run) * terms + (token & (run - 1));
    NYBBLE_NO_UNROLL
    for (int term = 0; term < terms; ++term, row += run) {
      Chunk chunk{};
      NYBBLE_UNROLL
      for (int i = 0; i < kChunkCols; ++i) chunk.word[i / 2] |= take_term(rest[i]) << (i % 2 * 16);
      at<Chunk>(values, (row * chunks.stride + col) * 2) = chunk;
    }
  }

  /// Truncating never overflows, and gives all terms one sign.
  static NYBBLE_DEVICE uint32_t take_term(float& rest) {
    const uint32_t bits = is_nan(rest) ? bits_of(kNan) : bits_of(rest);
    rest = is_finite(rest) ? (rest - float_of(bits & 0xFFFF0000)) * kTermRatio : 0;
    return bits >> 16;
  }
};

/// At most, in a decoded value.
int significant_bits(const QuantizedView& q) {
  constexpr int kOfFloat32 = 24;
  const FormatFacts facts = facts_of(q.format);
  if (facts.has_code_book()) return kOfFloat32;
  const int of_element = q.has_zero_points || q.format == Format::kInt8 ? 8 : 4;
  return lesser(of_element + mantissa_bits(q.scale_dtype) + 1, kOfFloat32);
}

/// Points `x` to its elements, and `x_blocks` to their factors.
std::shared_ptr<void> decode(Input& x, InputBlocks& x_blocks, const Stream& stream) {
  const QuantizedView& q = *x.codes;
  const int64_t stride = round_up(q.cols, kTileCols);
  const int64_t value_bytes = q.total_rows() * stride * 2;
  x_blocks.tokens = static_cast<int>(round_up(q.total_rows(), InputBlocks::kRun));
  const int64_t factors = x_blocks.tokens * q.blocks_per_row();
  std::shared_ptr<void> memory = stream.scratch(value_bytes + 2 * factors * size_of(DType::kFloat32));
  x_blocks.mantissas = reinterpret_cast<float*>(static_cast<uint8_t*>(memory.get()) + value_bytes);
  x_blocks.ratios = x_blocks.mantissas + factors;
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::kBlocking == Blocking::kRectangles) {
      const DecodeElements<F> kernel{q, {stride}, memory.get(), x_blocks};
      launch(kernel, {.blocks = q.total_rows() * kernel.chunks.row_blocks, .overlaps = true}, stream);
    }
  });
  x = {.values = {memory.get(), DType::kBFloat16, stride}};
  return memory;
}

}  // namespace

bool has_elements_apart(const QuantizedView* q) {
  return q != nullptr && blocking_of(q->format) == Blocking::kRectangles && q->group_index == nullptr &&
         q->numel() > 0;
}

std::shared_ptr<void> decode_elements(Input& x, const Stream& stream) {
  if (!has_elements_apart(x.codes) || x.codes->blocks_per_row() > 1) return {};
  InputBlocks whole_rows;
  std::shared_ptr<void> memory = decode(x, whole_rows, stream);
  x.scale = {.data = whole_rows.mantissas, .rows_each = 1};
  return memory;
}

std::shared_ptr<void> decode_x_blocks(Problem& p, const Stream& stream) {
  return decode(p.x, p.x_blocks, stream);
}

void drop_terms_for_x_blocks(Problem& p) {
  p.terms = {};
  p.x.values.dtype = DType::kBFloat16;
}

void choose_terms(Problem& p, const QuantizedView* quantized_x) {
  const DType dtype = p.x.values.dtype;
  const PackHints& hints = p.w.hints;
  // Beside a quantized `x` a weight may be rounded to bfloat16, whatever that decodes to.
  const bool keeps_weights = quantized_x == nullptr && facts_of(p.w.quantized.format).rounds_weights();
  if (hints.fit(dtype) != Fit::kNone || hints.in_bfloat16 == Fit::kNone ||
      p.tokens > kMaxTokens / (kMostTerms + 1))
    return;
  p.keeps_weights = keeps_weights;
  p.terms.count =
      ceil_div(quantized_x != nullptr ? significant_bits(*quantized_x) : mantissa_bits(dtype) + 1, 8);
  // An expert's tokens need not begin with a run.
  if (!has_elements_apart(p.x.codes) || p.groups.exist()) return;
  const int64_t cols = p.x.codes->block_cols;
  if (cols >= kTileCols && std::has_single_bit(static_cast<uint64_t>(cols)))
    p.x_blocks.shift = floor_log2(cols);
}

bool folds_terms(const Kernel& kernel, const Problem& p) {
  // An expert's tokens need not begin with a run.
  return kernel.takes_terms == TakesTerms::kFolding && !p.groups.exist();
}

int launches_for_terms(const Kernel& kernel, const Problem& p) {
  return kernel.takes_terms == TakesTerms::kFolding ? 1 : p.weight_terms();
}

Problem with_terms_as_tokens(const Kernel& kernel, const Problem& p) {
  Problem stacked = p;
  if (folds_terms(kernel, p)) {
    stacked.tokens = round_up(p.tokens, kFoldedRun) * p.terms.count;
    stacked.terms.tokens = static_cast<int>(p.tokens);
  } else {
    stacked.tokens = p.tokens * p.terms.count;
    stacked.terms = {};
    stacked.x = {.values = {.dtype = DType::kBFloat16}};
  }
  return stacked;
}

std::shared_ptr<void> split_input(const Problem& p, Problem& stacked, const Stream& stream) {
  const bool is_folded = stacked.terms.count > 1;
  const SplitInput::Chunks chunks{round_up(p.w.quantized.cols, kTileCols)};
  const int experts = p.groups.exist() ? static_cast<int>(p.w.quantized.matrices) : 0;
  const int64_t value_bytes = stacked.tokens * chunks.stride * 2;
  std::shared_ptr<void> memory = stream.scratch(value_bytes + experts * size_of(DType::kInt32));
  auto* offsets = reinterpret_cast<int32_t*>(static_cast<uint8_t*>(memory.get()) + value_bytes);
  launch(SplitInput{p.x.values, p.tokens, p.w.quantized.cols, p.terms.count, is_folded ? kFoldedRun : 1,
                    chunks, memory.get(), p.groups, experts, offsets},
         {.blocks = stacked.tokens / p.terms.count * chunks.row_blocks, .overlaps = true}, stream);
  const Rows values{memory.get(), DType::kBFloat16, chunks.stride};
  (is_folded ? stacked.terms.values : stacked.x.values) = values;
  if (experts > 0) stacked.groups = {offsets};
  return memory;
}

}  // namespace nybble::gpu
