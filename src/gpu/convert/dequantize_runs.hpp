#pragma once

// The usual case of dequantize: a thread decodes a few runs of neighbouring codes.

#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {

inline constexpr int kRun = RunPair::kCols;  // values that a thread writes at once

struct Output {
  void* data;
  DType dtype;
  bool aligned;  ///< Whether every run starts on a chunk.

  /// The first `count` of `values`, from element `index` on.
  NYBBLE_DEVICE void store(int64_t index, const float (&values)[kRun], int count) const {
    if (!aligned || count < kRun) {
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (i < count) store_one(index + i, values[i]);
      }
    } else if (dtype == DType::kFloat32) {
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; i += 4) {
        at<Chunk>(data, (index + i) * 4) = {
            {bits_of(values[i]), bits_of(values[i + 1]), bits_of(values[i + 2]), bits_of(values[i + 3])}};
      }
    } else {
      at<Chunk>(data, index * 2) =
          dtype == DType::kBFloat16 ? round<BFloat16>(values) : round<Float16>(values);
    }
  }

  NYBBLE_DEVICE_COLD void store_one(int64_t index, float value) const {
    store_float(data, dtype, index, value);
  }

  template <class T>
  static NYBBLE_DEVICE Chunk round(const float (&v)[kRun]) {
    return {{round_pair<T>(v[0], v[1]), round_pair<T>(v[2], v[3]), round_pair<T>(v[4], v[5]),
             round_pair<T>(v[6], v[7])}};
  }
};

template <class F>
using RunCodes = std::conditional_t<F::kBits == 4, uint32_t, uint64_t>;

/// What a run's codes stand for, before any scale.
template <class F>
struct ElementsByTable {
  RunCodes<F> codes;
  const float* table;

  NYBBLE_DEVICE float operator[](int i) const {
    const int place = F::facts().high_nibble_first ? i ^ 1 : i;
    return table[codes >> (place * F::kBits) & (ElementTable<F>::kSize - 1)];
  }
};

template <class F, class Elements>
struct DequantizeRuns {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kRunsPerThread = 4;  // loaded together, to keep enough bytes in flight
  using Codes = RunCodes<F>;

  QuantizedView q;  ///< One long row, if that changes no index.
  ElementTable<F> elements;
  Output out;

  [[nodiscard]] NYBBLE_DEVICE bool tabulates_steps() const {
    return F::facts().has_byte_scales() && q.global.rows_each == 0;
  }

  NYBBLE_DEVICE void operator()() const {
    auto* table = &at<float>(shared_memory());
    release_successor();
    wait_for_predecessor();
    elements.fill(table, q);
    const int64_t first = (int64_t{block_index()} * kThreads * kRunsPerThread + thread_index()) * kRun;
    const int64_t numel = q.numel();
    Codes codes[kRunsPerThread];
    float steps[kRunsPerThread];
    [[maybe_unused]] uint32_t scales[kRunsPerThread];
    [[maybe_unused]] float zeros[kRunsPerThread];
    NYBBLE_UNROLL
    for (int run = 0; run < kRunsPerThread; ++run) {
      const int64_t index = lesser(first + run * kThreads * kRun, numel - kRun);
      const int64_t row = numel == q.cols ? 0 : index / q.cols;
      const int64_t col = index - row * q.cols;
      codes[run] = at<Codes>(q.codes, (row * q.code_cols<F>() + col) / kRun * F::kBits);
      // A one-byte scale is looked up later, so that no load waits for another.
      if (tabulates_steps())
        scales[run] = at<uint8_t>(q.scales, q.scale_index<F>(row, col));
      else
        steps[run] = q.step<F>(row, col);
      if constexpr (F::facts().may_have_zero_points) zeros[run] = q.zero<F>(q.scale_index<F>(row, col));
    }
    float* step_table = table + ElementTable<F>::kSize;
    if constexpr (F::facts().has_byte_scales()) {
      step_table[thread_index()] = q.global.at(0).apply(F::Scale::decode(thread_index()));
    }
    sync_block();
    NYBBLE_UNROLL
    for (int run = 0; run < kRunsPerThread; ++run) {
      const int64_t index = first + run * kThreads * kRun;
      if (index >= numel) return;
      if (tabulates_steps()) steps[run] = step_table[scales[run]];
      const Elements unscaled{codes[run], table};
      float values[kRun];
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i)
        values[i] = F::facts().may_have_zero_points ? unscaled[i] - zeros[run] : unscaled[i];
      scale_run(values, steps[run], largest_of(out.dtype));
      out.store(index, values, kRun);
    }
  }
};

/// For the interchange form when every run lies in one block and its codes are one aligned load. Otherwise it
/// does nothing, and returns false.
template <class F, class Elements = ElementsByTable<F>>
bool try_dequantize_runs(const PackedView& w, void* out, DType dtype, const Stream& stream) {
  using Runs = DequantizeRuns<F, Elements>;
  const QuantizedView q = w.quantized.as_one_row_if_possible();
  if (w.tiles != nullptr || q.group_index != nullptr || q.cols % kRun != 0 || q.block_cols % kRun != 0 ||
      !is_aligned(q.codes, F::kBits))
    return false;
  const int64_t blocks = ceil_div(q.numel(), Runs::kThreads * Runs::kRunsPerThread * kRun);
  launch(Runs{q, {}, {out, dtype, is_aligned(out, sizeof(Chunk))}},
         {.blocks = blocks,
          .shared_bytes = ElementTable<F>::kBytes + Runs::kThreads * sizeof(float),
          .overlaps = true},
         stream);
  return true;
}

}  // namespace nybble::gpu
