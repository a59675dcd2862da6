#include "gpu/linear/inputs.hpp"
#include "gpu/linear/terms.hpp"

namespace nybble::gpu {
namespace {

constexpr int kChunkCols = 8;
constexpr int kInputThreads = 256;
constexpr int kFoldedRun = 8;  ///< The tokens of one unit of sums.

/// A thread makes one chunk of a row that is padded with zeros to whole tiles.
struct RowChunks {
  int64_t stride;
  uint32_t row_blocks = static_cast<uint32_t>(ceil_div(stride, kChunkCols* kInputThreads));

  [[nodiscard]] NYBBLE_DEVICE int64_t row() const { return block_index() / row_blocks; }
  [[nodiscard]] NYBBLE_DEVICE int64_t col() const {
    return (int64_t{block_index() % row_blocks} * kInputThreads + thread_index()) * kChunkCols;
  }
};

template <class F>
struct DecodeElements {
  static constexpr int kThreads = kInputThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  QuantizedView q;
  RowChunks chunks;
  void* values;
  float* scales;

  NYBBLE_DEVICE void operator()() const {
    const int64_t row = chunks.row();
    const int64_t col = chunks.col();
    release_successor();
    wait_for_predecessor();
    if (col >= chunks.stride) return;
    const int64_t block = q.block_rows == 1 ? row : q.scale_index<F>(row, 0);
    const float zero = q.zero<F>(block);
    float elements[kChunkCols];
    NYBBLE_UNROLL
    for (int i = 0; i < kChunkCols; ++i) {
      const uint32_t code = q.code<F>(row * q.code_cols<F>() + lesser(col + i, q.cols - 1));
      elements[i] = col + i < q.cols ? element(code) - zero : 0;
    }
    Chunk chunk;
    NYBBLE_UNROLL
    for (int i = 0; i < 4; ++i) chunk.word[i] = round_pair<BFloat16>(elements[2 * i], elements[2 * i + 1]);
    if (col == 0) scales[row] = q.scale<F>(block);
    at<Chunk>(values, (row * chunks.stride + col) * 2) = chunk;
  }

  static NYBBLE_DEVICE float element(uint32_t code) {
    if constexpr (HasIntegerCodes<F>)
      return static_cast<float>(F::decode(code));
    else
      return F::Element::decode(code);
  }
};

/// Tokens go in runs: the first terms of a run, then its second terms, and so on.
struct SplitInput {
  static constexpr int kThreads = kInputThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  Rows x;
  int64_t tokens;
  int64_t cols;
  int terms;
  int run;  ///< A power of two.
  RowChunks chunks;
  void* values;
  Groups groups;
  int experts;
  int32_t* offsets;  ///< The groups', counting terms. Bad ones stay bad.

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
    NYBBLE_UNROLL
    for (int i = 0; i < kChunkCols; ++i)
      rest[i] = token < tokens && col + i < cols ? value_at(x, token, col + i) : 0;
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

}  // namespace

std::shared_ptr<void> decode_elements(Input& x, const Stream& stream) {
  if (x.codes == nullptr) return {};
  const QuantizedView& q = *x.codes;
  if (blocking_of(q.format) != Blocking::kRectangles || q.block_cols < q.cols || q.group_index != nullptr ||
      q.numel() == 0)
    return {};
  const RowChunks chunks{round_up(q.cols, kTileCols)};
  const int64_t value_bytes = q.total_rows() * chunks.stride * 2;
  std::shared_ptr<void> memory = stream.scratch(value_bytes + q.total_rows() * size_of(DType::kFloat32));
  auto* scales = reinterpret_cast<float*>(static_cast<uint8_t*>(memory.get()) + value_bytes);
  visit_format(q.format, [&]<class F>(F) {
    if constexpr (F::kBlocking == Blocking::kRectangles) {
      launch(DecodeElements<F>{q, chunks, memory.get(), scales},
             {.blocks = q.total_rows() * chunks.row_blocks, .overlaps = true}, stream);
    }
  });
  x = {.values = {memory.get(), DType::kBFloat16, chunks.stride}, .scale = {.data = scales, .rows_each = 1}};
  return memory;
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
  const RowChunks chunks{round_up(p.w.quantized.cols, kTileCols)};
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
