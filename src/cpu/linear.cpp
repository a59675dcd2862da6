// linear and grouped_linear. Tokens go in batches: their activations are laid out for the multiplier once,
// then threads share out the products of a segment of tokens and a strip of weight rows. How the work is cut
// depends on the shapes alone, and one thread sums over all of K, so the thread count changes no bit.

#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

/// Enough to hide decoding the weights, while a chunk of activations still fits the second-level cache.
constexpr int64_t kSegmentTokens = 256;
/// Bounds the scratch memory.
constexpr int64_t kBatchTokens = 1024;

// A bfloat16 multiplier meets no subnormal if activations and scales are at least this large: the least
// element is 2^-16, and a product's last place is 2^-14 of it.
constexpr int kLeastActivationExponent = -64;
constexpr int kLeastScaleExponent = -32;

/// Adjacent tokens that use one matrix.
struct Segment {
  int64_t matrix;
  int64_t first;
  int64_t tokens;
};

void fill_rows(const Linear& p, int64_t first, float value) {
  for (int64_t token = first; token < p.tokens; ++token) {
    for (int64_t n = 0; n < p.w.encoded.rows; ++n)
      store_float(p.y.data, p.y.dtype, token * p.y.stride + n, value);
  }
}

bool offsets_are_valid(const Linear& p) {
  int64_t previous = 0;
  for (int64_t expert = 0; expert < p.w.encoded.matrices; previous = p.offset(expert++)) {
    if (p.offset(expert) < previous) return false;
  }
  return previous <= p.tokens;
}

std::vector<Segment> cut_into_segments(const Linear& p) {
  std::vector<Segment> segments;
  int64_t first = 0;
  for (int64_t matrix = 0; matrix < p.w.encoded.matrices; ++matrix) {
    const int64_t end = p.offsets != nullptr ? p.offset(matrix) : p.tokens;
    for (int64_t left = ceil_div(end - first, kSegmentTokens); left > 0; --left) {
      segments.push_back({matrix, first, (end - first) / left});
      first += segments.back().tokens;
    }
  }
  return segments;
}

bool holds_tiny_bfloat16(const uint16_t* values, int64_t count) {
  constexpr uint16_t kLeast = (127 + kLeastActivationExponent) << 7;
  uint16_t found = 0;
  for (int64_t i = 0; i < count; ++i)
    found |= static_cast<uint16_t>((values[i] & 0x7FFF) - 1) < kLeast - 1 ? 1 : 0;
  return found != 0;
}

template <class Apply>
void scale_sums(float* sums, int64_t count, bool divides, Apply factor) {
  for (int64_t n = 0; n < count; ++n) sums[n] = Global{factor(n), divides}.apply(sums[n]);
}

/// Adjacent segments, whose activations are laid out together.
class Batch {
 public:
  Batch(const Linear& problem, std::span<const Segment> segments, const Multiplier& multiplier,
        const Call& call)
      : p_(problem),
        q_(problem.w.encoded),
        segments_(segments),
        multiplier_(multiplier),
        codec_(instruction_set_for(call).codec),
        first_(segments.front().first),
        tokens_(segments.back().first + segments.back().tokens - first_),
        chunks_(ceil_div(q_.cols, kChunkCols)),
        token_bytes_(kChunkCols * size_of(multiplier.operand)),
        team_(call, tokens_ * q_.rows / 4 * q_.cols),
        layout_team_(call, tokens_ * q_.cols),
        worker_bytes_(int64_t{sizeof(Workspace)} +
                      lesser(tokens_, kSegmentTokens) * kStripRows * int64_t{sizeof(float)}),
        scratch_(cpu_backend().scratch(static_cast<size_t>(x_bytes() + team_.size() * worker_bytes_), call)),
        flushed_(static_cast<size_t>(tokens_)) {}

  void run() {
    layout_team_.for_each(tokens_, [this](int64_t token, int /*worker*/) { lay_out(token); });
    const int64_t strips = ceil_div(q_.rows, kStripRows);
    team_.for_each(std::ssize(segments_) * strips, [&](int64_t index, int worker) {
      multiply(segments_[index / strips], index % strips * kStripRows, worker);
    });
  }

  /// Whether the multiplier may have taken part of this token for zero.
  [[nodiscard]] bool flushed(int64_t token) const { return flushed_[token - first_] != 0; }

 private:
  [[nodiscard]] int64_t x_bytes() const { return chunks_ * tokens_ * token_bytes_; }
  [[nodiscard]] uint8_t* memory() const { return static_cast<uint8_t*>(scratch_.get()); }

  void lay_out(int64_t token) {
    const int64_t size = size_of(p_.x.dtype);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const int64_t cols = lesser<int64_t>(kChunkCols, q_.cols - chunk * kChunkCols);
      const void* from = static_cast<const uint8_t*>(p_.x.data) +
                         ((first_ + token) * p_.x.stride + chunk * kChunkCols) * size;
      void* to = memory() + (chunk * tokens_ + token) * token_bytes_;
      if (multiplier_.operand == DType::kFloat32) {
        codec_.load(from, p_.x.dtype, cols, static_cast<float*>(to));
      } else {
        std::memcpy(to, from, static_cast<size_t>(cols * size));
        if (holds_tiny_bfloat16(static_cast<const uint16_t*>(from), cols)) flushed_[token] = 1;
      }
    }
  }

  void multiply(Segment segment, int64_t first_row, int worker) const {
    void* own = memory() + x_bytes() + worker * worker_bytes_;
    auto* workspace = new (own) Workspace;
    auto* sums = reinterpret_cast<float*>(workspace + 1);
    multiplier_.multiply({.w = p_.w,
                          .matrix = segment.matrix,
                          .first_row = first_row,
                          .tokens = static_cast<int>(segment.tokens),
                          .x = memory() + (segment.first - first_) * token_bytes_,
                          .x_chunk_bytes = tokens_ * token_bytes_,
                          .x_was_bfloat16 = p_.x.dtype == DType::kBFloat16,
                          .sums = sums,
                          .workspace = *workspace,
                          .codec = codec_});
    finish(segment, first_row, sums);
  }

  /// Applies the global scales and the bias, and rounds into `y`.
  void finish(Segment segment, int64_t first_row, float* sums) const {
    const int64_t rows = lesser<int64_t>(kStripRows, q_.rows - first_row);
    const int64_t row = segment.matrix * q_.rows + first_row;
    float globals[kStripRows];
    float bias[kStripRows];
    for (int64_t n = 0; n < rows; ++n) globals[n] = q_.global.at(row + n).value;
    if (p_.bias != nullptr) {
      codec_.load(static_cast<const uint8_t*>(p_.bias) + row * size_of(p_.bias_dtype), p_.bias_dtype, rows,
                  bias);
    }
    const int64_t size = size_of(p_.y.dtype);
    for (int64_t token = segment.first; token < segment.first + segment.tokens; ++token, sums += kStripRows) {
      if (q_.global.data != nullptr)
        scale_sums(sums, rows, q_.global.divides, [&](int64_t n) { return globals[n]; });
      if (p_.x_scale.data != nullptr) {
        const Global scale = p_.x_scale.at(token);
        scale_sums(sums, rows, scale.divides, [&](int64_t) { return scale.value; });
      }
      if (p_.bias != nullptr) std::transform(sums, sums + rows, bias, sums, std::plus());
      codec_.store(sums, rows, static_cast<uint8_t*>(p_.y.data) + (token * p_.y.stride + first_row) * size,
                   p_.y.dtype);
    }
  }

  const Linear& p_;
  const Encoded& q_;
  std::span<const Segment> segments_;
  const Multiplier& multiplier_;
  const Codec& codec_;
  int64_t first_;
  int64_t tokens_;
  int64_t chunks_;
  int64_t token_bytes_;  ///< Of one token in one chunk.
  Team team_;
  Team layout_team_;
  int64_t worker_bytes_;
  std::shared_ptr<void> scratch_;  ///< The activations, then each worker's Workspace and sums.
  std::vector<uint8_t> flushed_;
};

void multiply_batch(const Linear& p, std::span<const Segment> segments, const InstructionSet& set,
                    const Call& call) {
  const bool in_bfloat16 = set.bfloat16_multiplier != nullptr && p.x.dtype == DType::kBFloat16 &&
                           p.w.tiles != nullptr &&
                           p.w.tiling.top_exponent - p.w.tiling.exponent_span >= kLeastScaleExponent;
  Batch batch(p, segments, in_bfloat16 ? *set.bfloat16_multiplier : set.multiplier, call);
  batch.run();
  // These are rare. Each is redone alone, so that its bits do not depend on how many others there are.
  for (const Segment& segment : segments) {
    for (int64_t token = segment.first; token < segment.first + segment.tokens; ++token) {
      const Segment alone{segment.matrix, token, 1};
      if (batch.flushed(token)) Batch(p, {&alone, 1}, set.multiplier, call).run();
    }
  }
}

}  // namespace

void linear(const Linear& problem, const Call& call) {
  const InstructionSet& set = instruction_set_for(call);
  if (problem.offsets != nullptr) {
    if (!offsets_are_valid(problem)) return fill_rows(problem, 0, kNan);
    fill_rows(problem, problem.offset(problem.w.encoded.matrices - 1), 0);
  }
  const std::vector<Segment> segments = cut_into_segments(problem);
  for (auto begin = segments.begin(); begin != segments.end();) {
    const auto end = std::find_if(begin, segments.end(), [&](const Segment& segment) {
      return segment.first + segment.tokens - begin->first > kBatchTokens;
    });
    multiply_batch(problem, {begin, end}, set, call);
    begin = end;
  }
}

}  // namespace nybble::cpu
