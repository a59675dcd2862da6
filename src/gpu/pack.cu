#include "gpu/operations.hpp"
#include "gpu/tiles.hpp"

namespace nybble::gpu {
namespace {

/// What packing learns of the values. Each field is a maximum, and starts at zero.
struct Survey {
  uint32_t top_exponent;  ///< The biased float32 exponent of the largest finite scale.
  uint32_t depth;         ///< 255 less that of the least scale that matters.
  uint32_t irregular;     ///< Whether anything would be lost or misread by the tensor-core kernels.

  NYBBLE_DEVICE void add_scale(float scale, bool matters) {
    if (!is_finite(scale)) return;
    const uint32_t exponent = magnitude_bits(scale) >> 23;
    top_exponent = greater(top_exponent, exponent);
    if (matters) depth = greater(depth, 255 - exponent);
  }
};

/// Calls `visit(row, col, step, pair)` for each pair of the slot that the interchange form holds.
template <class F, class Visitor>
NYBBLE_DEVICE void for_each_pair(const Encoded& q, TileIndex tile, int slot, Visitor&& visit) {
  NYBBLE_UNROLL
  for (int i = 0; i < kTileSteps * 4; ++i) {
    const int tile_row = slot_row(slot, i % 4);
    const int64_t local_row = tile.panel * kPanelRows + tile_row;
    const int64_t col = tile.k_tile * kTileCols + slot_col(slot, i / 4, i % 4);
    if (local_row < q.rows && col < q.code_cols<F>()) visit(tile.matrix * q.rows + local_row, col, i / 4, i % 4);
  }
}

/// Calls `visit(index, stored)` for this thread's share of the scales that the tile holds, where `index` is
/// the scale's place in the interchange form.
template <class F, class Visitor>
NYBBLE_DEVICE void for_each_scale(const Encoded& q, const TileLayout& layout, uint8_t* tiles, TileIndex tile,
                                  Visitor&& visit) {
  if (tile.k_tile % (int64_t{1} << layout.scale_shift) != 0) return;
  for (int i = static_cast<int>(thread_index()); i < kPanelRows * layout.blocks_per_tile; i += kTileSlots) {
    const int block = i % layout.blocks_per_tile;
    const int64_t local_row = tile.panel * kPanelRows + i / layout.blocks_per_tile;
    const int64_t col = tile.k_tile * kTileCols + block * q.block_cols;
    if (local_row >= q.rows || col >= q.cols) continue;
    visit(q.scale_index<F>(tile.matrix * q.rows + local_row, col),
          tiles + tile.scale_offset(layout, 0) + i * (layout.scale_row_bytes / layout.blocks_per_tile));
  }
}

template <class F>
struct Pack {
  static constexpr int kThreads = kTileSlots;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Encoded q;
  TileLayout layout;
  uint8_t* tiles;
  int64_t tile_count;
  Survey* survey;

  NYBBLE_DEVICE void operator()() const {
    Survey seen{};
    for (int64_t index = block_index(); index < tile_count; index += grid_blocks()) {
      const TileIndex tile = TileIndex::of(index, q);
      pack_codes(tile, seen);
      for_each_scale<F>(q, layout, tiles, tile, [&](int64_t from, uint8_t* to) { pack_scale(from, to, seen); });
    }
    seen = {wave_max(seen.top_exponent), wave_max(seen.depth), wave_max(seen.irregular)};
    if (lane_index() == 0) {
      atomic_max(&survey->top_exponent, seen.top_exponent);
      atomic_max(&survey->depth, seen.depth);
      atomic_max(&survey->irregular, seen.irregular);
    }
  }

  NYBBLE_DEVICE void pack_codes(TileIndex tile, Survey& seen) const {
    const int slot = static_cast<int>(thread_index());
    Slot<F> codes;
    for_each_pair<F>(q, tile, slot, [&](int64_t row, int64_t col, int step, int pair) {
      const int64_t index = row * q.code_cols<F>() + col;
      const uint32_t first = q.code<F>(index);
      const uint32_t second = col + 1 < q.code_cols<F>() ? q.code<F>(index + 1) : 0;
      codes.put_code(step, pair, 0, first);
      codes.put_code(step, pair, 1, second);
      if constexpr (F::kBlocking != Blocking::kFlat) {
        constexpr uint32_t kMagnitude = F::Element::kSignBit - 1;
        const uint32_t most = greater(first & kMagnitude, second & kMagnitude);
        if (most > F::Element::kMaxCode) seen.irregular = 1;
        if constexpr (F::kBlocking == Blocking::kAlongRows) {
          // The scale of a block of zeros, which encoders set far below the rest, does not matter.
          const float scale = q.scale<F>(q.scale_index<F>(row, col));
          seen.add_scale(scale, most != 0);
          if (most != 0 && scale == 0) seen.irregular = 1;
        } else if (step == 0 && pair < 2) {
          seen.add_scale(q.step<F>(row, col), true);
        }
      }
    });
    std::move(codes).store(tiles + tile.code_offset(layout), slot);
  }

  NYBBLE_DEVICE void pack_scale(int64_t index, uint8_t* to, Survey& seen) const {
    if constexpr (F::kBlocking == Blocking::kFlat) {
      const float scale = q.scale<F>(index);
      seen.add_scale(scale, scale != 0);
      if (q.nested_scales == nullptr) at<uint32_t>(to) = at<uint32_t>(q.scales, index * 4);
      else *to = at<uint8_t>(q.scales, index);
    } else if constexpr (F::kBlocking == Blocking::kAlongRows) {
      const uint32_t code = at<uint8_t>(q.scales, index);
      if (code >= F::Scale::kNanCode) seen.irregular = 1;  // NaN, or a negative E4M3
      *to = static_cast<uint8_t>(MxFormat<F> ? code : NormalScale::from_e4m3(code));
    }
  }
};

template <class F>
struct Unpack {
  static constexpr int kThreads = kTileSlots;
  static constexpr int kBlocksPerMultiprocessor = 1;

  Encoded q;
  TileLayout layout;
  uint8_t* tiles;

  NYBBLE_DEVICE void operator()() const {
    const int slot = static_cast<int>(thread_index());
    const TileIndex tile = TileIndex::of(block_index(), q);
    const Slot<F> codes = Slot<F>::load(tiles + tile.code_offset(layout), slot);
    for_each_pair<F>(q, tile, slot, [&](int64_t row, int64_t col, int step, int pair) {
      const int64_t index = row * q.code_cols<F>() + col;
      const uint32_t first = codes.code(step, pair, 0);
      const uint32_t second = codes.code(step, pair, 1);
      if constexpr (F::kBits == 8) {
        q.codes[index] = static_cast<uint8_t>(first);
        if (col + 1 < q.code_cols<F>()) q.codes[index + 1] = static_cast<uint8_t>(second);
      } else {
        const bool high_first = F::kBlocking == Blocking::kFlat;
        q.codes[index / 2] = static_cast<uint8_t>(high_first ? first << 4 | second : second << 4 | first);
      }
    });
    for_each_scale<F>(q, layout, tiles, tile, [&](int64_t index, const uint8_t* from) {
      if (q.scale_dtype == DType::kFloat32) {
        at<uint32_t>(q.scales, index * 4) = at<uint32_t>(from);
      } else {
        const bool normalized = F::kFormat == Format::kNvfp4;
        at<uint8_t>(q.scales, index) = normalized ? E4M3::saturate(NormalScale::value(*from)) : *from;
      }
    });
  }
};

}  // namespace

int64_t tile_bytes(const Encoded& q) {
  // The kernels change fp8's scale only between tiles, and find it by a shift.
  const bool whole_tiles = q.block_cols >= kTileCols && std::has_single_bit(static_cast<uint64_t>(q.block_cols));
  if (q.format == Format::kFp8 && q.block_cols < q.cols && !whole_tiles) return 0;
  return TileLayout(q).bytes;
}

std::optional<Tiling> pack(const Encoded& q, uint8_t* tiles, const Stream& stream) {
  const std::shared_ptr<void> memory = stream.zeroed_scratch(sizeof(Survey));
  const int64_t count = tile_count(q);
  visit_weight_format(q.format, [&]<class F>(F) {
    launch(Pack<F>{q, TileLayout(q), tiles, count, static_cast<Survey*>(memory.get())},
           {blocks_to_stride(stream.gpu(), count * kTileSlots, kTileSlots)}, stream);
  });
  Survey survey{};
  stream.copy(&survey, memory.get(), sizeof(Survey));
  stream.synchronize();
  if (survey.irregular != 0) return {};
  // The floor keeps the factor that undoes the kernels' normalization a normal float32.
  const int top = greater(static_cast<int>(survey.top_exponent), 32);
  return Tiling{top - 127, greater(top - (255 - static_cast<int>(survey.depth)), 0)};
}

void unpack(const Packed& w, const Encoded& q, const Stream& stream) {
  visit_weight_format(q.format, [&]<class F>(F) {
    launch(Unpack<F>{q, TileLayout(q), w.tiles}, {tile_count(q)}, stream);
  });
}

}  // namespace nybble::gpu
