// One pass over the input: a thread reads a span, agrees on its block's scale with its neighbours, and
// writes the span's codes with one store.

#include "formats/search.hpp"
#include "gpu/operations.hpp"
#include "gpu/spans.hpp"

namespace nybble::gpu {
namespace {

constexpr int kQuantizeThreads = 256;
static_assert(kQuantizeThreads * kSpan == Nf4::kMaxBlockSize);

/// kPlain is for a plain input (see SpanReader), aligned codes and row-major scales.
enum class Path : uint8_t { kPlain, kAny, kSearch };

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

template <class F, Path kPath>
struct QuantizeAlongRows {
  static constexpr bool kSearches = kPath == Path::kSearch;
  static constexpr bool kPlain = kPath == Path::kPlain;
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = kSearches ? 2 : 4;

  SpanReader reader;
  Encoded q;
  ScaleRule rule;

  NYBBLE_DEVICE void operator()() const {
    const Global shared_global = kPlain && !MxFormat<F> ? Global{*q.global.data, q.global.divides} : Global{};
    reader.for_own_spans<kPlain>(
        [&](Span& span) { encode(span, kPlain || MxFormat<F> ? shared_global : q.global.at(span.row)); });
  }

  NYBBLE_DEVICE void encode(Span& span, Global global) const {
    const float absmax = float_of(wave_max(span.max_magnitude(), F::kBlockSize / kSpan));
    uint32_t scale = 0;
    if constexpr (MxFormat<F>)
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
    const bool all_zero = !MxFormat<F> && absmax == 0;
    if constexpr (MxFormat<F>) {
      const float inverse = F::inverse(scale);
      NYBBLE_UNROLL
      for (float& x : span.values) x *= inverse;
    } else {
      divide_all(span.values, F::step(scale, global), absmax);
      NYBBLE_UNROLL
      for (float& x : span.values) x += 0.0F;  // as Nvfp4::encode
    }
    auto codes = saturate_all<typename F::Element>(span.values);
    if (all_zero || scale == F::Scale::kNanCode) codes = {};
    const auto first = static_cast<uint64_t>(span.row * q.code_cols<F>() + span.col);
    codes.template store<kPlain>(q.codes + first / kSpan * codes.kBytes, codes.kBytes);
    if (first % F::kBlockSize != 0) return;
    at<uint8_t>(q.scales, kPlain ? first / F::kBlockSize : q.scale_index<F>(span.row, span.col)) = scale;
  }
};

/// `q` is one row. nf4 and fp4 share the kernel and differ in `book`.
template <class F, Path kPath>
struct QuantizeFlat {
  static constexpr bool kSearches = kPath == Path::kSearch;
  static constexpr bool kPlain = kPath == Path::kPlain;
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = kSearches ? 2 : 4;
  static constexpr int kCodes = 1 << F::kBits;

  struct Shared {
    float bounds[kCodes];
    uint32_t code_of_rank[kCodes];
    float value_of_code[kCodes];
    float by_wave[kThreads / kMinWaveSize];
  };

  SpanReader reader;
  Encoded q;
  int block_shift;
  CodeBook<kCodes> book;

  NYBBLE_DEVICE void operator()() const {
    auto& shared = at<Shared>(shared_memory());
    const uint32_t thread = thread_index();
    if (thread < kCodes) {
      shared.bounds[thread] = book.bounds[thread];
      shared.code_of_rank[thread] = book.code_of_rank[thread];
      if (kSearches) shared.value_of_code[thread] = book.values[thread];
      if (F::kBits == 8 && block_index() == 0) q.code_book[thread] = book.values[thread];
    }
    sync_block();
    reader.for_own_spans<kPlain>([&](Span& span) { encode(span, shared); });
  }

  NYBBLE_DEVICE void encode(Span& span, Shared& shared) const {
    const float absmax = over_block(float_of(span.max_magnitude()), shared, [](float a, float b) {
      return float_of(greater(bits_of(a), bits_of(b)));
    });
    const int64_t block_start = span.col & -q.block_cols;
    const bool is_short = !kPlain && block_start + q.block_cols > q.cols;
    float scale = F::scale_for(absmax, is_short);
    if constexpr (kSearches) {
      const float best = search::best_scale<F>(scale, {}, [&](float step) {
        const float error = span_error(span, step, absmax, [&](float (&values)[kSpan]) {
          const float inverse = F::inverse(step);
          NYBBLE_UNROLL
          for (float& x : values) x = shared.value_of_code[nearest(x * inverse, shared)];
        });
        return over_block(error, shared, [](float a, float b) { return a + b; });
      });
      if (absmax != 0 && is_finite(scale) && !is_short) scale = best;
    }
    if (!span.exists || span.count == 0) return;
    if (span.col == block_start) at<float>(q.scales, (span.col >> block_shift) * 4) = scale;
    if (is_short || !is_finite(scale)) {
      NYBBLE_UNROLL
      for (float& x : span.values) x = is_short && is_finite(scale) ? divide_one(x, scale) : 0;
    } else {
      const float inverse = F::inverse(scale);
      NYBBLE_UNROLL
      for (float& x : span.values) x *= inverse;
    }
    SpanCodes<F::kBits> codes;
    NYBBLE_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      const int bit = (F::kBits == 4 ? i ^ 1 : i) * F::kBits;
      codes.word[bit / 32] += nearest(span.values[i], shared) << (bit % 32);
    }
    codes.template store<kPlain>(q.codes + span.col / kSpan * codes.kBytes,
                                 ceil_div(span.count * F::kBits, 8));
  }

  /// Combines the values of a block's threads by a tree of adjacent pairs. All threads call it.
  template <class Combine>
  NYBBLE_DEVICE float over_block(float value, Shared& shared, Combine combine) const {
    const auto over_lanes = [&](int lanes) {
      NYBBLE_NO_UNROLL
      for (int distance = 1; distance < lanes; distance *= 2)
        value = combine(value, shuffle_xor(value, distance));
    };
    const int threads = static_cast<int>(q.block_cols) / kSpan;
    const int wave = static_cast<int>(thread_index() / kWaveSize);
    over_lanes(lesser(threads, kWaveSize));
    if (const int waves = threads / kWaveSize; waves > 1) {
      sync_block();
      if (lane_index() == 0) shared.by_wave[wave] = value;
      sync_block();
      value = shared.by_wave[(wave & -waves) + lane_index() % waves];
      over_lanes(waves);
    }
    return value;
  }

  /// As CodeBook::nearest. The first two steps read no memory, and the rest walk in bytes.
  NYBBLE_DEVICE uint32_t nearest(float x, const Shared& shared) const {
    const bool upper = x > book.bounds[kCodes / 2 - 1];
    int offset = upper ? kCodes * 2 : 0;
    if (x > (upper ? book.bounds[kCodes * 3 / 4 - 1] : book.bounds[kCodes / 4 - 1])) offset += kCodes;
    NYBBLE_UNROLL
    for (int step = kCodes / 8; step > 0; step /= 2) {
      if (x > at<float>(shared.bounds, offset + (step - 1) * 4)) offset += step * 4;
    }
    return at<uint32_t>(shared.code_of_rank, offset);
  }
};

struct QuantizeRectangles {
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  SpanReader reader;
  Encoded q;
  const uint32_t* maxima;

  NYBBLE_DEVICE void operator()() const {
    Span span = reader.read(grid_thread_index());
    if (span.count == 0) return;
    const DType dtype = reader.x.dtype;
    const int64_t index = q.scale_index<Fp8>(span.row, span.col);
    const float scale = Fp8::scale_for(float_of(maxima[index]), dtype);
    if (span.col % q.block_cols == 0 && span.row % q.rows % q.block_rows == 0) {
      store_float(q.scales, q.scale_dtype, index, scale);
    }
    const float absmax = float_of(span.max_magnitude());
    if (!is_finite(absmax)) {
      NYBBLE_UNROLL
      for (float& x : span.values) x = is_finite(x) ? x : kNan;
    }
    divide_all(span.values, scale, absmax);
    SpanReader::round_all(dtype, span.values);
    NYBBLE_UNROLL
    for (float& x : span.values) x += 0.0F;  // as Fp8::encode
    const SpanCodes<8> codes = is_finite(scale) ? saturate_all<E4M3>(span.values) : SpanCodes<8>{};
    codes.store(q.codes + span.row * q.cols + span.col, span.count);
  }
};

/// Flat blocks run on from one row to the next, so their input must too.
Source close_gaps(Source x, const Encoded& q, const Stream& stream, std::shared_ptr<void>& memory) {
  const Shape shape{q.total_rows(), q.cols};
  const int64_t bytes = round_up(q.numel() * size_of(x.dtype), int64_t{sizeof(Chunk)});
  memory = stream.scratch(x.up != nullptr ? 2 * bytes : bytes);
  const auto gather = [&](const void*& data, int64_t& stride, int64_t offset) {
    const Tensor dense(static_cast<uint8_t*>(memory.get()) + offset, x.dtype, shape);
    copy(Tensor(data, x.dtype, shape, {}, {stride, 1}), dense, stream);
    data = dense.data();
    stride = q.cols;
  };
  gather(x.values, x.stride, 0);
  if (x.up != nullptr) gather(x.up, x.up_stride, bytes);
  return x;
}

}  // namespace

void quantize(const Source& source, const Encoded& target, ScaleRule rule, const Stream& stream) {
  std::shared_ptr<void> memory;
  const bool must_close = blocking_of(target.format) == Blocking::kFlat && !is_one_run(source, target);
  const Source x = must_close ? close_gaps(source, target, stream, memory) : source;
  const Encoded q = is_one_run(x, target) ? target.as_one_row_if_possible() : target;
  const SpanReader reader(x, q);
  const auto run = [&]<class F, Path kPath>(F, std::integral_constant<Path, kPath>) {
    const int64_t blocks =
        ceil_div(reader.spans, kPath == Path::kPlain ? 2 * kQuantizeThreads : kQuantizeThreads);
    if constexpr (F::kBlocking == Blocking::kAlongRows) {
      launch(QuantizeAlongRows<F, kPath>{reader, q, rule}, {blocks}, stream);
    } else if constexpr (F::kBlocking == Blocking::kFlat) {
      using Kernel = QuantizeFlat<std::conditional_t<F::kBits == 4, Nf4, F>, kPath>;
      launch(Kernel{reader, q, floor_log2(q.block_cols), F::book()},
             {blocks, sizeof(typename Kernel::Shared)}, stream);
    } else {
      memory = rectangle_maxima(x, q, q.block_is_matrix(), stream);
      launch(QuantizeRectangles{reader, q, static_cast<uint32_t*>(memory.get())}, {blocks}, stream);
    }
  };
  visit_format(q.format, [&]<class F>(F traits) {
    constexpr Path kSearch = search::Searchable<F> ? Path::kSearch : Path::kAny;
    constexpr Path kPlain = search::Searchable<F> ? Path::kPlain : Path::kAny;
    if (rule == ScaleRule::kSearch)
      run(traits, std::integral_constant<Path, kSearch>{});
    else if (reader.is_plain() && !q.swizzled && is_aligned(q.codes, kSpan))
      run(traits, std::integral_constant<Path, kPlain>{});
    else
      run(traits, std::integral_constant<Path, Path::kAny>{});
  });
}

}  // namespace nybble::gpu
