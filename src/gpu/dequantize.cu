#include "gpu/operations.hpp"
#include "gpu/tiles.hpp"

namespace nybble::gpu {
namespace {

constexpr int kRun = RunPair::kCols;  // values that a thread writes at once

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

/// For the interchange form when every run lies in one block and its codes are one aligned load.
template <class F>
struct DequantizeRuns {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kRunsPerThread = 4;  // loaded together, to keep enough bytes in flight
  using Codes = std::conditional_t<F::kBits == 4, uint32_t, uint64_t>;

  Encoded q;  ///< One long row, if that changes no index.
  ElementTable<F> elements;
  Output out;

  [[nodiscard]] NYBBLE_DEVICE bool tabulates_steps() const {
    return F::kBlocking == Blocking::kAlongRows && q.global.rows_each == 0;
  }

  NYBBLE_DEVICE void operator()() const {
    auto* table = &at<float>(shared_memory());
    elements.fill(table, q);
    const int64_t first = (int64_t{block_index()} * kThreads * kRunsPerThread + thread_index()) * kRun;
    const int64_t numel = q.numel();
    Codes codes[kRunsPerThread];
    float steps[kRunsPerThread];
    [[maybe_unused]] uint32_t scales[kRunsPerThread];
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
    }
    float* step_table = table + ElementTable<F>::kSize;
    if constexpr (F::kBlocking == Blocking::kAlongRows) {
      step_table[thread_index()] = q.global.at(0).apply(F::Scale::decode(thread_index()));
    }
    sync_block();
    NYBBLE_UNROLL
    for (int run = 0; run < kRunsPerThread; ++run) {
      const int64_t index = first + run * kThreads * kRun;
      if (index >= numel) return;
      if (tabulates_steps()) steps[run] = step_table[scales[run]];
      float values[kRun];
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const int place = F::kBits == 4 && F::kBlocking == Blocking::kFlat ? i ^ 1 : i;
        values[i] = table[codes[run] >> (place * F::kBits) & (ElementTable<F>::kSize - 1)] * steps[run];
      }
      out.store(index, values, kRun);
    }
  }
};

/// For everything else: a block decodes a few tiles of one panel.
template <class F>
struct DequantizeTiles {
  static constexpr int kThreads = kTileRuns;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kTiles = 8;

  TileReader<F> reader;
  Output out;

  NYBBLE_DEVICE void operator()() const {
    const Encoded& q = reader.w.encoded;
    auto* table = &at<float>(shared_memory());
    reader.elements.fill(table, q);
    TileIndex tile = TileIndex::of(block_index(), q, kTiles);
    const int count = static_cast<int>(lesser<int64_t>(ceil_div(q.cols, kTileCols) - tile.k_tile, kTiles));
    if (reader.w.tiles != nullptr && thread_index() < kWaveSize) {
      const TileLayout& layout = reader.layout;
      wave_prefetch(reader.w.tiles + tile.code_offset(layout), count * layout.code_tile_bytes);
      const int scale_bytes = (count >> layout.scale_shift) * layout.scale_tile_bytes();
      if (scale_bytes > 0) wave_prefetch(reader.w.tiles + tile.scale_offset(layout, 0, 0), scale_bytes);
    }
    sync_block();
    NYBBLE_NO_UNROLL
    for (int i = 0; i < count; ++i, ++tile.k_tile) {
      reader.read(tile, RunPair::of(static_cast<int>(thread_index())), table,
                  [&](int /*side*/, int64_t row, int64_t col, const float (&values)[kRun]) {
                    out.store(row * q.cols + col, values,
                              static_cast<int>(lesser<int64_t>(q.cols - col, kRun)));
                  });
    }
  }
};

}  // namespace

void dequantize(const Packed& w, void* out, DType dtype, const Stream& stream) {
  const Encoded q = w.tiles == nullptr ? w.encoded.as_one_row_if_possible() : w.encoded;
  const bool whole_runs = q.cols % kRun == 0;
  const Output output{out, dtype, whole_runs && is_aligned(out, sizeof(Chunk))};
  visit_format(q.format, [&]<class F>(F) {
    using Runs = DequantizeRuns<F>;
    if (w.tiles == nullptr && whole_runs && q.block_cols % kRun == 0 && is_aligned(q.codes, F::kBits)) {
      const int64_t blocks = ceil_div(q.numel(), Runs::kThreads * Runs::kRunsPerThread * kRun);
      launch(Runs{q, {}, output}, {blocks, ElementTable<F>::kBytes + Runs::kThreads * sizeof(float)}, stream);
    } else {
      const Output rows{out, dtype, output.aligned && w.encoded.cols % kRun == 0};
      launch(DequantizeTiles<F>{TileReader<F>(w), rows},
             {tile_count(w.encoded, DequantizeTiles<F>::kTiles), ElementTable<F>::kBytes}, stream);
    }
  });
}

}  // namespace nybble::gpu
