#include "gpu/operations.hpp"
#include "gpu/packed/tiles.hpp"

namespace nybble::gpu {
namespace {

/// What packing learns of the values. Each field is a maximum, and starts at zero.
struct Survey {
  uint32_t top_exponent;  ///< The biased float32 exponent of the largest finite scale.
  uint32_t depth;         ///< 255 less that of the least scale that matters.
  uint32_t irregular;     ///< Whether anything would be misread by the tensor-core kernels.

  NYBBLE_DEVICE void add_scale(float scale, bool matters) {
    if (!is_finite(scale)) return;
    const uint32_t exponent = magnitude_bits(scale) >> 23;
    top_exponent = greater(top_exponent, exponent);
    if (matters) depth = greater(depth, 255 - exponent);
  }
};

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
  Survey* survey;

  NYBBLE_DEVICE void operator()() const {
    const RunPair run = RunPair::of(static_cast<int>(thread_index()));
    Survey seen{};
    for (int64_t index = block_index(); index < tile_count; index += grid_blocks()) {
      const TileIndex tile = TileIndex::of(static_cast<uint32_t>(index), q);
      Chunk codes{};
      tile.for_each_row(q, run, q.code_cols<F>(), [&](int side, int64_t row, int64_t col) {
        const int64_t scale_index = q.scale_index<F>(row, col);
        const bool has_values = read_codes(row, col, side, codes, seen);
        const float scale = q.scale<F>(scale_index);
        // Encoders set the scale of a block of zeros far below the rest. That matters only if sums pass
        // through it.
        seen.add_scale(scale, F::facts().scales_sums || (HasMinifloatCodes<F> ? has_values : scale != 0));
        if (HasE4M3Scales<F> && has_values && scale == 0) seen.irregular = 1;
        if (!starts_block<F>(layout, col)) return;
        pack_scale(scale_index, tiles + tile.scale_offset(layout, run.row + side, run.step()), seen);
        if (F::facts().may_have_zero_points && q.has_zero_points) {
          tiles[tile.zero_point_offset(layout, run.row + side, run.step())] =
              flip_zero_point<F>(q.zero_points[scale_index]);
        }
      });
      store_run<F>(tiles + tile.code_offset(layout), run, codes);
    }
    seen = {wave_max(seen.top_exponent), wave_max(seen.depth), wave_max(seen.irregular)};
    if (lane_index() == 0) {
      atomic_max(&survey->top_exponent, seen.top_exponent);
      atomic_max(&survey->depth, seen.depth);
      atomic_max(&survey->irregular, seen.irregular);
    }
  }

  /// Returns whether any is a float other than zero.
  NYBBLE_DEVICE bool read_codes(int64_t row, int64_t col, int side, Chunk& codes, Survey& seen) const {
    uint32_t most = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < RunPair::kCols; ++i) {
      const uint32_t code = col + i < q.code_cols<F>() ? q.code<F>(row * q.code_cols<F>() + col + i) : 0;
      codes.word[i / 2] |= code << code_shift<F>(side, i);
      most = greater(most, code & ((1U << (F::kBits - 1)) - 1));
    }
    if constexpr (HasMinifloatCodes<F>) {
      if (most > F::Element::kMaxCode) seen.irregular = 1;
    }
    return most != 0;
  }

  NYBBLE_DEVICE void pack_scale(int64_t index, uint8_t* to, Survey& seen) const {
    if constexpr (F::facts().has_byte_scales()) {
      const uint32_t code = at<uint8_t>(q.scales, index);
      if (code >= F::Scale::kNanCode) seen.irregular = 1;  // NaN, or a negative E4M3
      *to = static_cast<uint8_t>(HasE4M3Scales<F> ? NormalScale::from_e4m3(code) : code);
    } else if (q.nested_scales == nullptr) {
      copy_float(&at<uint8_t>(q.scales, index * layout.scale_bytes), to, layout.scale_bytes);
    } else {
      *to = at<uint8_t>(q.scales, index);
    }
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
      const uint8_t* scale = tiles + tile.scale_offset(layout, run.row + side, run.step());
      const int64_t index = q.scale_index<F>(row, col);
      if (F::facts().may_have_zero_points && q.has_zero_points) {
        q.zero_points[index] =
            flip_zero_point<F>(tiles[tile.zero_point_offset(layout, run.row + side, run.step())]);
      }
      if (layout.scale_bytes > 1)
        copy_float(scale, &at<uint8_t>(q.scales, index * layout.scale_bytes), layout.scale_bytes);
      else
        at<uint8_t>(q.scales, index) = HasE4M3Scales<F> ? NormalScale::to_e4m3(*scale) : *scale;
    });
  }
};

}  // namespace

int64_t tile_bytes(const QuantizedView& q) {
  if (!facts_of(q.format).is_tiled) return 0;
  // The kernels change the scale of their sums only between tiles, and find it by a shift.
  const bool whole_tiles =
      q.block_cols >= kTileCols && std::has_single_bit(static_cast<uint64_t>(q.block_cols));
  if (facts_of(q.format).scales_sums && q.block_cols < q.cols && !whole_tiles) return 0;
  const int64_t start = TileLayout(q).summary_start;
  return start == 0 ? 0 : start + int64_t{sizeof(Summary)};
}

PackHints pack(const QuantizedView& q, uint8_t* tiles, const Stream& stream) {
  const std::shared_ptr<void> memory = stream.zeroed_scratch(sizeof(Survey));
  const int64_t count = tile_count(q);
  visit_format_with<&FormatFacts::is_tiled>(q.format, [&]<class F>(F) {
    launch(Pack<F>{q, TileLayout(q), tiles, count, static_cast<Survey*>(memory.get())},
           {blocks_to_stride(stream.gpu(), count * kTileRuns, kTileRuns)}, stream);
  });
  Survey survey{};
  stream.copy(&survey, memory.get(), sizeof(Survey));
  stream.synchronize();

  // The floor keeps the factor that undoes the kernels' normalization a normal float32.
  const int top = greater(static_cast<int>(survey.top_exponent), 32);
  const ExponentRange scales{top - 127, greater(top - (255 - static_cast<int>(survey.depth)), 0)};
  const auto rescaling = [&](NarrowType type) {
    return survey.irregular != 0 ? Rescaling{}
                                 : rescaling_for(q, scales, type, stream.gpu().code).value_or(Rescaling{});
  };
  const Summary summary{rescaling({.is_bf16 = true}), rescaling({.is_bf16 = false})};
  stream.copy(tiles + TileLayout(q).summary_start, &summary, 2 * sizeof(Rescaling));  // without the padding
  stream.synchronize();
  return {.exceeds_bfloat16 = !is_finite(summary.for_bfloat16.restore),
          .exceeds_float16 = !is_finite(summary.for_float16.restore)};
}

void unpack(const PackedView& w, const QuantizedView& q, const Stream& stream) {
  visit_format_with<&FormatFacts::is_tiled>(
      q.format, [&]<class F>(F) { launch(Unpack<F>{q, TileLayout(q), w.tiles}, {tile_count(q)}, stream); });
}

}  // namespace nybble::gpu
