#include "gpu/convert/dequantize_runs.hpp"
#include "gpu/operations.hpp"
#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

constexpr int kBlockTiles = 8;

/// What the two kernels below share: a block decodes a few tiles of one panel, and a thread a RunPair of
/// each.
template <class F>
struct PanelJob {
  static constexpr int kThreads = kTileRuns;
  static constexpr int kBlocksPerMultiprocessor = 4;

  TileReader<F> reader;
  Output out;
  uint32_t first_block;  ///< Among those of the whole weight, as is the next.
  int64_t first_row;

  [[nodiscard]] NYBBLE_DEVICE TileIndex first_tile() const {
    return TileIndex::of(first_block + block_index(), reader.w.quantized, kBlockTiles);
  }

  [[nodiscard]] NYBBLE_DEVICE int count_from(const TileIndex& tile) const {
    const int64_t k_tiles = ceil_div(reader.w.quantized.cols, kTileCols);
    return static_cast<int>(lesser<int64_t>(k_tiles - tile.k_tile, kBlockTiles));
  }

  /// Every thread of the block must call it.
  [[nodiscard]] NYBBLE_DEVICE const float* fill_table() const {
    auto* table = &at<float>(shared_memory());
    reader.elements.fill(table, reader.w.quantized);
    sync_block();
    return table;
  }
};

/// For any interchange form.
template <class F>
struct DequantizeAny : PanelJob<F> {
  NYBBLE_DEVICE void operator()() const {
    const int64_t cols = this->reader.w.quantized.cols;
    const float* table = this->fill_table();
    TileIndex tile = this->first_tile();
    NYBBLE_NO_UNROLL
    for (int left = this->count_from(tile); left > 0; --left, ++tile.k_tile) {
      this->reader.template read<false>(
          tile, RunPair::of(static_cast<int>(thread_index())), table,
          [&](int /*side*/, int64_t row, int64_t col, const float (&values)[kRun]) {
            this->out.store((row - this->first_row) * cols + col, values,
                            static_cast<int>(lesser<int64_t>(cols - col, kRun)));
          });
    }
  }
};

/// For the packed form. What belongs to a row is worked out once, and each tile is loaded a turn early.
template <class F>
struct DequantizePacked : PanelJob<F> {
  using PanelJob<F>::reader;

  struct Row {
    bool exists;
    int64_t first_output;
    int64_t first_code;     ///< Counting through the whole tensor.
    const uint8_t* scales;  ///< This thread's in tile 0, as is the next.
    const uint8_t* zero_points;
    uint32_t raise;
    Global global;
  };

  struct Staged {
    Chunk codes;
    uint32_t scales[2];
    uint32_t zero_points[2];
  };

  NYBBLE_DEVICE void operator()() const {
    const TileLayout& layout = reader.layout;
    const TileIndex tile = this->first_tile();
    const int count = this->count_from(tile);
    const uint8_t* codes = reader.w.tiles + tile.code_offset(layout);
    if (thread_index() < kWaveSize) {
      wave_prefetch(codes, count * layout.code_tile_bytes);
      const int scale_bytes = (count >> layout.scale_shift) * layout.scale_tile_bytes();
      if (scale_bytes > 0) wave_prefetch(reader.w.tiles + tile.scale_offset(layout, 0, 0), scale_bytes);
    }
    const RunPair run = RunPair::of(static_cast<int>(thread_index()));
    const Row rows[2] = {row_of(tile, run, 0), row_of(tile, run, 1)};
    const auto cols = static_cast<int>(reader.w.quantized.cols);
    int col = static_cast<int>(tile.k_tile) * kTileCols + run.col;
    const int end = lesser(col + count * kTileCols, cols);
    codes += offset_of_run<F>(run);
    Staged next = load(codes, rows, lesser(col, cols - 1));
    const float* table = this->fill_table();
    NYBBLE_NO_UNROLL
    for (; col < end; col += kTileCols) {
      Staged staged = next;
      codes += layout.code_tile_bytes;
      if (col + kTileCols < end) next = load(codes, rows, col + kTileCols);
      staged.codes = plain_run<F>(staged.codes, run);
      NYBBLE_UNROLL
      for (int side = 0; side < 2; ++side) {
        if (rows[side].exists) write(staged, rows[side], side, col, lesser(cols - col, kRun), table);
      }
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Row row_of(TileIndex tile, RunPair run, int side) const {
    const QuantizedView& q = reader.w.quantized;
    const uint8_t* tiles = reader.w.tiles;
    const int64_t wanted = tile.panel * kPanelRows + run.row + side;
    const int64_t in_matrix = lesser(wanted, q.rows - 1);
    const int64_t row = tile.matrix * q.rows + in_matrix;
    tile.k_tile = 0;
    return {wanted < q.rows,
            (row - this->first_row) * q.cols,
            row * q.cols,
            F::facts().scales_sums
                ? &at<uint8_t>(q.scales,
                               narrow_scale_index<F>(q, tile.matrix, in_matrix, 0) * loose_scale_bytes())
                : tiles + tile.scale_offset(reader.layout, run.row + side, run.step()),
            tiles + tile.zero_point_offset(reader.layout, run.row + side, run.step()),
            raise_of_row<F>(tiles, reader.layout, row),
            F::facts().has_global_scale ? q.global.at(row) : Global{}};
  }

  /// Of a scale that lies outside the tiles.
  [[nodiscard]] NYBBLE_DEVICE int loose_scale_bytes() const {
    return reader.w.quantized.scale_dtype == DType::kFloat32 ? 4 : 2;
  }

  [[nodiscard]] NYBBLE_DEVICE Staged load(const uint8_t* codes, const Row (&rows)[2], uint32_t col) const {
    const QuantizedView& q = reader.w.quantized;
    const int64_t offset =
        F::facts().scales_sums
            ? int64_t{col / static_cast<uint32_t>(q.block_cols)} * loose_scale_bytes()
            : int64_t{col / kTileCols >> reader.layout.scale_shift} * reader.layout.scale_tile_bytes();
    Staged staged{at<Chunk>(codes)};
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      staged.scales[side] = load_scale_bits<F>(q, rows[side].scales + offset);
      if (F::facts().may_have_zero_points && q.has_zero_points)
        staged.zero_points[side] = rows[side].zero_points[offset];
    }
    return staged;
  }

  NYBBLE_DEVICE void write(const Staged& staged, const Row& row, int side, int col, int count,
                           const float* table) const {
    const QuantizedView& q = reader.w.quantized;
    const float scale =
        packed_scale<F>(q, staged.scales[side], row.raise, flat_block_of(q, row.first_code + col));
    float values[kRun];
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] = table[code_at<F>(staged.codes, side, i)];
    if (F::facts().may_have_zero_points && q.has_zero_points) {
      NYBBLE_UNROLL
      for (float& value : values)
        value -= table[flip_zero_point<F>(staged.zero_points[side]) % ElementTable<F>::kSize];
    }
    scale_run(values, F::facts().has_global_scale ? row.global.apply(scale) : scale, reader.largest, count);
    this->out.store(row.first_output + col, values, count);
  }
};

/// `panels` of them, from the one that `start` begins with.
template <class F>
void dequantize_panels(const PackedView& w, RowRange start, int64_t panels, void* out, DType dtype,
                       const Stream& stream) {
  static_assert(RowRange::kMultiple % kPanelRows == 0);
  const QuantizedView& q = w.quantized;
  const int64_t across = ceil_div(q.cols, kTileCols * kBlockTiles);
  const int64_t first_panel = start.matrix * ceil_div(q.rows, kPanelRows) + start.begin / kPanelRows;
  const Output rows{out, dtype, is_aligned(out, sizeof(Chunk)) && q.cols % kRun == 0};
  const PanelJob<F> job{TileReader<F>(w, dtype), rows, static_cast<uint32_t>(first_panel * across),
                        start.matrix * q.rows + start.begin};
  const Grid grid{panels * across, ElementTable<F>::kBytes};
  if constexpr (F::facts().is_tiled) {
    if (w.tiles != nullptr) return launch(DequantizePacked<F>{job}, grid, stream);
  }
  launch(DequantizeAny<F>{job}, grid, stream);
}

}  // namespace

void dequantize(const PackedView& w, void* out, DType dtype, const Stream& stream) {
  const QuantizedView& q = w.quantized;
  visit_format(q.format, [&]<class F>(F) {
    if (!try_dequantize_runs<F>(w, out, dtype, stream))
      dequantize_panels<F>(w, {}, q.matrices * ceil_div(q.rows, kPanelRows), out, dtype, stream);
  });
}

void dequantize_rows(const PackedView& w, RowRange range, void* out, DType dtype, const Stream& stream) {
  visit_format(w.quantized.format, [&]<class F>(F) {
    dequantize_panels<F>(w, range, ceil_div(range.end - range.begin, kPanelRows), out, dtype, stream);
  });
}

}  // namespace nybble::gpu
