// linear and grouped_linear. Tokens go in batches: their activations are laid out for the multiplier once,
// then threads share out the products of a segment of tokens and a strip of weight rows. Segments depend on
// the shapes alone, and one thread sums over all of K in order, so the thread count changes no bit.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "core/fail.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

/// Enough to hide decoding the weights, while a chunk of activations still fits the second-level cache.
constexpr int64_t kSegmentTokens = 256;
/// A slab is the activations of a few chunks. It stays in the second-level cache while several strips pass.
constexpr int64_t kSlabBytes = 256 << 10;
constexpr int64_t kMaxTaskStrips = 4;
/// Bounds the scratch memory.
constexpr int64_t kBatchTokens = 1024;

// A bfloat16 multiplier meets no subnormal if activations and scales are at least this large: the least
// element is 2^-16, and a product's last place is 2^-14 of it.
constexpr int kLeastActivationExponent = -64;
constexpr int kLeastScaleExponent = -32;

/// Sums leave out the global scales, so they can overflow where the result would not. Below this magnitude,
/// an activation does that only if it has a global scale of its own.
constexpr float kHugeActivation = 0x1p64F;

/// Adjacent tokens that use one matrix.
struct Segment {
  int64_t matrix;
  int64_t first;
  int64_t tokens;
};

int64_t most_tokens(std::span<const Segment> segments) {
  return std::ranges::max(segments, {}, &Segment::tokens).tokens;
}

void fill_rows(const Linear& p, int64_t first, float value) {
  for (int64_t token = first; token < p.tokens; ++token) {
    for (int64_t n = 0; n < p.w.quantized.rows; ++n)
      store_float(p.ending.y.data, p.ending.y.dtype, token * p.ending.y.stride + n, value);
  }
}

bool offsets_are_valid(const Linear& p) {
  int64_t previous = 0;
  for (int64_t expert = 0; expert < p.w.quantized.matrices; previous = p.groups.end_of(expert++)) {
    if (p.groups.end_of(expert) < previous) return false;
  }
  return previous <= p.tokens;
}

std::vector<Segment> cut_into_segments(const Linear& p) {
  std::vector<Segment> segments;
  int64_t first = 0;
  for (int64_t matrix = 0; matrix < p.w.quantized.matrices; ++matrix) {
    const int64_t end = p.groups.exist() ? p.groups.end_of(matrix) : p.tokens;
    for (int64_t left = ceil_div(end - first, kSegmentTokens); left > 0; --left) {
      const int64_t share = round_up(ceil_div(end - first, left), kTokenPadding);
      segments.push_back({matrix, first, lesser(share, end - first)});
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

/// Whether any is finite, and at least kHugeActivation.
bool holds_huge(const void* values, DType dtype, int64_t count) {
  const auto scan = [count]<class Bits>(const Bits* bits) {
    constexpr int kShift = 32 - 8 * sizeof(Bits);
    constexpr Bits kLeast = bits_of(kHugeActivation) >> kShift;
    constexpr Bits kRange = (kInfinityBits >> kShift) - kLeast;
    Bits found = 0;
    for (int64_t i = 0; i < count; ++i)
      found |= static_cast<Bits>((bits[i] & 0x7FFFFFFFU >> kShift) - kLeast) < kRange ? 1 : 0;
    return found != 0;
  };
  return dtype == DType::kBFloat16 ? scan(static_cast<const uint16_t*>(values))
                                   : dtype == DType::kFloat32 && scan(static_cast<const uint32_t*>(values));
}

bool are_all_finite(const float* sums, int64_t count) {
  uint32_t found = 0;
  for (int64_t n = 0; n < count; ++n) found |= is_finite(sums[n]) ? 0 : 1;
  return found == 0;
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
        q_(problem.w.quantized),
        segments_(segments),
        multiplier_(multiplier),
        call_(call),
        codec_(instruction_set_for(call).codec),
        first_(segments.front().first),
        tokens_(segments.back().first + segments.back().tokens - first_),
        most_tokens_(most_tokens(segments)),
        chunks_(ceil_div(q_.cols, kChunkCols)),
        token_bytes_(multiplier.split != nullptr ? multiplier.split_bytes
                                                 : kChunkCols * size_of(multiplier.operand)),
        strip_sums_(round_up(most_tokens_, kTokenPadding) * kStripRows),
        flushed_(static_cast<size_t>(tokens_)),
        overflows_(static_cast<size_t>(tokens_)) {}

  void run() {
    const Team team(call_, tokens_ * q_.rows / 4 * q_.cols);
    const int64_t strips = ceil_div(q_.rows, kStripRows);
    // Strips share a task only to share slabs, and only while that leaves every thread several tasks.
    const bool in_slabs = slab_chunks(most_tokens_) < chunks_;
    const int64_t spare = strips * std::ssize(segments_) / (8 * int64_t{team.size()});
    const int64_t task_strips = in_slabs ? std::clamp<int64_t>(spare, 1, kMaxTaskStrips) : 1;
    const int64_t segment_tasks = ceil_div(strips, task_strips);

    const int64_t x_bytes = (chunks_ * tokens_ + kTokenPadding) * token_bytes_;
    const int64_t worker_bytes =
        int64_t{sizeof(Workspace)} + task_strips * strip_sums_ * int64_t{sizeof(float)};
    const auto scratch =
        cpu_backend().scratch(static_cast<size_t>(x_bytes + team.size() * worker_bytes), call_);
    x_ = static_cast<uint8_t*>(scratch.get());

    Team(call_, tokens_ * q_.cols).for_each(tokens_, [this](int64_t token, int /*worker*/) {
      lay_out(token);
    });
    team.for_each(std::ssize(segments_) * segment_tasks, [&](int64_t task, int worker) {
      const int64_t first_row = task % segment_tasks * task_strips * kStripRows;
      multiply(segments_[task / segment_tasks], first_row,
               lesser(first_row + task_strips * kStripRows, q_.rows), x_ + x_bytes + worker * worker_bytes);
    });
  }

  /// Whether the multiplier may have taken part of this token for zero.
  [[nodiscard]] bool flushed(int64_t token) const { return flushed_[token - first_] != 0; }
  /// Whether one of this token's sums may have overflowed before its scales were applied.
  [[nodiscard]] bool may_overflow(int64_t token) const { return overflows_[token - first_] != 0; }

 private:
  [[nodiscard]] int64_t slab_chunks(int64_t tokens) const {
    return ceil_div(kSlabBytes, tokens * token_bytes_);
  }

  void lay_out(int64_t token) {
    const int64_t size = size_of(p_.x.values.dtype);
    for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
      const int64_t cols = lesser<int64_t>(kChunkCols, q_.cols - chunk * kChunkCols);
      const void* from = static_cast<const uint8_t*>(p_.x.values.data) +
                         ((first_ + token) * p_.x.values.stride + chunk * kChunkCols) * size;
      void* to = x_ + (chunk * tokens_ + token) * token_bytes_;
      if (holds_huge(from, p_.x.values.dtype, cols)) overflows_[token] = 1;
      if (multiplier_.operand == DType::kFloat32) {
        codec_.load(from, p_.x.values.dtype, cols, static_cast<float*>(to));
      } else if (multiplier_.split != nullptr) {
        multiplier_.split(static_cast<const uint16_t*>(from), static_cast<int>(cols), q_.format,
                          most_tokens_ == 1, to);
      } else {
        std::memcpy(to, from, static_cast<size_t>(cols * size));
        if (holds_tiny_bfloat16(static_cast<const uint16_t*>(from), cols)) flushed_[token] = 1;
      }
    }
  }

  /// `memory` is the worker's own: a Workspace, then the sums of each strip.
  void multiply(Segment segment, int64_t first_row, int64_t end_row, void* memory) {
    auto* workspace = new (memory) Workspace;
    const auto sums_at = [&](int64_t row) {
      return reinterpret_cast<float*>(workspace + 1) + (row - first_row) / kStripRows * strip_sums_;
    };
    for (int64_t row = first_row; row < end_row; row += kStripRows) {
      std::fill_n(sums_at(row), segment.tokens * kStripRows, 0.0F);
    }
    const int64_t slab = slab_chunks(segment.tokens);
    for (int64_t chunk = 0; chunk < chunks_; chunk += slab) {
      for (int64_t row = first_row; row < end_row; row += kStripRows) {
        multiplier_.multiply({.w = p_.w,
                              .matrix = segment.matrix,
                              .first_row = row,
                              .first_col = chunk * kChunkCols,
                              .end_col = lesser((chunk + slab) * kChunkCols, q_.cols),
                              .tokens = static_cast<int>(segment.tokens),
                              .x = x_ + (chunk * tokens_ + segment.first - first_) * token_bytes_,
                              .x_chunk_bytes = tokens_ * token_bytes_,
                              .x_was_bfloat16 = p_.x.values.dtype == DType::kBFloat16,
                              .sums = sums_at(row),
                              .workspace = *workspace,
                              .codec = codec_});
      }
    }
    for (int64_t row = first_row; row < end_row; row += kStripRows) finish(segment, row, sums_at(row));
  }

  /// Applies the global scales and the bias, and rounds into `y`.
  void finish(Segment segment, int64_t first_row, float* sums) {
    const int64_t rows = lesser<int64_t>(kStripRows, q_.rows - first_row);
    const int64_t row = segment.matrix * q_.rows + first_row;
    float globals[kStripRows];
    float bias[kStripRows];
    for (int64_t n = 0; n < rows; ++n) globals[n] = q_.global.at(row + n).value;
    if (p_.ending.bias != nullptr) {
      codec_.load(static_cast<const uint8_t*>(p_.ending.bias) + row * size_of(p_.ending.bias_dtype),
                  p_.ending.bias_dtype, rows, bias);
    }
    const int64_t size = size_of(p_.ending.y.dtype);
    for (int64_t token = segment.first; token < segment.first + segment.tokens; ++token, sums += kStripRows) {
      if (q_.global.data != nullptr)
        scale_sums(sums, rows, q_.global.divides, [&](int64_t n) { return globals[n]; });
      if (p_.x.scale.data != nullptr) {
        if (!are_all_finite(sums, rows)) std::atomic_ref(overflows_[token - first_]).store(1);
        const Global scale = p_.x.scale.at(token);
        scale_sums(sums, rows, scale.divides, [&](int64_t) { return scale.value; });
      }
      if (p_.ending.bias != nullptr) std::transform(sums, sums + rows, bias, sums, std::plus());
      codec_.store(sums, rows,
                   static_cast<uint8_t*>(p_.ending.y.data) + (token * p_.ending.y.stride + first_row) * size,
                   p_.ending.y.dtype);
    }
  }

  const Linear& p_;
  const QuantizedView& q_;
  std::span<const Segment> segments_;
  const Multiplier& multiplier_;
  const Call& call_;
  const Codec& codec_;
  int64_t first_;
  int64_t tokens_;
  int64_t most_tokens_;  ///< In one segment.
  int64_t chunks_;
  int64_t token_bytes_;   ///< Of one token in one chunk.
  int64_t strip_sums_;    ///< Room for the sums of one strip.
  uint8_t* x_ = nullptr;  ///< [chunk][token]
  std::vector<uint8_t> flushed_;
  std::vector<uint8_t> overflows_;
};

/// Computes a token's outputs that are not finite again, from activations that are scaled down.
void mend_overflow(const Linear& p, int64_t matrix, int64_t token, const InstructionSet& set,
                   const Call& call) {
  const QuantizedView& q = p.w.quantized;
  const auto& [bias, bias_dtype, y] = p.ending;
  std::vector<float> x(static_cast<size_t>(q.cols));
  std::vector<float> sums(static_cast<size_t>(q.rows));
  for (int64_t k = 0; k < q.cols; ++k)
    x[k] = load_float(p.x.values.data, p.x.values.dtype, token * p.x.values.stride + k) / kHugeActivation;
  const Linear small{.w = p.w, .tokens = 1, .x = {.values = {x.data()}}, .ending = {.y = {sums.data()}}};
  const Segment alone{matrix, 0, 1};
  Batch(small, {&alone, 1}, set.multiplier, call).run();
  for (int64_t n = 0; n < q.rows; ++n) {
    if (is_finite(load_float(y.data, y.dtype, token * y.stride + n))) continue;
    const float value = p.x.scale.at(token).apply(sums[n]) * kHugeActivation;
    store_float(y.data, y.dtype, token * y.stride + n,
                bias != nullptr ? value + load_float(bias, bias_dtype, matrix * q.rows + n) : value);
  }
}

/// Why the instruction set's bfloat16 multiplier cannot take the problem, or nothing if it can.
std::string_view obstacle_to_narrow(const Linear& p, const Multiplier& narrow) {
  if (p.x.values.dtype != DType::kBFloat16) return "`x` is not bfloat16";
  if (p.w.tiles == nullptr) return "the weight's rows are not whole blocks";
  if (narrow.split != nullptr)
    return code_bits(p.w.quantized.format) == 4 ? "" : "the weight has 8-bit codes";
  return summary_of(p.w).least_scale_exponent >= kLeastScaleExponent ? "" : "the weight has tiny scales";
}

/// If so, a test that names the set is after its bfloat16 multiplier, and must not get the other in silence.
bool borrows_float32_multiplier(const InstructionSet& set) {
  return std::ranges::any_of(instruction_sets(), [&](const InstructionSet& other) {
    return &other != &set && &other.multiplier == &set.multiplier;
  });
}

const Multiplier& multiplier_for(const Linear& p, int64_t tokens, const InstructionSet& set,
                                 const Call& call) {
  const Multiplier* narrow = set.bfloat16_multiplier;
  if (narrow == nullptr) return set.multiplier;
  const std::string_view obstacle = obstacle_to_narrow(p, *narrow);
  if (!call.context.overrides.kernel.empty() && borrows_float32_multiplier(set)) {
    if (!obstacle.empty()) throw detail::KernelDeclined(text("kernel {} declines: {}", set.name, obstacle));
    return *narrow;
  }
  return obstacle.empty() && tokens >= narrow->least_tokens ? *narrow : set.multiplier;
}

void multiply_batch(const Linear& p, std::span<const Segment> segments, const InstructionSet& set,
                    const Call& call) {
  Batch batch(p, segments, multiplier_for(p, most_tokens(segments), set, call), call);
  batch.run();
  // These are rare. Each is redone alone, so that its bits do not depend on how many others there are.
  for (const Segment& segment : segments) {
    for (int64_t token = segment.first; token < segment.first + segment.tokens; ++token) {
      const Segment alone{segment.matrix, token, 1};
      if (batch.flushed(token)) Batch(p, {&alone, 1}, set.multiplier, call).run();
      if (batch.may_overflow(token)) mend_overflow(p, segment.matrix, token, set, call);
    }
  }
}

}  // namespace

void linear(const Linear& problem, const Call& call) {
  const InstructionSet& set = instruction_set_for(call);
  if (problem.groups.exist()) {
    if (!offsets_are_valid(problem)) return fill_rows(problem, 0, kNan);
    fill_rows(problem, problem.groups.end_of(problem.w.quantized.matrices - 1), 0);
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
