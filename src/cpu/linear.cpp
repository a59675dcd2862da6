// linear and grouped_linear: cuts the tokens into segments and batches, and chooses their multipliers.

#include <algorithm>
#include <vector>

#include "core/fail.hpp"
#include "cpu/batch.hpp"
#include "cpu/operations.hpp"

namespace nybble::cpu {
namespace {

/// Enough to hide decoding the weights, while a chunk of activations still fits the second-level cache.
constexpr int64_t kSegmentTokens = 256;
/// Bounds the scratch memory.
constexpr int64_t kBatchTokens = 1024;

/// A set that was asked for by name needs no excuse.
void report_slow_path(const Call& call, std::string_view cause) {
  if (call.context.on_slow_path && call.context.overrides.kernel.empty()) call.context.on_slow_path(cause);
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

/// Computes a token's outputs that are not finite again, from activations that are scaled down.
void mend_overflow(const Linear& p, int64_t matrix, int64_t token, const InstructionSet& set,
                   const Call& call) {
  report_slow_path(
      call,
      "a multiply computes tokens again, one at a time, because their sums could overflow: an activation "
      "is 2^64 or more, or a result is not finite");
  const QuantizedView& q = p.w.quantized;
  const auto& [bias, bias_dtype, y] = p.ending;
  std::vector<float> x(static_cast<size_t>(q.cols));
  std::vector<float> sums(static_cast<size_t>(q.rows));
  for (int64_t k = 0; k < q.cols; ++k)
    x[k] = load_float(p.x.values.data, p.x.values.dtype, token * p.x.values.stride + k) / kHugeActivation;
  const Linear small{.w = p.w, .tokens = 1, .x = {.values = {x.data()}}, .ending = {.y = {sums.data()}}};
  const Segment alone{matrix, 0, 1};
  Batch(small, {&alone, 1}, {set}, call).run();
  for (int64_t n = 0; n < q.rows; ++n) {
    if (is_finite(load_float(y.data, y.dtype, token * y.stride + n))) continue;
    const float value = p.x.scale.at(token).apply(sums[n]) * kHugeActivation;
    store_float(y.data, y.dtype, token * y.stride + n,
                bias != nullptr ? value + load_float(bias, bias_dtype, matrix * q.rows + n) : value);
  }
}

/// Why the instruction set's narrow multiplier cannot take the problem, or nothing if it can.
std::string_view obstacle_to_narrow(const Linear& p, const Multiplier& narrow) {
  if (p.x.values.dtype != DType::kBFloat16) return "`x` is not bfloat16";
  if (p.w.tiles == nullptr) return "the weight's rows are not whole blocks";
  return narrow.split != nullptr && code_bits(p.w.quantized.format) != 4 ? "the weight has 8-bit codes" : "";
}

Multipliers multipliers_for(const Linear& p, const Call& call) {
  const InstructionSet& set = instruction_set_for(call);
  if (set.narrow_multiplier == nullptr) return {set};
  const bool is_forced = forces_narrow_multiplier(call);
  const std::string_view obstacle = obstacle_to_narrow(p, *set.narrow_multiplier);
  if (obstacle.empty()) return {set, set.narrow_multiplier, is_forced};
  if (is_forced) throw detail::KernelDeclined(text("kernel {} declines: {}", set.name, obstacle));
  return {set};
}

void multiply_batch(const Linear& p, std::span<const Segment> segments, const Multipliers& multipliers,
                    const Call& call) {
  Batch batch(p, segments, multipliers, call);
  batch.run();
  if (std::string* chosen = call.context.overrides.chosen) *chosen = batch.kernel_name();
  if (batch.splits_few_tokens()) {
    report_slow_path(call,
                     "a multiply decodes its weight twice, because some of its tokens have an activation "
                     "below 2^-64, which this CPU's bfloat16 instructions could lose");
  }
  // These are rare. Each is redone alone, so that its bits do not depend on how many others there are.
  for (const Segment& segment : segments) {
    for (int64_t token = segment.first; token < segment.first + segment.tokens; ++token) {
      if (batch.may_overflow(token)) mend_overflow(p, segment.matrix, token, multipliers.set, call);
    }
  }
}

}  // namespace

void linear(const Linear& problem, const Call& call) {
  const Multipliers multipliers = multipliers_for(problem, call);
  if (const QuantizedView& q = problem.w.quantized; problem.w.tiles == nullptr && q.cols > 0) {
    report_slow_path(
        call,
        text("a multiply runs several times slower, on the CPU's general kernel: the rows or blocks of a "
             "{} x {} weight in {} do not fit the packed layout",
             q.rows, q.cols, name_of(q.format)));
  }
  if (problem.groups.exist()) {
    if (!offsets_are_valid(problem)) return fill_rows(problem, 0, kNan);
    fill_rows(problem, problem.groups.end_of(problem.w.quantized.matrices - 1), 0);
  }
  const std::vector<Segment> segments = cut_into_segments(problem);
  for (auto begin = segments.begin(); begin != segments.end();) {
    const auto end = std::find_if(begin, segments.end(), [&](const Segment& segment) {
      return segment.first + segment.tokens - begin->first > kBatchTokens;
    });
    multiply_batch(problem, {begin, end}, multipliers, call);
    begin = end;
  }
}

}  // namespace nybble::cpu
