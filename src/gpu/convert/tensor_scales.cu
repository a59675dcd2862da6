// Scales that depend on more than one block of threads: maxima, means and double quantization.

#include "formats/float64.hpp"
#include "gpu/convert/spans.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

struct RectangleMaxima {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 4;

  SpanReader reader;
  QuantizedView blocks;
  bool skip_non_finite;
  bool one_block;
  uint32_t* maxima;

  NYBBLE_DEVICE void operator()() const {
    // A thread carries its maximum for as long as its wave stays in the same rectangles.
    int64_t rectangle = 0;
    uint32_t most = 0;
    for (int64_t i = grid_thread_index(); i - lane_index() < reader.spans; i += grid_threads()) {
      const Span span = reader.read(i);
      const int64_t next =
          one_block || span.count == 0 ? rectangle : blocks.scale_index<Fp8>(span.row, span.col);
      if (count_lanes(next != rectangle) > 0) {
        flush(rectangle, most);
        most = 0;
      }
      rectangle = next;
      most = greater(most, span.max_magnitude(skip_non_finite));
    }
    flush(rectangle, most);
  }

  /// A lane hands its maximum to a lower one in the same rectangle, or else writes it.
  NYBBLE_DEVICE void flush(int64_t rectangle, uint32_t most) const {
    for (int distance = 1; distance < kWaveSize; distance *= 2) {
      const uint32_t other = shuffle_xor(most, distance);
      if (shuffle_xor(rectangle, distance) == rectangle)
        most = (lane_index() & distance) != 0 ? 0 : greater(most, other);
    }
    if (most != 0) atomic_max(maxima + rectangle, most);
  }
};

struct FinishGlobalScale {
  static constexpr int kThreads = 1;
  static constexpr int kBlocksPerMultiprocessor = 1;

  const uint32_t* maximum;
  GlobalScales global;

  NYBBLE_DEVICE void operator()() const {
    *global.data = Nvfp4::global_for(float_of(*maximum), global.divides);
  }
};

struct Tally {
  Float64 sum = 0;
  Float64 count = 0;
};

/// Runs twice: over the values into a tally per block, then over those into the mean. The grid is the same on
/// every device, and so is the order of the sum.
struct FiniteMean {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  const float* values;
  int64_t count;
  Tally* tallies;  ///< kThreads of them.
  float* mean;     ///< Null in the first run.

  NYBBLE_DEVICE void operator()() const {
    const uint32_t thread = thread_index();
    Tally mine = mean != nullptr ? tallies[thread] : Tally{};
    for (int64_t i = grid_thread_index(); mean == nullptr && i < count; i += grid_threads()) {
      if (is_finite(values[i])) mine = {mine.sum + values[i], mine.count + 1};
    }
    auto* shared = &at<Tally>(shared_memory());
    for (uint32_t half = kThreads / 2; half > 0; half /= 2) {
      if (thread >= half && thread < 2 * half) shared[thread] = mine;
      sync_block();
      if (thread < half)
        mine = {mine.sum + shared[thread + half].sum, mine.count + shared[thread + half].count};
    }
    if (thread != 0) return;
    if (mean == nullptr)
      tallies[block_index()] = mine;
    else
      *mean = mine.count == 0 ? 0 : static_cast<float>(mine.sum / mine.count);
  }
};

struct NestScales {
  static constexpr int kThreads = NestedScales::kBlockSize;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Shared {
    CodeBook<kThreads> book;
    uint32_t wave_maxima[kThreads / kMinWaveSize];
  };

  const float* scales;
  int64_t count;
  const uint32_t* maximum;
  QuantizedView q;
  CodeBook<kThreads> book;

  NYBBLE_DEVICE void operator()() const {
    auto& shared = at<Shared>(shared_memory());
    const uint32_t thread = thread_index();
    const int64_t i = grid_thread_index();
    const bool has_nan = !is_finite(float_of(*maximum));
    shared.book.values[thread] = book.values[thread];
    shared.book.bounds[thread] = book.bounds[thread];
    shared.book.code_of_rank[thread] = book.code_of_rank[thread];
    if (i == thread)
      q.code_book[thread] = has_nan && thread == NestedScales::kNanCode ? kNan : book.values[thread];

    const float centred = i < count && is_finite(scales[i]) ? scales[i] - *q.nested_offset : 0;
    uint32_t most = wave_max(magnitude_bits(centred));
    if (lane_index() == 0) shared.wave_maxima[thread / kWaveSize] = most;
    sync_block();
    for (int wave = 0; wave < kThreads / kWaveSize; ++wave) most = greater(most, shared.wave_maxima[wave]);
    if (i >= count) return;

    const bool is_short = i - thread + kThreads > count;
    const float scale = Dynamic8::scale_for(float_of(most), is_short);
    if (thread == 0) q.nested_scales[block_index()] = scale;
    const uint32_t nearest =
        NestedScales::kept_finite(shared.book.nearest(Dynamic8::normalize(centred, scale, is_short)),
                                  shared.book.values.data(), scale, *q.nested_offset);
    at<uint8_t>(q.scales, i) = NestedScales::encode(nearest, scales[i], has_nan);
  }
};

std::shared_ptr<void> tensor_maximum(const Source& x, int64_t rows, int64_t cols, bool skip_non_finite,
                                     const Stream& stream) {
  QuantizedView whole{.format = Format::kFp8, .matrices = 1, .rows = rows, .cols = cols};
  if (is_one_run(x, whole)) whole = {.format = Format::kFp8, .matrices = 1, .rows = 1, .cols = rows * cols};
  whole.block_rows = whole.rows;
  whole.block_cols = round_up(whole.cols, kSpan);
  return rectangle_maxima(x, whole, skip_non_finite, stream);
}

}  // namespace

std::shared_ptr<void> rectangle_maxima(const Source& x, const QuantizedView& blocks, bool skip_non_finite,
                                       const Stream& stream) {
  const int64_t count = blocks.matrices * ceil_div(blocks.rows, blocks.block_rows) * blocks.blocks_per_row();
  std::shared_ptr<void> maxima = stream.zeroed_scratch(count * 4);
  const SpanReader reader(x, blocks);
  launch(RectangleMaxima{reader, blocks, skip_non_finite, count == 1, static_cast<uint32_t*>(maxima.get())},
         {blocks_to_stride(stream.gpu(), reader.spans, RectangleMaxima::kThreads)}, stream);
  return maxima;
}

void choose_global_scale(const Source& x, const QuantizedView& q, const Stream& stream) {
  const std::shared_ptr<void> maximum = tensor_maximum(x, q.total_rows(), q.cols, true, stream);
  launch(FinishGlobalScale{static_cast<uint32_t*>(maximum.get()), q.global}, {}, stream);
}

void choose_nested_offset(const float* scales, const QuantizedView& q, const Stream& stream) {
  constexpr int kBytes = FiniteMean::kThreads * sizeof(Tally);
  const std::shared_ptr<void> tallies = stream.scratch(kBytes);
  FiniteMean kernel{scales, ceil_div(q.numel(), q.block_cols), static_cast<Tally*>(tallies.get()), nullptr};
  launch(kernel, {FiniteMean::kThreads, kBytes}, stream);
  kernel.mean = q.nested_offset;
  launch(kernel, {1, kBytes}, stream);
}

void nest_scales(const float* scales, const QuantizedView& q, const Stream& stream) {
  const int64_t count = ceil_div(q.numel(), q.block_cols);
  const std::shared_ptr<void> maximum = tensor_maximum({.values = scales}, 1, count, false, stream);
  launch(NestScales{scales, count, static_cast<uint32_t*>(maximum.get()), q, kDynamic8Book},
         {ceil_div(count, NestScales::kThreads), sizeof(NestScales::Shared)}, stream);
}

}  // namespace nybble::gpu
