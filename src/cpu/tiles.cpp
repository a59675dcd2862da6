#include "cpu/tiles.hpp"

#include <bit>
#include <cstring>

#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

static_assert(std::endian::native == std::endian::little);

/// Exchanges the bits under `mask` with those `distance` above them.
constexpr uint32_t swap_bits(uint32_t word, uint32_t mask, int distance) {
  const uint32_t differing = (word ^ word >> distance) & mask;
  return word ^ differing ^ differing << distance;
}

constexpr uint32_t to_tile_order(uint32_t word, bool high_first) {
  if (high_first) word = swap_bits(word, 0x0F0F0F0F, 4);
  return swap_bits(swap_bits(word, 0x00F000F0, 4), 0x0000FF00, 8);
}

constexpr uint32_t from_tile_order(uint32_t word, bool high_first) {
  word = swap_bits(swap_bits(word, 0x0000FF00, 8), 0x00F000F0, 4);
  return high_first ? swap_bits(word, 0x0F0F0F0F, 4) : word;
}

static_assert(to_tile_order(0x76543210, false) == 0x75316420);
static_assert(from_tile_order(0x75316420, true) == 0x67452301);

enum class Direction : uint8_t { kPack, kUnpack };

/// Moves one strip between the two forms.
template <Direction kDirection>
struct StripMover {
  using TileByte = std::conditional_t<kDirection == Direction::kPack, uint8_t, const uint8_t>;

  QuantizedView q;
  int64_t matrix;
  int64_t first_row;
  bool is_first;  ///< Of the strips that are moved.

  /// Transposes `units` items a row. `index(row, unit)` places one among the `plain` ones.
  template <class Unit, class Index, class Convert = std::identity>
  void transpose(void* plain, TileByte* tiled, int64_t units, Index index, Convert convert = {}) const {
    constexpr int64_t kUnitsInCache = 64;
    const int64_t rows = lesser<int64_t>(kStripRows, q.rows - first_row);
    for (int64_t start = 0; start < units; start += kUnitsInCache) {
      const int64_t end = lesser(start + kUnitsInCache, units);
      for (int64_t lane = 0; lane < (kDirection == Direction::kPack ? kStripRows : rows); ++lane) {
        const int64_t row = matrix * q.rows + first_row + lesser(lane, rows - 1);
        for (int64_t unit = start; unit < end; ++unit) {
          uint8_t* in_row = static_cast<uint8_t*>(plain) + index(row, unit) * int64_t{sizeof(Unit)};
          TileByte* in_tile = tiled + (unit * kStripRows + lane) * int64_t{sizeof(Unit)};
          Unit item;
          std::memcpy(&item, kDirection == Direction::kPack ? in_row : in_tile, sizeof item);
          item = convert(item);
          if constexpr (kDirection == Direction::kPack) {
            std::memcpy(in_tile, &item, sizeof item);
          } else {
            std::memcpy(in_row, &item, sizeof item);
          }
        }
      }
    }
  }

  static auto row_major(int64_t units) {
    return [units](int64_t row, int64_t unit) { return row * units + unit; };
  }

  void move_codes(TileByte* tiled) const {
    if (code_bits(q.format) == 8) return transpose<uint8_t>(q.codes, tiled, q.cols, row_major(q.cols));
    const bool high_first = facts_of(q.format).high_nibble_first;
    const int64_t words = q.cols / kGroupCols;
    transpose<uint32_t>(q.codes, tiled, words, row_major(words), [high_first](uint32_t word) {
      return kDirection == Direction::kPack ? to_tile_order(word, high_first)
                                            : from_tile_order(word, high_first);
    });
  }

  /// Or zero points. Each row gets a copy of those that a whole matrix shares.
  void move_scales(void* plain, TileByte* tiled, int64_t size) const {
    const int64_t blocks = q.blocks_per_row();
    if (q.swizzled) {
      return transpose<uint8_t>(plain, tiled, blocks, [blocks](int64_t row, int64_t block) {
        return swizzled_index(row, block, blocks);
      });
    }
    if (kDirection == Direction::kUnpack && first_row % q.block_rows != 0 && !is_first) return;
    const auto index = [blocks, rows = q.block_rows](int64_t row, int64_t block) {
      return row / rows * blocks + block;
    };
    if (size == 1) transpose<uint8_t>(plain, tiled, blocks, index);
    if (size == 2) transpose<uint16_t>(plain, tiled, blocks, index);
    if (size == 4) transpose<uint32_t>(plain, tiled, blocks, index);
  }
};

/// Those that hold `rows` rows from `first` on, counting through all matrices.
template <Direction kDirection>
void move_strips(const QuantizedView& q, typename StripMover<kDirection>::TileByte* tiles, int64_t first,
                 int64_t rows, const Call& call) {
  const TileLayout layout(q);
  const auto strip_of = [&](int64_t row) { return row / q.rows * layout.strips + row % q.rows / kStripRows; };
  const int64_t begin = strip_of(first);
  Team(call, rows * q.cols).for_each(strip_of(first + rows) - begin, [&](int64_t index, int /*worker*/) {
    const int64_t strip = begin + index;
    const StripMover<kDirection> mover{q, strip / layout.strips, strip % layout.strips * kStripRows,
                                       index == 0};
    auto* scales = tiles + layout.scales_at(mover.matrix, mover.first_row);
    mover.move_scales(q.scales, scales, layout.scale_size);
    if (q.has_zero_points) mover.move_scales(q.zero_points, scales + layout.scale_bytes, 1);
    mover.move_codes(tiles + layout.codes_at(mover.matrix, mover.first_row));
  });
}

bool can_tile(const QuantizedView& q) {
  if (has_integer_codes(q.format)) {
    // Below this, a copy of a whole matrix's scale in each row would make the weight 2% larger.
    constexpr int64_t kLeastColsToCopy = 512;
    return q.cols % Int4::kGroupMultiple == 0 && (q.block_rows == 1 || q.cols >= kLeastColsToCopy);
  }
  const bool whole_blocks = facts_of(q.format).scales_sums || q.cols % q.block_cols == 0;
  return whole_blocks && q.cols % kLeastSpan == 0 && q.block_cols % kLeastSpan == 0;
}

}  // namespace

TileLayout::TileLayout(const QuantizedView& q)
    : strips(ceil_div(q.rows, kStripRows)),
      scale_size(facts_of(q.format).scales_sums ? 0 : size_of(q.scale_dtype)),
      scale_bytes(q.blocks_per_row() * scale_size * kStripRows),
      zero_bytes(q.has_zero_points ? q.blocks_per_row() * kStripRows : 0),
      code_bytes(q.cols * code_bits(q.format) / 8 * kStripRows) {}

int64_t tile_bytes(const QuantizedView& q) {
  return can_tile(q) ? TileLayout(q).scales_at(q.matrices, 0) : 0;
}

void pack(const QuantizedView& q, uint8_t* tiles, const Call& call) {
  move_strips<Direction::kPack>(q, tiles, 0, q.total_rows(), call);
}

void unpack(const uint8_t* tiles, const QuantizedView& q, const Call& call) {
  move_strips<Direction::kUnpack>(q, tiles, 0, q.total_rows(), call);
}

std::shared_ptr<void> unpack_rows(const uint8_t* tiles, QuantizedView& q, int64_t first, int64_t rows,
                                  const Call& call) {
  const int64_t row_bytes = q.cols * code_bits(q.format) / 8;
  const int64_t scale_size = TileLayout(q).scale_size;
  const int64_t first_block = first / q.block_rows * q.blocks_per_row();
  const int64_t blocks = rows * q.blocks_per_row();
  std::shared_ptr<void> memory = cpu_backend().scratch(
      static_cast<size_t>(rows * row_bytes + blocks * (scale_size + (q.has_zero_points ? 1 : 0))), call);
  // Where the whole of a part would start, if its byte `skipped` lay at `offset` in the scratch.
  const auto origin = [&](int64_t offset, int64_t skipped) {
    return reinterpret_cast<uint8_t*>(reinterpret_cast<std::intptr_t>(memory.get()) + offset - skipped);
  };
  q.codes = origin(0, first * row_bytes);
  if (scale_size > 0) q.scales = origin(rows * row_bytes, first_block * scale_size);
  if (q.has_zero_points) q.zero_points = origin(rows * row_bytes + blocks * scale_size, first_block);
  q.swizzled = false;
  move_strips<Direction::kUnpack>(q, tiles, first, rows, call);
  return memory;
}

}  // namespace nybble::cpu
