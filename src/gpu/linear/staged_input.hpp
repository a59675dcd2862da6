#pragma once

// A few rows of activations, whole, in a block's shared memory. Having them there is what lets a multiply
// normalize them too.

#include "gpu/eight.hpp"
#include "gpu/linear/fusion.hpp"

namespace nybble::gpu {

struct InputStaging {
  int tokens;
  int rows;                    ///< The tokens, then the norm's weight if there is one.
  int chunks;                  ///< Of a row.
  uint32_t chunks_reciprocal;  ///< 2^32 / chunks, rounded up.
  Norm norm;

  InputStaging(const Problem& p, bool normalizes)
      : tokens(static_cast<int>(p.tokens)),
        rows(tokens + (normalizes ? 1 : 0)),
        chunks(p.layout.k_tiles * kTileCols / 8),
        chunks_reciprocal(static_cast<uint32_t>(ceil_div(uint64_t{1} << 32, chunks))),
        norm(normalizes ? p.fusion->norm : Norm{}) {}

  /// An odd number of chunks, so that two tokens' reads fall in different banks.
  [[nodiscard]] constexpr int row_bytes() const { return (chunks + 1) * int{sizeof(Chunk)}; }
  [[nodiscard]] constexpr int bytes() const { return rows * row_bytes(); }

  /// Whether a norm's weight can be staged as one more token.
  static bool takes_norm(const Problem& p) {
    const Rows& weight = p.fusion->norm.weight;
    return weight.dtype == p.x.values.dtype && is_aligned(weight.data, sizeof(Chunk)) &&
           p.w.quantized.cols % kTileCols == 0;
  }

  /// The whole block calls it. On return it is synchronized, and the previous kernel has ended. `totals` has
  /// room for a float for each token and wave.
  template <class T>
  NYBBLE_DEVICE void stage(const Rows& x, uint8_t* memory, float* totals) const {
    constexpr int kAtOnce = 4;
    const int threads = static_cast<int>(block_threads());
    const int count = rows * chunks;
    NYBBLE_NO_UNROLL
    for (int first = static_cast<int>(thread_index()); first < count; first += kAtOnce * threads) {
      const Chunk* sources[kAtOnce];
      int places[kAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = first + i * threads;
        const auto row = static_cast<int>(uint64_t{chunks_reciprocal} * static_cast<uint32_t>(index) >> 32);
        const void* from = row < tokens ? &at<uint8_t>(x.data, row * x.stride * 2) : norm.weight.data;
        sources[i] = &at<Chunk>(from) + (index - row * chunks);
        places[i] = index + row;
      }
      wait_for_predecessor();  // As late as can be.
      Chunk loaded[kAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * threads < count) loaded[i] = load_once(sources[i]);
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * threads < count) (&at<Chunk>(memory))[places[i]] = loaded[i];
      }
    }
    wait_for_predecessor();
    sync_block();
    if (norm.exists()) normalize<T>(memory, totals);
  }

 private:
  template <class T>
  NYBBLE_DEVICE void normalize(uint8_t* memory, float* totals) const {
    const int threads = static_cast<int>(block_threads());
    const int thread = static_cast<int>(thread_index());
    const int waves = threads / kWaveSize;
    const auto row_of = [&](int row) { return &at<Chunk>(memory, row * row_bytes()); };
    NYBBLE_NO_UNROLL
    for (int token = 0; token < tokens; ++token) {
      float squares = 0;
      NYBBLE_NO_UNROLL
      for (int i = thread; i < chunks; i += threads) squares += Eight<T>::of(row_of(token)[i]).squares();
      squares = wave_sum(squares);
      if (lane_index() == 0) totals[token * waves + thread / kWaveSize] = squares;
    }
    sync_block();
    NYBBLE_NO_UNROLL
    for (int token = 0; token < tokens; ++token) {
      const float squares = wave_sum(lane_index() < waves ? totals[token * waves + lane_index()] : 0);
      const float scale =
          inverse_root(divide_roughly(squares, static_cast<float>(chunks * 8)) + norm.epsilon);
      NYBBLE_NO_UNROLL
      for (int i = thread; i < chunks; i += threads)
        row_of(token)[i] =
            Eight<T>::of(row_of(token)[i]).times(scale, Eight<T>::of(row_of(tokens)[i])).rounded();
    }
    sync_block();
  }
};

}  // namespace nybble::gpu
