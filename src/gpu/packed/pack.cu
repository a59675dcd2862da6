#include "gpu/operations.hpp"
#include "gpu/packed/survey.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {
namespace {

/// Whether a run at `col` is the one that moves a tiled block's scale.
template <class F>
NYBBLE_DEVICE bool starts_block(const TileLayout& layout, int64_t col) {
  return !F::facts().scales_sums && (col & (layout.block_cols - 1)) == 0;
}

/// A scale of two or four bytes, bit for bit.
NYBBLE_DEVICE void copy_float(const void* from, void* to, int bytes) {
  if (bytes == 4)
    at<uint32_t>(to) = at<uint32_t>(from);
  else
    at<uint16_t>(to) = at<uint16_t>(from);
}

template <class F>
struct Pack {
  static constexpr int kThreads = kTileRuns;
  static constexpr int kBlocksPerMultiprocessor = 1;

  QuantizedView q;
  TileLayout layout;
  uint8_t* tiles;
  int64_t tile_count;
  RowSurvey* surveys;

  NYBBLE_DEVICE void operator()() const {
    const RunPair run = RunPair::of(static_cast<int>(thread_index()));
    for (int64_t index = block_index(); index < tile_count; index += grid_blocks()) {
      const TileIndex tile = TileIndex::of(static_cast<uint32_t>(index), q);
      Chunk codes{};
      RowSurvey seen[2] = {};
      tile.for_each_row(q, run, q.code_cols<F>(), [&](int side, int64_t row, int64_t col) {
        const int64_t scale_index = q.scale_index<F>(row, col);
        const bool has_values = read_codes(row, col, side, codes, seen[side]);
        const float scale = q.scale<F>(scale_index);
        // Encoders set the scale of a block of zeros far below the rest. That matters only if sums pass
        // through it, which they never do through zero.
        const bool ignores_codes = !HasMinifloatCodes<F> || F::facts().scales_sums;
        seen[side].add_scale(scale, ignores_codes ? scale != 0 : has_values);
        const bool cannot_be_zero = HasE4M3Scales<F> || (F::facts().scales_sums && q.block_cols < q.cols);
        if (cannot_be_zero && has_values && scale == 0) seen[side].add(Flaw::kMisread);
        if (!starts_block<F>(layout, col)) return;
        pack_scale(scale_index, tiles + tile.scale_offset(layout, run.row + side, run.step()), seen[side]);
        if (F::facts().may_have_zero_points && q.has_zero_points) {
          tiles[tile.zero_point_offset(layout, run.row + side, run.step())] =
              flip_zero_point<F>(q.zero_points[scale_index]);
        }
      });
      store_run<F>(tiles + tile.code_offset(layout), run, codes);
      hand_in(seen[0], tile, run.row);
      hand_in(seen[1], tile, run.row + 1);
    }
  }

  /// Every lane of the wave must call it. Rows in the padding have nothing to hand in.
  NYBBLE_DEVICE void hand_in(const RowSurvey& seen, const TileIndex& tile, int row) const {
    constexpr int kRowLanes = kTileCols / RunPair::kCols;
    const int64_t in_all = tile.matrix * q.rows + tile.panel * kPanelRows + row;
    const RowSurvey most{wave_max(seen.top_exponent, kRowLanes), wave_max(seen.depth, kRowLanes),
                         wave_max(seen.flaw, kRowLanes)};
    if (lane_index() % kRowLanes != 0) return;
    if (most.top_exponent != 0) atomic_max(&surveys[in_all].top_exponent, most.top_exponent);
    if (most.depth != 0) atomic_max(&surveys[in_all].depth, most.depth);
    if (most.flaw != 0) atomic_max(&surveys[in_all].flaw, most.flaw);
  }

  /// Returns whether any is a float other than zero.
  NYBBLE_DEVICE bool read_codes(int64_t row, int64_t col, int side, Chunk& codes, RowSurvey& seen) const {
    uint32_t most = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < RunPair::kCols; ++i) {
      const uint32_t code = col + i < q.code_cols<F>() ? q.code<F>(row * q.code_cols<F>() + col + i) : 0;
      codes.word[i / 2] |= code << code_shift<F>(side, i);
      most = greater(most, code & ((1U << (F::kBits - 1)) - 1));
    }
    if constexpr (HasMinifloatCodes<F>) {
      // What pads a row is no weight.
      const bool has_nan = is_nan(F::Element::decode(most)) && col + RunPair::kCols <= q.cols;
      if (most > F::Element::kMaxCode) seen.add(has_nan ? Flaw::kNan : Flaw::kMisread);
    }
    return most != 0;
  }

  NYBBLE_DEVICE void pack_scale(int64_t index, uint8_t* to, RowSurvey& seen) const {
    if constexpr (F::facts().has_byte_scales()) {
      const uint32_t code = at<uint8_t>(q.scales, index);
      if (code >= F::Scale::kNanCode) seen.add(Flaw::kMisread);  // NaN, or a negative E4M3
      *to = static_cast<uint8_t>(HasE4M3Scales<F> ? NormalScale::from_e4m3(code) : code);
    } else if (q.nested_scales == nullptr) {
      copy_float(&at<uint8_t>(q.scales, index * layout.scale_bytes), to, layout.scale_bytes);
    } else {
      *to = at<uint8_t>(q.scales, index);
    }
  }
};

/// Adds each row's note to its E8M0 scales. A thread takes one.
struct RaiseRows {
  static constexpr int kBlocks = kTileCols / Mxfp4::kBlockSize;
  static constexpr int kThreads = kPanelRows * kBlocks;
  static constexpr int kBlocksPerMultiprocessor = 1;

  QuantizedView q;
  TileLayout layout;
  uint8_t* tiles;

  NYBBLE_DEVICE void operator()() const {
    const TileIndex tile = TileIndex::of(block_index(), q);
    const int row = static_cast<int>(thread_index()) / kBlocks;
    const int step = static_cast<int>(thread_index()) % kBlocks * (kTileSteps / kBlocks);
    if (const int64_t in_matrix = tile.panel * kPanelRows + row; in_matrix < q.rows)
      tiles[tile.scale_offset(layout, row, step)] +=
          raise_of_row<Mxfp4>(tiles, layout, tile.matrix * q.rows + in_matrix);
  }
};

template <class F>
struct Unpack {
  static constexpr int kThreads = kTileRuns;
  static constexpr int kBlocksPerMultiprocessor = 1;

  QuantizedView q;
  TileLayout layout;
  const uint8_t* tiles;

  NYBBLE_DEVICE void operator()() const {
    const RunPair run = RunPair::of(static_cast<int>(thread_index()));
    const TileIndex tile = TileIndex::of(block_index(), q);
    const Chunk codes = load_run<F>(tiles + tile.code_offset(layout), run);
    tile.for_each_row(q, run, q.code_cols<F>(), [&](int side, int64_t row, int64_t col) {
      uint8_t* to = q.codes + (row * q.code_cols<F>() + col) * F::kBits / 8;
      NYBBLE_UNROLL
      for (int i = 0; i < RunPair::kCols; ++i) {
        const uint32_t code = code_at<F>(codes, side, i);
        const bool is_high = i % 2 == (F::facts().high_nibble_first ? 0 : 1);
        if (col + i >= q.code_cols<F>()) break;
        if (F::kBits == 8) to[i] = static_cast<uint8_t>(code);
        if (F::kBits == 4 && is_high)
          to[i / 2] = static_cast<uint8_t>(code << 4 | code_at<F>(codes, side, i ^ 1));
      }
      if (!starts_block<F>(layout, col)) return;
      // Of the copies of a scale that the tiles repeat, the first goes back.
      if (F::kBlocking == Blocking::kRectangles && (col % q.block_cols != 0 || row % q.block_rows != 0))
        return;
      if (F::kBlocking == Blocking::kFlat && (row * q.cols + col) % q.block_cols != 0) return;
      const uint8_t* scale = tiles + tile.scale_offset(layout, run.row + side, run.step());
      const int64_t index = q.scale_index<F>(row, col);
      if (F::facts().may_have_zero_points && q.has_zero_points) {
        q.zero_points[index] =
            flip_zero_point<F>(tiles[tile.zero_point_offset(layout, run.row + side, run.step())]);
      }
      if (layout.scale_bytes > 1)
        copy_float(scale, &at<uint8_t>(q.scales, index * layout.scale_bytes), layout.scale_bytes);
      else
        at<uint8_t>(q.scales, index) =
            HasE4M3Scales<F> ? NormalScale::to_e4m3(*scale) : *scale - raise_of_row<F>(tiles, layout, row);
    });
  }
};

}  // namespace

int64_t tile_bytes(const QuantizedView& q) {
  if (!facts_of(q.format).is_tiled) return 0;
  // The kernels change the scale of their sums only between halves of tiles, and find it by a shift.
  const bool whole_halves =
      q.block_cols >= kTileCols / 2 && std::has_single_bit(static_cast<uint64_t>(q.block_cols));
  if (facts_of(q.format).scales_sums && q.block_cols < q.cols && !whole_halves) return 0;
  const TileLayout layout(q);
  return layout.summary_start == 0 ? 0 : layout.bytes();
}

PackHints pack(const QuantizedView& q, uint8_t* tiles, const Stream& stream) {
  const TileLayout layout(q);
  const int64_t count = tile_count(q);
  std::vector<RowSurvey> surveys(q.total_rows());
  const int64_t bytes = q.total_rows() * int64_t{sizeof(RowSurvey)};
  const std::shared_ptr<void> memory = stream.zeroed_scratch(bytes);
  visit_format_with<&FormatFacts::is_tiled>(q.format, [&]<class F>(F) {
    launch(Pack<F>{q, layout, tiles, count, static_cast<RowSurvey*>(memory.get())},
           {blocks_to_stride(stream.gpu(), count * kTileRuns, kTileRuns)}, stream);
  });
  stream.copy(surveys.data(), memory.get(), bytes);
  stream.synchronize();

  const Findings findings = findings_of(q, surveys, stream.gpu().code);
  stream.copy(tiles + layout.summary_start, findings.bytes.data(), findings.bytes.size());
  if (findings.raises_rows) launch(RaiseRows{q, layout, tiles}, {count}, stream);
  stream.synchronize();
  return findings.hints;
}

void unpack(const PackedView& w, const QuantizedView& q, const Stream& stream) {
  visit_format_with<&FormatFacts::is_tiled>(
      q.format, [&]<class F>(F) { launch(Unpack<F>{q, TileLayout(q), w.tiles}, {tile_count(q)}, stream); });
}

}  // namespace nybble::gpu
