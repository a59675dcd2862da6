#pragma once

// Exact, unhurried access to tiles, for everything but the tensor-core kernels.

#include "gpu/packed/tile_layout.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {

template <class F>
concept HasE2M1Codes = F::facts().element == ElementKind::kE2M1;

/// Half a chunk: eight neighbouring columns of two rows. A tile has kTileRuns of them, in row-major order.
struct RunPair {
  static constexpr int kCols = 8;

  int row;  ///< The first, in the tile.
  int col;

  static NYBBLE_DEVICE RunPair of(int index) { return {index / 8 * 2, index % 8 * kCols}; }

  [[nodiscard]] NYBBLE_DEVICE int step() const { return col / 16; }
  [[nodiscard]] NYBBLE_DEVICE int half() const { return col / kCols % 2; }
};

inline constexpr int kTileRuns = 2 * kTileSlots;

/// Where in its word a run's code lies, once the run is in the word's low bits.
template <class F>
constexpr int code_shift(int side, int col) {
  return (side * 2 + col % 2) * F::kBits;
}

template <class F>
NYBBLE_DEVICE uint32_t code_at(const Chunk& run, int side, int col) {
  return run.word[col / 2] >> code_shift<F>(side, col) & ((1U << F::kBits) - 1);
}

/// A word of tiled codes, as plain ones in the order of code_shift. Of 4-bit codes, only one half's are
/// wanted.
template <class F>
NYBBLE_DEVICE uint32_t plain_word(uint32_t word, int half) {
  if constexpr (HasE2M1Codes<F>)
    return E2M1Word::gather(word, half);
  else if constexpr (HasIntegerCodes<F>)
    return F::kBits == 4 ? Int4Word::gather(word, half) : word ^ kInt8Offset * 0x01010101;
  else
    return F::kBits == 4 ? word >> (half * 16) : word;
}

/// The inverse, for a whole word.
template <class F>
NYBBLE_DEVICE uint32_t tiled_word(uint32_t codes) {
  if constexpr (HasE2M1Codes<F>)
    return E2M1Word::scatter(codes);
  else if constexpr (HasIntegerCodes<F>)
    return F::kBits == 4 ? Int4Word::scatter(codes) : plain_word<F>(codes, 0);
  else
    return codes;
}

/// Turns a stored zero point into a tiled one, and back.
template <class F>
NYBBLE_DEVICE uint8_t flip_zero_point(uint8_t code) {
  return F::kBits == 8 ? code ^ kInt8Offset : code;
}

/// In its tile, of the chunk that holds a run.
template <class F>
NYBBLE_DEVICE int offset_of_run(RunPair run) {
  return chunk_offset(run.row, run.step()) + (F::kBits == 8 ? run.half() * kChunkPlaneBytes : 0);
}

/// From that chunk to what `code_at` takes.
template <class F>
NYBBLE_DEVICE Chunk plain_run(Chunk chunk, RunPair run) {
  NYBBLE_UNROLL
  for (uint32_t& word : chunk.word) word = plain_word<F>(word, run.half());
  return chunk;
}

template <class F>
NYBBLE_DEVICE Chunk load_run(const uint8_t* tile, RunPair run) {
  return plain_run<F>(at<Chunk>(tile, offset_of_run<F>(run)), run);
}

/// One code, by its place in the tile.
template <class F>
NYBBLE_DEVICE uint32_t load_code(const uint8_t* tile, int row, int col) {
  const RunPair run{row, col};
  const uint32_t word = at<uint32_t>(tile, offset_of_run<F>(run) + col / 2 % 4 * 4);
  return plain_word<F>(word, run.half()) >> code_shift<F>(row % 2, col) & ((1U << F::kBits) - 1);
}

/// Of element `index`. A flat block's length is a power of two, so the exponent of its float is the shift.
NYBBLE_DEVICE int64_t flat_block_of(const QuantizedView& q, int64_t index) {
  return index >> ((bits_of(static_cast<float>(static_cast<uint32_t>(q.block_cols))) >> 23) - 127);
}

/// QuantizedView::scale_index for a tiled weight whose scales are not swizzled. It divides in 32 bits, which
/// a GPU does without a call.
template <class F>
NYBBLE_DEVICE int64_t narrow_scale_index(const QuantizedView& q, uint32_t matrix, uint32_t row,
                                         uint32_t col) {
  const auto height = static_cast<uint32_t>(q.block_rows);
  const auto width = static_cast<uint32_t>(q.block_cols);
  if constexpr (F::kBlocking == Blocking::kFlat)
    return flat_block_of(q, (matrix * q.rows + row) * q.cols + col);
  const uint32_t block_row = matrix * ceil_div(static_cast<uint32_t>(q.rows), height) + row / height;
  return int64_t{block_row} * ceil_div(static_cast<uint32_t>(q.cols), width) + col / width;
}

/// A scale, not yet decoded, so that nothing need wait for the load.
template <class F>
NYBBLE_DEVICE uint32_t load_scale_bits(const QuantizedView& q, const void* scale) {
  if (F::facts().has_byte_scales() || (F::facts().may_nest_scales && q.nested_scales != nullptr))
    return at<uint8_t>(scale);
  return q.scale_dtype == DType::kFloat32 ? at<uint32_t>(scale) : at<uint16_t>(scale);
}

/// What `pack` has added to the scale codes of a row, which counts through all matrices.
template <class F>
NYBBLE_DEVICE uint32_t raise_of_row(const uint8_t* tiles, const TileLayout& layout, int64_t row) {
  return HasExponentScales<F> ? RowNote::raise_of(tiles[layout.notes_start() + row]) : 0;
}

/// The value of a packed weight's scale, without the global scale. `index` is its place among the stored
/// ones, which only nested scales need.
template <class F>
NYBBLE_DEVICE float packed_scale(const QuantizedView& q, uint32_t bits, uint32_t raise = 0,
                                 int64_t index = 0) {
  if constexpr (HasExponentScales<F>) {
    return E8M0::decode((bits - raise) & 0xFF);
  } else if constexpr (HasE4M3Scales<F>) {
    return E4M3::decode(NormalScale::to_e4m3(bits));
  } else if constexpr (F::facts().scale == ScaleKind::kFloating) {
    if (q.scale_dtype == DType::kFloat16) return widen<Float16>(bits, Half::kLow);
    return float_of(q.scale_dtype == DType::kBFloat16 ? bits << 16 : bits);
  } else {
    static_assert(F::facts().scale == ScaleKind::kFloat32);
    return q.nested_scales == nullptr ? float_of(bits) : q.nested_scale(bits, index);
  }
}

/// The same, of one that lies in the tiles.
template <class F>
NYBBLE_DEVICE float load_tiled_scale(const PackedView& w, const TileLayout& layout, const uint8_t* scale,
                                     int64_t row, int64_t index) {
  return packed_scale<F>(w.quantized, load_scale_bits<F>(w.quantized, scale),
                         raise_of_row<F>(w.tiles, layout, row), index);
}

/// Every lane of a wave calls it, with neighbouring runs.
template <class F>
NYBBLE_DEVICE void store_run(uint8_t* tile, RunPair run, Chunk chunk) {
  NYBBLE_UNROLL
  for (uint32_t& word : chunk.word)
    word = tiled_word<F>(F::kBits == 4 ? word | shuffle_xor(word, 1) << 16 : word);
  if (F::kBits == 4 && run.half() == 1) return;
  at<Chunk>(tile, chunk_offset(run.row, run.step()) + run.half() * kChunkPlaneBytes) = chunk;
}

/// Which tile of which matrix.
struct TileIndex {
  int64_t matrix;
  int64_t panel;  ///< Within the matrix.
  int64_t k_tile;

  /// The first of group `tile`, if each panel's tiles are taken `grouped` at a time.
  static NYBBLE_DEVICE TileIndex of(uint32_t tile, const QuantizedView& q, int grouped = 1) {
    const auto k_tiles = static_cast<uint32_t>(ceil_div(q.cols, kTileCols * grouped));
    const auto panels = static_cast<uint32_t>(ceil_div(q.rows, kPanelRows));
    return {tile / k_tiles / panels, tile / k_tiles % panels, int64_t{tile % k_tiles} * grouped};
  }

  [[nodiscard]] NYBBLE_DEVICE int64_t code_offset(const TileLayout& layout) const {
    return layout.code_offset(matrix * layout.panels + panel, static_cast<int>(k_tile));
  }

  [[nodiscard]] NYBBLE_DEVICE int64_t scale_offset(const TileLayout& layout, int row, int step) const {
    return scales_offset(layout) + layout.offset_of_scale(row, step * layout.blocks_per_tile / kTileSteps);
  }

  [[nodiscard]] NYBBLE_DEVICE int64_t zero_point_offset(const TileLayout& layout, int row, int step) const {
    return scales_offset(layout) +
           layout.offset_of_zero_point(row, step * layout.blocks_per_tile / kTileSteps);
  }

  /// As QuantizedView::zero.
  template <class F>
  [[nodiscard]] NYBBLE_DEVICE float zero(const PackedView& w, const TileLayout& layout, int row,
                                         int step) const {
    if constexpr (F::facts().may_have_zero_points) {
      if (w.quantized.has_zero_points)
        return static_cast<float>(
            F::decode(flip_zero_point<F>(w.tiles[zero_point_offset(layout, row, step)])));
    }
    return 0;
  }

  /// Calls `visit(side, row, col)` for each row of the run that lies in the matrix, if the run starts before
  /// `cols`. They count through the whole tensor.
  template <class Visitor>
  NYBBLE_DEVICE void for_each_row(const QuantizedView& q, RunPair run, int64_t cols, Visitor&& visit) const {
    const int64_t row = panel * kPanelRows + run.row;
    const int64_t col = k_tile * kTileCols + run.col;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      if (row + side < q.rows && col < cols) visit(side, matrix * q.rows + row + side, col);
    }
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE int64_t scales_offset(const TileLayout& layout) const {
    return layout.scale_offset(matrix * layout.panels + panel, static_cast<int>(k_tile));
  }
};

inline int64_t tile_count(const QuantizedView& q, int grouped = 1) {
  return q.matrices * ceil_div(q.rows, kPanelRows) * ceil_div(q.cols, kTileCols * grouped);
}

/// What each code stands for, before any scale. Kernels copy it to shared memory.
template <class F>
struct ElementTable {
  static constexpr int kSize = 1 << F::kBits;
  static constexpr int kBytes = kSize * sizeof(float);

  std::array<float, 16> nibbles{};

  ElementTable() {
    if constexpr (F::kBits == 4) nibbles = nibble_values<F>();
  }

  [[nodiscard]] NYBBLE_DEVICE float value(uint32_t code, const QuantizedView& q) const {
    if constexpr (HasMinifloatCodes<F>)
      return F::Element::decode(code);
    else if constexpr (F::facts().element == ElementKind::kStoredBook)
      return q.code_book[code];
    else if constexpr (F::kBits == 4)
      return nibbles[code];
    else if constexpr (HasIntegerCodes<F>)
      return static_cast<float>(F::decode(code));
    else
      static_assert(kIsHandled<F>);
  }

  NYBBLE_DEVICE void fill(float* table, const QuantizedView& q) const {
    for (uint32_t code = thread_index(); code < kSize; code += block_threads()) table[code] = value(code, q);
  }
};

/// Turns the first `count` elements into their decoded_value. Hardly any run needs more than the multiplies.
NYBBLE_DEVICE void scale_run(float (&elements)[RunPair::kCols], float step, float largest,
                             int count = RunPair::kCols) {
  float most = 0;
  NYBBLE_UNROLL
  for (const float element : elements) most = maximum(most, absolute(element));
  if (count == RunPair::kCols && absolute(most * step) <= largest) {
    NYBBLE_UNROLL
    for (float& element : elements) element *= step;
    return;
  }
  NYBBLE_UNROLL
  for (int i = 0; i < RunPair::kCols; ++i)
    elements[i] = i < count ? decoded_value(elements[i], step, largest) : 0;
}

/// Decodes either form of a weight, as reference::value does.
template <class F>
struct TileReader {
  using Values = float[RunPair::kCols];

  PackedView w;
  TileLayout layout;
  ElementTable<F> elements;
  float largest;  ///< Of the type that the values are for.

  TileReader(const PackedView& weight, DType dtype)
      : w(weight), layout(weight.quantized), largest(largest_of(dtype)) {}

  /// Calls `visit(side, row, col, values)` as TileIndex::for_each_row does. Values past the last column are
  /// zero.
  template <bool kMayBeTiled = true, class Visitor>
  NYBBLE_DEVICE void read(TileIndex tile, RunPair run, const float* table, Visitor&& visit) const {
    const QuantizedView& q = w.quantized;
    const bool is_tiled = kMayBeTiled && F::facts().is_tiled && w.tiles != nullptr;
    const Chunk codes = is_tiled ? load_run<F>(w.tiles + tile.code_offset(layout), run) : Chunk{};
    tile.for_each_row(q, run, q.cols, [&](int side, int64_t row, int64_t col) {
      const int count = static_cast<int>(lesser<int64_t>(q.cols - col, RunPair::kCols));
      Values values;
      if (is_tiled) {
        const float step =
            tiled_step(w.tiles + tile.scale_offset(layout, run.row + side, run.step()), row, col);
        const float zero = tile.zero<F>(w, layout, run.row + side, run.step());
        NYBBLE_UNROLL
        for (int i = 0; i < RunPair::kCols; ++i) values[i] = table[code_at<F>(codes, side, i)] - zero;
        scale_run(values, step, largest, count);
      } else {
        NYBBLE_UNROLL
        for (int i = 0; i < RunPair::kCols; ++i) values[i] = i < count ? plain_value(table, row, col + i) : 0;
      }
      visit(side, row, col, values);
    });
  }

 private:
  NYBBLE_DEVICE_COLD float plain_value(const float* table, int64_t row, int64_t col) const {
    const QuantizedView& q = w.quantized;
    return q.value<F>(table[q.code<F>(row * q.code_cols<F>() + col)], row, col, largest);
  }

  NYBBLE_DEVICE float tiled_step(const uint8_t* scale, int64_t row, int64_t col) const {
    const QuantizedView& q = w.quantized;
    if constexpr (F::facts().scales_sums || !F::facts().is_tiled) {
      return q.step<F>(row, col);
    } else {
      const bool is_nested = F::facts().may_nest_scales && q.nested_scales != nullptr;
      const float value =
          load_tiled_scale<F>(w, layout, scale, row, is_nested ? q.scale_index<F>(row, col) : 0);
      return F::facts().has_global_scale ? q.global.at(row).apply(value) : value;
    }
  }
};

/// As visit_format, for the formats of which `kFact` is true.
template <bool FormatFacts::* kFact, class Visitor>
void visit_format_with(Format format, Visitor&& visitor) {
  visit_format(format, [&]<class F>(F traits) {
    if constexpr (F::facts().*kFact) visitor(traits);
  });
}

}  // namespace nybble::gpu
