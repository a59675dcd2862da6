// The quantizers of int4 and int8. The usual groups stay in the registers of a few lanes. Longer blocks are
// read again for each pass: for their extremes, for the errors of the fits that `search` tries, and for
// codes.

#include "formats/affine.hpp"
#include "gpu/convert/quantize_rows.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

using affine::Extremes;

/// Where a block's fit comes from.
enum class Fitting : uint8_t { kAbsmax, kSearch, kGiven };

NYBBLE_DEVICE Extremes extremes_of(const Span& span) {
  float below = 0;
  float above = 0;
  NYBBLE_UNROLL
  for (const float value : span.values) {
    below = maximum(below, -value);
    above = maximum(above, value);
  }
  return {magnitude_bits(below), magnitude_bits(above)};
}

/// Over each aligned run of `lanes` lanes, a power of two. Every lane of the wave must call it.
NYBBLE_DEVICE uint64_t sum_of_lanes(uint64_t value, int lanes = kWaveSize) {
  for (int distance = 1; distance < lanes; distance *= 2) value += shuffle_xor(value, distance);
  return value;
}

/// What both kernels do with one span.
template <class F>
struct SpanEncoder {
  QuantizedView q;
  affine::Encoder<F> encoder;
  Fitting fitting;

  [[nodiscard]] NYBBLE_DEVICE affine::Fit first_fit(int64_t block, Extremes extremes) const {
    return fitting == Fitting::kGiven ? encoder.given(q, block, extremes) : encoder.fit(extremes);
  }

  NYBBLE_DEVICE void store_fit(int64_t block, Extremes extremes, affine::Fit fit) const {
    if (fitting != Fitting::kGiven)
      encoder.store(q, block, fit);
    else if (!is_finite(extremes.absmax()))
      store_float(q.scales, q.scale_dtype, block, fit.scale);
  }

  /// Padding is zero, and so is its error. A blank `first` has no rivals.
  [[nodiscard]] NYBBLE_DEVICE uint32_t error(const Span& span, Extremes extremes, affine::Fit rival,
                                             affine::Fit first) const {
    if (first.is_blank()) return 0;
    Span quotients = span;
    divide_all(quotients.values, rival.scale, extremes.absmax());
    const float unit = 1 / first.scale;
    uint32_t sum = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kSpan; ++i)
      sum += i < span.count ? encoder.error(span.values[i], quotients.values[i], rival, unit) : 0;
    return sum;
  }

  template <bool kPlain = false>
  NYBBLE_DEVICE void store_codes(Span& span, Extremes extremes, affine::Fit fit) const {
    if (fit.is_blank()) {
      NYBBLE_UNROLL
      for (float& x : span.values) x = 0;
    } else {
      divide_all(span.values, fit.scale, extremes.absmax());
    }
    SpanCodes<F::kBits> codes;
    NYBBLE_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      const uint32_t code = kPlain || i < span.count ? encoder.code(span.values[i], fit.zero) : 0;
      codes.word[i * F::kBits / 32] |= code << (i * F::kBits % 32);
    }
    codes.template store<kPlain>(q.codes + (span.row * q.code_cols<F>() + span.col) * F::kBits / 8,
                                 ceil_div(span.count * F::kBits, 8));
  }
};

/// For groups of a power of two of spans that fit one wave.
template <class F, Path kPath>
struct QuantizeGroups {
  static constexpr bool kPlain = kPath == Path::kPlain;
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = kPath == Path::kSearch ? 2 : 4;

  SpanReader reader;
  SpanEncoder<F> spans;
  int group_shift;

  NYBBLE_DEVICE void operator()() const {
    reader.for_own_spans<kPlain>([&](Span& span) { encode(span); });
  }

  NYBBLE_DEVICE void encode(Span& span) const {
    const QuantizedView& q = spans.q;
    const int lanes = (1 << group_shift) / kSpan;
    const Extremes own = extremes_of(span);
    const Extremes extremes{wave_max(own.below, lanes), wave_max(own.above, lanes)};
    const int64_t start = span.col & -q.block_cols;
    const int64_t group =
        span.exists ? span.row * (reader.spans_per_row * kSpan >> group_shift) + (start >> group_shift) : 0;
    affine::Fit fit = span.exists ? spans.first_fit(group, extremes) : affine::Fit{};
    if constexpr (kPath == Path::kSearch) {
      const int best = affine::best_candidate(lesser(q.block_cols, q.cols - start), [&](int candidate) {
        return sum_of_lanes(spans.error(span, extremes, spans.encoder.fit(extremes, candidate), fit), lanes);
      });
      fit = spans.encoder.fit(extremes, best);
    }
    if (!span.exists || span.count == 0) return;
    if (span.col == start) spans.store_fit(group, extremes, fit);
    spans.template store_codes<kPlain>(span, extremes, fit);
  }
};

/// For any block. One block of threads takes it through all passes or, if it is large, `parts` of them share
/// it. Each pass is then a launch, which leaves its findings in memory for the next.
template <class F>
struct QuantizeBlocks {
  static constexpr int kThreads = kQuantizeThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kSharedBytes = kThreads / kMinWaveSize * sizeof(uint64_t);

  enum class Pass : uint8_t { kAll, kExtremes, kErrors, kCodes };

  struct Findings {
    Extremes extremes;
    uint64_t errors[affine::kCandidates];
  };

  SpanReader reader;
  SpanEncoder<F> spans;
  int64_t spans_per_block;  ///< They are adjacent, since a block of several rows has whole ones.
  uint32_t parts;           ///< No more than there are threads.
  Findings* findings;       ///< [block][part]
  Pass pass;

  NYBBLE_DEVICE void operator()() const {
    const int64_t block = block_index() / parts;
    const Extremes extremes = find_extremes(block);
    if (pass == Pass::kExtremes) {
      if (thread_index() == 0) findings[block_index()].extremes = extremes;
      return;
    }
    affine::Fit fit = spans.first_fit(block, extremes);
    if (spans.fitting == Fitting::kSearch) {
      const QuantizedView& q = spans.q;
      const int64_t count =
          q.block_rows * lesser(q.block_cols, q.cols - block % q.blocks_per_row() * q.block_cols);
      fit = spans.encoder.fit(extremes, affine::best_candidate(count, [&](int candidate) {
                                return find_error(block, extremes, fit, candidate);
                              }));
      if (pass == Pass::kErrors) return;
    }
    if (block_index() % parts == 0 && thread_index() == 0) spans.store_fit(block, extremes, fit);
    for_own_spans(block, [&](Span& span) { spans.store_codes(span, extremes, fit); });
  }

  [[nodiscard]] NYBBLE_DEVICE Extremes find_extremes(int64_t block) const {
    Extremes own;
    if (pass == Pass::kAll || pass == Pass::kExtremes)
      for_own_spans(block, [&](Span& span) { own.add(extremes_of(span)); });
    else if (thread_index() < parts)
      own = findings[block * parts + thread_index()].extremes;
    Extremes all;
    over_waves(Extremes{wave_max(own.below), wave_max(own.above)}, [&](Extremes wave) { all.add(wave); });
    return all;
  }

  [[nodiscard]] NYBBLE_DEVICE uint64_t find_error(int64_t block, Extremes extremes, affine::Fit first,
                                                  int candidate) const {
    const affine::Fit rival = spans.encoder.fit(extremes, candidate);
    uint64_t own = 0;
    if (pass != Pass::kCodes)
      for_own_spans(block, [&](Span& span) { own += spans.error(span, extremes, rival, first); });
    else if (thread_index() < parts)
      own = findings[block * parts + thread_index()].errors[candidate];
    uint64_t sum = 0;
    over_waves(sum_of_lanes(own), [&](uint64_t wave) { sum += wave; });
    if (pass == Pass::kErrors && thread_index() == 0) findings[block_index()].errors[candidate] = sum;
    return sum;
  }

  template <class Visitor>
  NYBBLE_DEVICE void for_own_spans(int64_t block, Visitor&& visit) const {
    NYBBLE_NO_UNROLL
    for (int64_t i = block_index() % parts * block_threads() + thread_index(); i < spans_per_block;
         i += parts * block_threads()) {
      Span span = reader.read(block * spans_per_block + i);
      if (span.count > 0) visit(span);
    }
  }

  /// Shows every thread the `value` of each wave. All threads call it.
  template <class T, class Visitor>
  static NYBBLE_DEVICE void over_waves(T value, Visitor&& visit) {
    auto* by_wave = &at<T>(shared_memory());
    sync_block();
    if (lane_index() == 0) by_wave[thread_index() / kWaveSize] = value;
    sync_block();
    NYBBLE_NO_UNROLL
    for (uint32_t wave = 0; wave < block_threads() / kWaveSize; ++wave) visit(by_wave[wave]);
  }
};

template <class F>
void quantize_groups(const Source& x, const QuantizedView& target, Fitting fitting, const Stream& stream) {
  QuantizedView q = target;
  if (is_one_run(x, q) && q.cols % q.block_cols == 0) {
    q.cols = q.numel();
    q.matrices = q.rows = 1;
  }
  const SpanPlan plan(x, q);
  const auto run = [&]<Path kPath>() {
    launch(QuantizeGroups<F, kPath>{plan.reader, {q, {q, x.dtype}, fitting}, floor_log2(q.block_cols)},
           {plan.blocks(kPath)}, stream);
  };
  if (fitting == Fitting::kSearch)
    run.template operator()<Path::kSearch>();
  else if (plan.is_plain())
    run.template operator()<Path::kPlain>();
  else
    run.template operator()<Path::kAny>();
}

template <class F>
void quantize_blocks(const Source& x, const QuantizedView& q, Fitting fitting, const Stream& stream) {
  using Kernel = QuantizeBlocks<F>;
  using Pass = Kernel::Pass;
  constexpr int64_t kSpansPerPart = 8 * Kernel::kThreads;
  const int64_t blocks = q.total_rows() / q.block_rows * q.blocks_per_row();
  const int64_t spans = q.block_rows * ceil_div(q.block_cols, kSpan);
  const int64_t parts = lesser<int64_t>(ceil_div(spans, kSpansPerPart), Kernel::kThreads);
  const Grid grid{
      blocks * parts, Kernel::kSharedBytes,
      static_cast<int>(lesser<int64_t>(round_up(spans, stream.gpu().wave_size), Kernel::kThreads))};
  Kernel kernel{SpanReader(x, q), {q, {q, x.dtype}, fitting}, spans, static_cast<uint32_t>(parts), nullptr,
                Pass::kAll};
  if (parts == 1) return launch(kernel, grid, stream);
  const std::shared_ptr<void> findings =
      stream.scratch(grid.blocks * int64_t{sizeof(typename Kernel::Findings)});
  kernel.findings = static_cast<Kernel::Findings*>(findings.get());
  for (const Pass pass : {Pass::kExtremes, Pass::kErrors, Pass::kCodes}) {
    kernel.pass = pass;
    if (pass != Pass::kErrors || fitting == Fitting::kSearch) launch(kernel, grid, stream);
  }
}

}  // namespace

void encode_integers(const Source& x, const QuantizedView& q, std::optional<ScaleRule> rule,
                     const Stream& stream) {
  const Fitting fitting = !rule                        ? Fitting::kGiven
                          : rule == ScaleRule::kSearch ? Fitting::kSearch
                                                       : Fitting::kAbsmax;
  const bool fits_wave = q.block_rows == 1 && std::has_single_bit(static_cast<uint64_t>(q.block_cols)) &&
                         q.block_cols >= kSpan && q.block_cols <= kSpan * kMinWaveSize;
  visit_integers(q.format, [&]<class F>(F) {
    (fits_wave ? quantize_groups<F> : quantize_blocks<F>)(x, q, fitting, stream);
  });
}

}  // namespace nybble::gpu
