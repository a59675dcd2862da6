#include "cpu/batch.hpp"

#include <algorithm>
#include <cstring>

#include "core/fail.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

/// A slab is the activations of a few chunks. It stays in the second-level cache while several strips pass.
constexpr int64_t kSlabBytes = 256 << 10;
constexpr int64_t kMaxTaskStrips = 4;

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

}  // namespace

Batch::Batch(const Linear& problem, std::span<const Segment> segments, const Multipliers& multipliers,
             const Call& call)
    : p_(problem),
      q_(problem.w.quantized),
      segments_(segments),
      set_(multipliers.set),
      call_(call),
      first_(segments.front().first),
      tokens_(segments.back().first + segments.back().tokens - first_),
      chunks_(ceil_div(q_.cols, kChunkCols)),
      overflows_(static_cast<size_t>(tokens_)) {
  deal_tokens(multipliers);
}

void Batch::deal_tokens(const Multipliers& multipliers) {
  std::vector<uint8_t> is_narrow(static_cast<size_t>(tokens_));
  if (multipliers.narrow != nullptr) {
    Team(call_, tokens_ * q_.cols).for_each(tokens_, [&](int64_t index, int /*worker*/) {
      const int64_t token = first_ + index;
      const Segment& segment = std::ranges::upper_bound(segments_, token, {}, &Segment::first)[-1];
      is_narrow[index] =
          multipliers.narrow->takes(reinterpret_cast<const uint16_t*>(activations_of(token)), q_,
                                    static_cast<int>(segment.tokens), multipliers.narrow_at_any_cost);
    });
  }
  order_.reserve(is_narrow.size());
  parts_.reserve(2 * segments_.size());
  int64_t padding_bytes = 0;
  for (const Segment& segment : segments_) {
    int64_t sums = 0;
    for (const bool narrow : {true, false}) {
      const int64_t first_slot = std::ssize(order_);
      for (int64_t token = segment.first; token < segment.first + segment.tokens; ++token) {
        if ((is_narrow[token - first_] != 0) == narrow) order_.push_back(token);
      }
      const auto tokens = static_cast<int>(std::ssize(order_) - first_slot);
      const Multiplier* multiplier = narrow && tokens > 0 ? multipliers.narrow : &set_.multiplier;
      const int64_t token_bytes =
          multiplier->split != nullptr ? multiplier->split_bytes : kChunkCols * size_of(multiplier->operand);
      parts_.push_back(
          {multiplier, first_slot, tokens, static_cast<int>(segment.tokens), token_bytes, x_bytes_, sums});
      x_bytes_ += chunks_ * tokens * token_bytes;
      padding_bytes = greater(padding_bytes, kTokenPadding * token_bytes);
      sums += round_up(tokens, kTokenPadding) * kStripRows;
    }
    strip_sums_ = greater(strip_sums_, sums);
  }
  x_bytes_ += padding_bytes;
}

void Batch::run() {
  const Team team(call_, tokens_ * q_.rows / 4 * q_.cols);
  const int64_t strips = ceil_div(q_.rows, kStripRows);
  // Strips share a task only to share slabs, and only while that leaves every thread several tasks.
  const int64_t longest = std::ranges::max_element(segments_, {}, &Segment::tokens) - segments_.begin();
  const int64_t spare = strips * std::ssize(segments_) / (8 * int64_t{team.size()});
  const int64_t task_strips =
      slab_chunks(longest) < chunks_ ? std::clamp<int64_t>(spare, 1, kMaxTaskStrips) : 1;
  const int64_t segment_tasks = ceil_div(strips, task_strips);

  const int64_t worker_bytes =
      int64_t{sizeof(Workspace)} + task_strips * strip_sums_ * int64_t{sizeof(float)};
  const auto scratch =
      cpu_backend().scratch(static_cast<size_t>(x_bytes_ + team.size() * worker_bytes), call_);
  x_ = static_cast<uint8_t*>(scratch.get());

  Team(call_, tokens_ * q_.cols).for_each(tokens_, [this](int64_t slot, int /*worker*/) { lay_out(slot); });
  team.for_each(std::ssize(segments_) * segment_tasks, [&](int64_t task, int worker) {
    const int64_t first_row = task % segment_tasks * task_strips * kStripRows;
    multiply(task / segment_tasks, first_row, lesser(first_row + task_strips * kStripRows, q_.rows),
             x_ + x_bytes_ + worker * worker_bytes);
  });
}

bool Batch::splits_few_tokens() const {
  constexpr int kFewTokens = 16;
  return std::ranges::any_of(parts_, [](const Part& part) {
    return part.tokens > 0 && part.tokens < part.peers && part.peers <= kFewTokens;
  });
}

std::string Batch::kernel_name() const {
  if (p_.w.tiles == nullptr) return text("{}/general", set_.name);
  std::vector<std::string_view> names;
  for (const Part& part : parts_) {
    if (part.tokens > 0 && std::ranges::count(names, part.multiplier->name) == 0)
      names.push_back(part.multiplier->name);
  }
  return text("{}/{}", set_.name, fmt::join(names, "+"));
}

const uint8_t* Batch::activations_of(int64_t token) const {
  const Rows& x = p_.x.values;
  return static_cast<const uint8_t*>(x.data) + token * x.stride * size_of(x.dtype);
}

int64_t Batch::slab_chunks(int64_t segment) const {
  int64_t chunk_bytes = 0;
  for (const Part& part : parts_of(segment)) chunk_bytes += part.tokens * part.token_bytes;
  return ceil_div(kSlabBytes, chunk_bytes);
}

void Batch::lay_out(int64_t slot) {
  const Part& part = std::ranges::upper_bound(parts_, slot, {}, &Part::first_slot)[-1];
  const DType dtype = p_.x.values.dtype;
  const uint8_t* from = activations_of(order_[slot]);
  uint8_t* to = x_ + part.x_offset + (slot - part.first_slot) * part.token_bytes;
  if (holds_huge(from, dtype, q_.cols)) overflows_[order_[slot] - first_] = true;
  for (int64_t col = 0; col < q_.cols; col += kChunkCols) {
    const auto cols = static_cast<int>(lesser<int64_t>(kChunkCols, q_.cols - col));
    if (part.multiplier->operand == DType::kFloat32) {
      set_.codec.load(from, dtype, cols, reinterpret_cast<float*>(to));
    } else if (part.multiplier->split != nullptr) {
      part.multiplier->split(reinterpret_cast<const uint16_t*>(from), cols, q_.format, part.peers, to);
    } else {
      std::memcpy(to, from, cols * sizeof(uint16_t));
    }
    from += cols * size_of(dtype);
    to += part.tokens * part.token_bytes;
  }
}

/// `memory` is the worker's own: a Workspace, then the sums of each strip.
void Batch::multiply(int64_t segment, int64_t first_row, int64_t end_row, void* memory) {
  auto* workspace = new (memory) Workspace;
  const auto sums_at = [&](int64_t row) {
    return reinterpret_cast<float*>(workspace + 1) + (row - first_row) / kStripRows * strip_sums_;
  };
  for (int64_t row = first_row; row < end_row; row += kStripRows) {
    for (const Part& part : parts_of(segment))
      std::fill_n(sums_at(row) + part.sums_offset, part.tokens * kStripRows, 0.0F);
  }
  const int64_t slab = slab_chunks(segment);
  for (int64_t chunk = 0; chunk < chunks_; chunk += slab) {
    for (int64_t row = first_row; row < end_row; row += kStripRows) {
      // The second multiplier finds the weights in the cache.
      for (const Part& part : parts_of(segment)) {
        if (part.tokens == 0) continue;
        const int64_t chunk_bytes = part.tokens * part.token_bytes;
        part.multiplier->multiply({.w = p_.w,
                                   .matrix = segments_[segment].matrix,
                                   .first_row = row,
                                   .first_col = chunk * kChunkCols,
                                   .end_col = lesser((chunk + slab) * kChunkCols, q_.cols),
                                   .tokens = part.tokens,
                                   .peers = part.peers,
                                   .x = x_ + part.x_offset + chunk * chunk_bytes,
                                   .x_chunk_bytes = chunk_bytes,
                                   .x_was_bfloat16 = p_.x.values.dtype == DType::kBFloat16,
                                   .sums = sums_at(row) + part.sums_offset,
                                   .workspace = *workspace,
                                   .codec = set_.codec});
      }
    }
  }
  for (int64_t row = first_row; row < end_row; row += kStripRows) finish(segment, row, sums_at(row));
}

/// Applies the global scales and the bias, and rounds into `y`.
void Batch::finish(int64_t segment, int64_t first_row, float* strip_sums) {
  const auto& [stored_bias, bias_dtype, y] = p_.ending;
  const int64_t rows = lesser<int64_t>(kStripRows, q_.rows - first_row);
  const int64_t row = segments_[segment].matrix * q_.rows + first_row;
  float globals[kStripRows];
  float bias[kStripRows];
  for (int64_t n = 0; n < rows; ++n) globals[n] = q_.global.at(row + n).value;
  if (stored_bias != nullptr)
    set_.codec.load(static_cast<const uint8_t*>(stored_bias) + row * size_of(bias_dtype), bias_dtype, rows,
                    bias);
  const int64_t size = size_of(y.dtype);
  for (const Part& part : parts_of(segment)) {
    float* sums = strip_sums + part.sums_offset;
    for (const int64_t token : std::span(order_).subspan(part.first_slot, part.tokens)) {
      if (q_.global.data != nullptr)
        scale_sums(sums, rows, q_.global.divides, [&](int64_t n) { return globals[n]; });
      if (p_.x.scale.data != nullptr) {
        if (!are_all_finite(sums, rows)) overflows_[token - first_] = true;
        const Global scale = p_.x.scale.at(token);
        scale_sums(sums, rows, scale.divides, [&](int64_t) { return scale.value; });
      }
      if (stored_bias != nullptr) std::transform(sums, sums + rows, bias, sums, std::plus());
      set_.codec.store(sums, rows, static_cast<uint8_t*>(y.data) + (token * y.stride + first_row) * size,
                       y.dtype);
      sums += kStripRows;
    }
  }
}

}  // namespace nybble::cpu
