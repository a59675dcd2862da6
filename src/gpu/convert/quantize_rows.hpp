#pragma once

// The quantizer of nvfp4 and MX, and the steps that the other formats' share with it.

#include "formats/search.hpp"
#include "gpu/convert/spans.hpp"

namespace nybble::gpu {

inline constexpr int kQuantizeThreads = 256;
static_assert(kQuantizeThreads * kSpan == Nf4::kMaxBlockSize);

/// kPlain is for a plain input (see SpanReader), aligned codes and row-major scales.
enum class Path : uint8_t { kPlain, kAny, kSearch };

/// How an input is dealt to threads.
struct SpanPlan {
  QuantizedView q;  ///< One long row, if that changes no index.
  SpanReader reader;

  SpanPlan(const Source& x, const QuantizedView& target)
      : q(is_one_run(x, target) ? target.as_one_row_if_possible() : target), reader(x, q) {}

  [[nodiscard]] bool is_plain() const {
    return reader.is_plain() && !q.swizzled && is_aligned(q.codes, kSpan);
  }

  [[nodiscard]] int64_t blocks(Path path) const {
    return ceil_div(reader.spans, path == Path::kPlain ? 2 * kQuantizeThreads : kQuantizeThreads);
  }
};

template <int kBits>
struct alignas(kSpan* kBits / 8) SpanCodes {
  static constexpr int kBytes = kSpan * kBits / 8;

  uint32_t word[kBytes / 4] = {};

  template <bool kPlain = false>
  NYBBLE_DEVICE void store(uint8_t* to, int bytes) const {
    if (kPlain || (bytes == kBytes && reinterpret_cast<std::uintptr_t>(to) % kBytes == 0)) {
      at<SpanCodes>(to) = *this;
    } else if constexpr (!kPlain) {
      NYBBLE_UNROLL
      for (int i = 0; i < kBytes; ++i) {
        if (i < bytes) to[i] = static_cast<uint8_t>(word[i / 4] >> (i % 4 * 8));
      }
    }
  }
};

NYBBLE_DEVICE_COLD float divide_one(float x, float divisor) { return x / divisor; }

/// Divides each value, correctly rounded. Far from overflow and underflow, a correctly rounded reciprocal and
/// one exact remainder are enough (Markstein), at a third of the cost.
NYBBLE_DEVICE void divide_all(float (&values)[kSpan], float divisor, float absmax) {
  const float reciprocal = 1 / divisor;
  if (divisor > 0x1p-60F && divisor < 0x1p60F && absmax * reciprocal < 0x1p60F) {
    NYBBLE_UNROLL
    for (float& x : values) {
      const float guess = x * reciprocal;
      x = fused_multiply_add(fused_multiply_add(-guess, divisor, x), reciprocal, guess);
    }
  } else {
    NYBBLE_UNROLL
    for (float& x : values) x = divide_one(x, divisor);
  }
}

/// `Element::saturate` of each.
template <class Element>
NYBBLE_DEVICE SpanCodes<Element::kBits> saturate_all(const float (&values)[kSpan]) {
  SpanCodes<Element::kBits> codes;
  if constexpr (Element::kBits == 8) {
    NYBBLE_UNROLL
    for (int i = 0; i < kSpan; i += 2) {
      codes.word[i / 4] |= saturate_two<Element>(values[i], values[i + 1]) << (i % 4 * 8);
    }
  } else {
    // E2M1's code is the least of three lines in |x|, rounded. Adding 2^23 rounds each to an integer, and
    // keeps the work off the integer pipe, which would otherwise bound the kernel.
    constexpr float kRounder = 0x1p23F;
    NYBBLE_UNROLL
    for (int i = kSpan - 1; i >= 0; --i) {
      const float x = absolute(values[i]);
      const float code = minimum(minimum(fused_multiply_add(x, 2, kRounder), x + (kRounder + 2)),
                                 minimum(fused_multiply_add(x, 0.5F, kRounder + 4), kRounder + 7));
      uint32_t& word = codes.word[i / 8];
      word = funnel_left(word, bits_of(values[i]), 1) * 8 + (bits_of(code) - bits_of(kRounder));
    }
  }
  return codes;
}

/// This thread's part of a block's error under `step`. `elements` rounds quotients to elements, in place.
template <class Elements>
NYBBLE_DEVICE float span_error(const Span& span, float step, float absmax, Elements&& elements) {
  Span rounded = span;
  elements(rounded.values);
  float errors[kSpan];
  NYBBLE_UNROLL
  for (int i = 0; i < kSpan; ++i) {
    errors[i] = search::squared_error(span.values[i], rounded.values[i], step, search::error_unit(absmax));
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kSpan - 1; ++i) {
    // The tree of adjacent pairs, level by level: 8 sums, then 4, 2 and 1.
    const int level = i < 8 ? 0 : i < 12 ? 8 : i < 14 ? 12 : 14;
    errors[i - level] = errors[2 * (i - level)] + errors[2 * (i - level) + 1];
  }
  return errors[0];
}

template <class Element>
struct RoundPortably {
  static NYBBLE_DEVICE auto saturate(const float (&values)[kSpan]) { return saturate_all<Element>(values); }
};

template <class F, Path kPath, class Round = RoundPortably<typename F::Element>>
struct QuantizeAlongRows {
  static constexpr bool kSearches = kPath == Path::kSearch;
  static constexpr bool kPlain = kPath == Path::kPlain;
  static constexpr bool kHasGlobal = F::facts().has_global_scale;
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = kSearches ? 2 : 4;
  static_assert(HasMinifloatCodes<F> && F::facts().has_byte_scales(),
                "others need their own way to scales and codes");

  SpanReader reader;
  QuantizedView q;
  ScaleRule rule;

  NYBBLE_DEVICE void operator()() const {
    const Global shared_global = kPlain && kHasGlobal ? Global{*q.global.data, q.global.divides} : Global{};
    reader.for_own_spans<kPlain>(
        [&](Span& span) { encode(span, kPlain || !kHasGlobal ? shared_global : q.global.at(span.row)); });
  }

  NYBBLE_DEVICE void encode(Span& span, Global global) const {
    const float absmax = float_of(wave_max(span.max_magnitude(), F::kBlockSize / kSpan));
    uint32_t scale = 0;
    if constexpr (HasExponentScales<F>)
      scale = F::scale_for(absmax, rule);
    else
      scale = F::scale_for(absmax, global);
    if constexpr (kSearches) {
      const uint32_t best = search::best_scale<F>(scale, global, [&](float step) {
        const float error = span_error(span, step, absmax, [&](float (&values)[kSpan]) {
          divide_all(values, step, absmax);
          NYBBLE_UNROLL
          for (float& x : values) x = search::nearest<typename F::Element>(x);
        });
        return F::kBlockSize == kSpan ? error : error + shuffle_xor(error, 1);
      });
      if (absmax != 0 && scale != F::Scale::kNanCode) scale = best;
    }
    if (!span.exists) return;
    const bool all_zero = !HasExponentScales<F> && absmax == 0;
    if constexpr (HasExponentScales<F>) {
      const float inverse = F::inverse(scale);
      NYBBLE_UNROLL
      for (float& x : span.values) x *= inverse;
    } else {
      divide_all(span.values, F::step(scale, global), absmax);
      NYBBLE_UNROLL
      for (float& x : span.values) x += 0.0F;  // as Nvfp4::encode
    }
    auto codes = Round::saturate(span.values);
    if (all_zero || scale == F::Scale::kNanCode) codes = {};
    const auto first = static_cast<uint64_t>(span.row * q.code_cols<F>() + span.col);
    codes.template store<kPlain>(q.codes + first / kSpan * codes.kBytes, codes.kBytes);
    if (first % F::kBlockSize != 0) return;
    at<uint8_t>(q.scales, kPlain ? first / F::kBlockSize : q.scale_index<F>(span.row, span.col)) = scale;
  }
};

}  // namespace nybble::gpu
