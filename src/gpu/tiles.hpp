#pragma once

// Exact, unhurried access to tiles, for everything but the tensor-core kernels.

#include "gpu/primitives.hpp"
#include "gpu/tile_layout.hpp"

namespace nybble::gpu {

template <class F>
concept HasE2M1Codes = std::is_same_v<typename F::Element, E2M1>;

/// One thread's share of a tile, with its codes in plain order.
template <class F>
struct Slot {
  static constexpr int kChunks = F::kBits / 4;
  static constexpr int kCodesPerWord = 32 / F::kBits;

  Chunk chunks[kChunks] = {};

  static NYBBLE_DEVICE Slot load(const uint8_t* tile, int slot) {
    Slot result;
    NYBBLE_UNROLL
    for (int c = 0; c < kChunks; ++c) result.chunks[c] = at<Chunk>(tile, c * kChunkPlaneBytes + slot * 16);
    if constexpr (HasE2M1Codes<F>) {
      NYBBLE_UNROLL
      for (uint32_t& word : result.chunks[0].word) word = E2M1Word::gather(word);
    }
    return result;
  }

  NYBBLE_DEVICE void store(uint8_t* tile, int slot) && {
    if constexpr (HasE2M1Codes<F>) {
      NYBBLE_UNROLL
      for (uint32_t& word : chunks[0].word) word = E2M1Word::scatter(word);
    }
    NYBBLE_UNROLL
    for (int c = 0; c < kChunks; ++c) at<Chunk>(tile, c * kChunkPlaneBytes + slot * 16) = chunks[c];
  }

  [[nodiscard]] NYBBLE_DEVICE uint32_t code(int step, int pair, int element) const {
    const int i = step * 8 + pair * 2 + element;
    const int word = i / kCodesPerWord;
    return chunks[word / 4].word[word % 4] >> (i % kCodesPerWord * F::kBits) & ((1U << F::kBits) - 1);
  }

  NYBBLE_DEVICE void put_code(int step, int pair, int element, uint32_t code) {
    const int i = step * 8 + pair * 2 + element;
    const int word = i / kCodesPerWord;
    chunks[word / 4].word[word % 4] |= code << (i % kCodesPerWord * F::kBits);
  }
};

/// Which tile of which matrix.
struct TileIndex {
  int64_t matrix;
  int64_t panel;  ///< Within the matrix.
  int64_t k_tile;

  static NYBBLE_DEVICE TileIndex of(int64_t tile, const Encoded& q) {
    const int64_t k_tiles = ceil_div(q.cols, kTileCols);
    const int64_t panels = ceil_div(q.rows, kPanelRows);
    return {tile / k_tiles / panels, tile / k_tiles % panels, tile % k_tiles};
  }

  [[nodiscard]] NYBBLE_DEVICE int64_t code_offset(const TileLayout& layout) const {
    return layout.code_offset(matrix * layout.panels + panel, static_cast<int>(k_tile));
  }

  /// Of the first of the scales that row `row` of this tile has.
  [[nodiscard]] NYBBLE_DEVICE int64_t scale_offset(const TileLayout& layout, int row) const {
    return layout.scale_offset(matrix * layout.panels + panel, static_cast<int>(k_tile)) +
           row * layout.scale_row_bytes;
  }
};

inline int64_t tile_count(const Encoded& q) {
  return q.matrices * ceil_div(q.rows, kPanelRows) * ceil_div(q.cols, kTileCols);
}

/// What each code stands for, before any scale. Kernels copy it to shared memory.
template <class F>
struct ElementTable {
  static constexpr int kSize = 1 << F::kBits;
  static constexpr int kBytes = kSize * sizeof(float);

  std::array<float, 16> book{};

  ElementTable() {
    if constexpr (F::kBlocking == Blocking::kFlat && F::kBits == 4) book = F::book().values;
  }

  NYBBLE_DEVICE void fill(float* table, const Encoded& q) const {
    for (uint32_t code = thread_index(); code < kSize; code += block_threads()) {
      if constexpr (F::kFormat == Format::kDynamic8) table[code] = q.code_book[code];
      else if constexpr (F::kBlocking == Blocking::kFlat) table[code] = book[code];
      else table[code] = F::Element::decode(code);
    }
  }
};

/// Decodes tiles of either form of a weight into shared memory, as reference::value does.
template <class F>
struct TileReader {
  /// Floats from one row of a decoded tile to the next. Rows stay aligned, and slots spread over the banks.
  static constexpr int kStride = kTileCols + 4;
  static constexpr int kBytes = kPanelRows * kStride * sizeof(float);

  Packed w;
  TileLayout layout;
  ElementTable<F> elements;

  explicit TileReader(const Packed& weight) : w(weight), layout(weight.encoded) {}

  /// For a block of kTileSlots threads. Entries outside the matrix become zero.
  NYBBLE_DEVICE void read(TileIndex tile, const float* table, float* values) const {
    if (w.tiles != nullptr) read_tiled(tile, table, values);
    else read_plain(tile, table, values);
  }

 private:
  NYBBLE_DEVICE void read_plain(TileIndex tile, const float* table, float* values) const {
    const Encoded& q = w.encoded;
    for (int i = static_cast<int>(thread_index()); i < kPanelRows * kTileCols; i += kTileSlots) {
      const int64_t local_row = tile.panel * kPanelRows + i / kTileCols;
      const int64_t row = tile.matrix * q.rows + local_row;
      const int64_t col = tile.k_tile * kTileCols + i % kTileCols;
      values[i / kTileCols * kStride + i % kTileCols] =
          local_row < q.rows && col < q.cols ? table[q.code<F>(row * q.code_cols<F>() + col)] * q.step<F>(row, col) : 0;
    }
  }

  NYBBLE_DEVICE float tiled_step(const uint8_t* scales, int64_t row, int64_t col, int step) const {
    const Encoded& q = w.encoded;
    if constexpr (F::kBlocking == Blocking::kFlat) {
      const int block = step * layout.blocks_per_tile / kTileSteps;
      if (q.nested_scales == nullptr) return at<float>(scales, block * 4);
      return q.nested_scale(scales[block], q.scale_index<F>(row, col));
    } else if constexpr (MxFormat<F>) {
      return E8M0::decode(scales[step / 2]);
    } else if constexpr (F::kBlocking == Blocking::kAlongRows) {
      return NormalScale::value(scales[step]);
    } else {
      return q.step<F>(row, col);
    }
  }

  NYBBLE_DEVICE void read_tiled(TileIndex tile, const float* table, float* values) const {
    const Encoded& q = w.encoded;
    const int slot = static_cast<int>(thread_index());
    const Slot<F> codes = Slot<F>::load(w.tiles + tile.code_offset(layout), slot);
    const int64_t first_col = tile.k_tile * kTileCols;
    const int cols = static_cast<int>(lesser<int64_t>(q.cols - first_col, kTileCols));
    // Tiled fp8 has one scale in each row of a tile.
    constexpr int kStepsPerScale = F::kFormat == Format::kNvfp4 ? 1 : F::kFormat == Format::kFp8 ? 4 : 2;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int tile_row = slot_row(slot, side);
      const int64_t local_row = tile.panel * kPanelRows + tile_row;
      const int64_t row = tile.matrix * q.rows + lesser(local_row, q.rows - 1);
      const int valid_cols = local_row < q.rows ? cols : 0;
      const uint8_t* scales = w.tiles + tile.scale_offset(layout, tile_row);
      const Global global = q.global.at(row);
      float scale = 0;
      NYBBLE_UNROLL
      for (int step = 0; step < kTileSteps; ++step) {
        if (step % kStepsPerScale == 0) {
          scale = tiled_step(scales, row, first_col + lesser(step * 16, cols - 1), step);
          if constexpr (F::kFormat == Format::kNvfp4) scale = global.apply(scale);
        }
        NYBBLE_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int pair = side + i / 2 * 2;
          const int col = slot_col(slot, step, pair) + i % 2;
          values[tile_row * kStride + col] = col < valid_cols ? table[codes.code(step, pair, i % 2)] * scale : 0;
        }
      }
    }
  }
};

/// As visit_format, for the formats that can be multiplied.
template <class Visitor>
void visit_weight_format(Format format, Visitor&& visitor) {
  visit_format(format, [&]<class F>(F traits) {
    if constexpr (F::kFormat != Format::kDynamic8) visitor(traits);
  });
}

}  // namespace nybble::gpu
