#pragma once

// What kernel selection hands to a multiply kernel.

#include "gpu/runtime.hpp"
#include "gpu/packed/tile_layout.hpp"

namespace nybble::gpu {

/// Formats that decode alike share kernels, and differ only in DecodeConstants.
enum class Decoding : uint8_t { kNvfp4, kMxfp4, kMxfp8, kFp8, kCodeBook };

/// The numbers by which a decoder turns one weight's bits into one activation type. See decoders.hpp.
struct DecodeConstants {
  Decoding decoding = Decoding::kNvfp4;
  float restore = 1;                ///< The power of two that a decoded weight falls short by.
  uint32_t element_multiplier = 0;  ///< 8-bit elements: moves their exponent into place...
  uint32_t element_mask = 0;        ///< ...and keeps it, the sign and the mantissa.
  uint32_t scale_bias = 0;          ///< A pair. MX: added to shifted scales. fp8: the constant multiplier.
  uint32_t scale_floor = 0;         ///< A pair. MX in float16: the least scale byte with a multiplier.
  int sum_shift = 0;                ///< fp8: tile t uses scale t >> sum_shift of its row.
  float normalize = 1;              ///< Code books: 1 / restore.
  std::array<uint16_t, 16> book{};
};

/// Whether the GPU has MFMA or WMMA, and this build uses them.
constexpr bool has_matrix_instructions(device::Target code) {
  return code.has(device::Feature::kMfma) || code.has(device::Feature::kWmma);
}

/// Whether its 16-bit matrix instructions read subnormals as zero.
constexpr bool flushes_subnormals(device::Target code) { return code == device::gfx(0x90a); }

/// Nothing if tensor cores cannot take this weight exactly, or not with these activations.
std::optional<DecodeConstants> decode_constants(const PackedView& w, DType activations, device::Target code);

/// Shared memory that a decoder needs for its tables.
constexpr int table_bytes(Decoding decoding) { return decoding == Decoding::kCodeBook ? 33 * 1024 : 0; }

/// How the output is cut into items, and each item's K among blocks.
struct Schedule {
  int tile_rows = 0;
  int tile_tokens = 0;  ///< The most in one item.
  int split = 1;
  int split_reciprocal = 0;  ///< 2^16 / split, rounded up.
  uint32_t row_tiles = 0;
  uint32_t token_tiles = 0;  ///< With experts, an upper bound.
  uint32_t band = 0;         ///< Row tiles that pass over all tokens before the next ones start.

  [[nodiscard]] constexpr int64_t items() const { return int64_t{row_tiles} * token_tiles; }

  /// For small numbers.
  [[nodiscard]] constexpr int divide_by_split(int n) const { return n * split_reciprocal >> 16; }
};

struct Problem : Linear {
  TileLayout layout;
  DecodeConstants constants;
  Schedule schedule;
  /// Without clusters, split K goes through memory: float32 [split][tokens][rows], which `y` then names.
  int64_t split_stride = 0;
  /// `y` has the activations' type, its rows come in aligned pairs, and no token has a scale of its own.
  bool stores_pairs = false;
  bool weights_read_once = false;
};

/// The shape of a kernel for a few tokens. `depth` tiles of 4-bit codes are in flight for each wave.
struct SkinnyShape {
  int tokens;
  int strips;
  int depth;

  static constexpr int kMaxWaves = 16;

  [[nodiscard]] constexpr int rows() const { return strips * kStripRows; }
  /// Floats between two tokens' partial sums, which then fall in different banks.
  [[nodiscard]] constexpr int stride() const { return rows() + 4; }
  [[nodiscard]] constexpr int wave_bytes() const { return tokens * stride() * 4; }
};

inline constexpr SkinnyShape kSkinny8{.tokens = 8, .strips = 2, .depth = 2};
inline constexpr SkinnyShape kSkinny16{.tokens = 16, .strips = 2, .depth = 1};
inline constexpr SkinnyShape kSkinny8Tall{.tokens = 8, .strips = 4, .depth = 1};

/// The shape of a tiled mma.sync kernel. A team of `row_waves` waves shares a ring of stages, and a block's
/// teams take turns along K.
struct MmaShape {
  int tokens;
  int row_waves;
  int max_teams;
  int stages;

  static constexpr int kWaveRows = 32;

  [[nodiscard]] constexpr int rows() const { return row_waves * kWaveRows; }

  [[nodiscard]] constexpr int stage_bytes(const TileLayout& layout) const {
    return tokens * kTileCols * 2 +
           rows() * (layout.code_tile_bytes + layout.scale_tile_bytes()) / kPanelRows;
  }
};

inline constexpr MmaShape kMma64{.tokens = 64, .row_waves = 2, .max_teams = 4, .stages = 4};
inline constexpr MmaShape kMma128{.tokens = 128, .row_waves = 4, .max_teams = 1, .stages = 3};

/// The shape of a wgmma kernel.
struct WgmmaShape {
  int tokens;
  int groups;  ///< Warpgroups that multiply, a panel each.
  int stage_tiles;

  /// Narrow kernels are bound by weight traffic: their stages are long, and two blocks can share a
  /// multiprocessor. Wide ones are bound by the tensor cores.
  static constexpr WgmmaShape of(int tokens) { return {tokens, 2, tokens <= 16 ? 4 : tokens <= 128 ? 2 : 1}; }

  [[nodiscard]] constexpr int rows() const { return groups * kPanelRows; }
  [[nodiscard]] constexpr int most_resident() const { return tokens <= 64 ? 2 : 1; }

  /// For barriers and plans. Like the next two, a multiple of the swizzle's period.
  [[nodiscard]] constexpr int header_bytes() const { return 1024 + groups * 1024; }

  [[nodiscard]] constexpr int panels_bytes(const TileLayout& layout) const {
    return round_up(stage_tiles * groups * (layout.code_tile_bytes + layout.scale_tile_bytes()), 1024);
  }

  [[nodiscard]] constexpr int stage_bytes(const TileLayout& layout) const {
    return panels_bytes(layout) + stage_tiles * tokens * kTileCols * 2;
  }
};

/// The shape of a kernel on AMD's matrix instructions. A block has `teams` teams of `row_waves` waves, and
/// the teams take turns along K.
struct MatrixShape {
  int tokens;
  int row_waves;
  int teams;

  static constexpr int kWaveRows = 32;

  [[nodiscard]] constexpr int rows() const { return row_waves * kWaveRows; }
  [[nodiscard]] constexpr int waves() const { return row_waves * teams; }
  [[nodiscard]] constexpr int sums_bytes() const { return teams * tokens * rows() * 4; }
};

inline constexpr MatrixShape kMatrix16{.tokens = 16, .row_waves = 1, .teams = 8};
inline constexpr MatrixShape kMatrix64{.tokens = 64, .row_waves = 4, .teams = 1};

inline constexpr int kMaxWgmmaStages = 15;
inline constexpr int kFmaTokens = 64;

/// What selection decided, beyond the schedule.
struct Launch {
  int64_t blocks = 0;
  int teams = 1;   ///< mma, or the waves of a skinny kernel
  int stages = 0;  ///< wgmma
  int shared_bytes = 0;
};

// Each is compiled once for each Decoding, in a translation unit of its own.
template <Decoding kDecoding, SkinnyShape kShape>
void launch_skinny(const Problem& problem, const Launch& plan, const Stream& stream);
template <Decoding kDecoding, MmaShape kShape>
void launch_mma(const Problem& problem, const Launch& plan, const Stream& stream);
template <Decoding kDecoding, WgmmaShape kShape>
void launch_wgmma(const Problem& problem, const Launch& plan, const Stream& stream);

template <MatrixShape kShape>
void launch_matrix(const Problem& problem, const Launch& plan, const Stream& stream);
void launch_fma(const Problem& problem, const Launch& plan, const Stream& stream);

/// Adds the float32 `parts`, in order, into `problem.y`.
void sum_splits(const Linear& problem, const float* parts, int split, const Stream& stream);

}  // namespace nybble::gpu
