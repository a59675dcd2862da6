// One pass over the input: a thread reads a span, agrees on its block's scale with its neighbours, and
// writes the span's codes with one store.

#include "gpu/convert/quantize_rectangles.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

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
  QuantizedView q;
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

/// Flat blocks run on from one row to the next, so their input must too.
Source close_gaps(Source x, const QuantizedView& q, const Stream& stream, std::shared_ptr<void>& memory) {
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

void quantize(const Source& source, const QuantizedView& target, ScaleRule rule, const Stream& stream) {
  if (has_integer_codes(target.format)) return encode_integers(source, target, rule, stream);
  std::shared_ptr<void> memory;
  const bool must_close = blocking_of(target.format) == Blocking::kFlat && !is_one_run(source, target);
  const Source x = must_close ? close_gaps(source, target, stream, memory) : source;
  const SpanPlan plan(x, target);
  const QuantizedView& q = plan.q;
  const SpanReader& reader = plan.reader;
  const auto run = [&]<class F, Path kPath>(F, std::integral_constant<Path, kPath>) {
    const int64_t blocks = plan.blocks(kPath);
    if constexpr (F::kBlocking == Blocking::kAlongRows) {
      launch(QuantizeAlongRows<F, kPath>{reader, q, rule}, {blocks}, stream);
    } else if constexpr (F::kBlocking == Blocking::kFlat && HasCodeBook<F>) {
      // Books of one size differ only in their values, which are an argument.
      using Kernel = QuantizeFlat<std::conditional_t<F::kBits == 4, Nf4, F>, kPath>;
      launch(Kernel{reader, q, floor_log2(q.block_cols), F::book()},
             {blocks, sizeof(typename Kernel::Shared)}, stream);
    } else if constexpr (!HasIntegerCodes<F>) {
      static_assert(std::is_same_v<F, Fp8>);
      quantize_rectangles(plan, stream);
    }
  };
  visit_format(q.format, [&]<class F>(F traits) {
    constexpr Path kSearch = search::Searchable<F> ? Path::kSearch : Path::kAny;
    constexpr Path kPlain = search::Searchable<F> ? Path::kPlain : Path::kAny;
    if (rule == ScaleRule::kSearch)
      run(traits, std::integral_constant<Path, kSearch>{});
    else if (plan.is_plain())
      run(traits, std::integral_constant<Path, kPlain>{});
    else
      run(traits, std::integral_constant<Path, Path::kAny>{});
  });
}

}  // namespace nybble::gpu
