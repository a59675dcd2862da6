#pragma once

// A decoder turns chunks of codes into a tensor core's left operand, in registers. `T` is the activation
// type, and packed/rescaling.hpp explains the scaling.

#include <concepts>

#include "gpu/linear/decoding.hpp"
#include "gpu/linear/work.hpp"

namespace nybble::gpu {

template <Decoding kDecoding, class T>
struct Decoder;

/// A kernel makes one decoder, and a `RowState` for each pair of rows that a thread holds. `operand` turns
/// one word of codes and its `Scale` into four pairs. A thread that holds a word of every step gets its
/// scales from `tile_scales`; one that holds all words of one step uses `read_step` and `scale`.
template <class D>
concept WeightDecoder = requires(D decoder, const Problem& p, const Work& work, const uint8_t* memory,
                                 const Chunk* codes, typename D::RowState rows, typename D::Staged staged,
                                 typename D::Scale (&scales)[kTileSteps], int n) {
  typename D::Tiled;  // a format whose tiles are like those that it reads
  D::kChunks;         // of codes, for two rows and one step
  D::kTableBytes;     // of shared memory
  D::kScalesSums;     // if so, it also has `advance`, and fp8's `enter` and `skip`
  D::kHasEntries;     // weights before their scale, at less cost; if so, it also has `entries` and `values`
  { D::constants_for(p) } -> std::same_as<typename D::Constants>;
  decoder.prepare(&p, n, n);
  { decoder.rows(p, work, n, n) } -> std::same_as<typename D::RowState>;
  { decoder.read_step(memory, n, n) } -> std::same_as<typename D::Staged>;
  { decoder.scale(staged, rows, n, n) } -> std::same_as<typename D::Scale>;
  decoder.tile_scales(memory, n, rows, n, scales);
  { decoder.operand(codes, n, scales[0]) } -> std::same_as<Chunk>;
};

template <class T>
inline constexpr bool kIsBf16 = std::is_same_v<T, BFloat16>;

template <class Body>
void with_activation_type(const Problem& p, Body&& body) {
  if (p.narrow_type() == DType::kBFloat16)
    body(BFloat16{});
  else
    body(Float16{});
}

/// A multiplier for each of the two rows, in both halves of a pair.
struct RowMultipliers {
  uint32_t first, second;

  /// Even pairs belong to the first row, and odd ones to the second.
  template <class T>
  [[nodiscard]] NYBBLE_DEVICE Chunk apply(const Chunk& pairs) const {
    return {{scale_pairs<T>(pairs.word[0], first), scale_pairs<T>(pairs.word[1], second),
             scale_pairs<T>(pairs.word[2], first), scale_pairs<T>(pairs.word[3], second)}};
  }
};

/// What a decoder does unless it says otherwise. A tile has `kBlocks` one-byte scales in each row.
template <class F, int kBlocks, class HostConstants>
struct DecoderBase {
  static constexpr int kChunks = F::kBits / 4;
  static constexpr int kTableBytes = 0;
  static constexpr bool kScalesSums = false;
  static constexpr bool kHasEntries = false;
  static constexpr int kTerms = 1;  // of a weight; see kept.hpp

  using Tiled = F;
  /// What the host works out for each launch, from the format and shape. The kernel takes it as an argument.
  using Constants = HostConstants;
  using Staged = uint32_t;
  using Scale = RowMultipliers;
  struct RowState {};

  const Problem& p;
  const Constants& constants;
  uint8_t* tables;
  Rescaling rescaling{};  ///< Of the weight at hand. The kernel sets it.

  // As in TileLayout, but known when compiling.
  static NYBBLE_DEVICE int scale_tile(const Problem& /*p*/, int k_tile) { return k_tile; }
  static NYBBLE_DEVICE int scale_tile_bytes(const Problem& /*p*/) { return kBlocks * kPanelRows; }
  static NYBBLE_DEVICE int scale_offset(const Problem& /*p*/, int row, int step) {
    return scale_place(row, step * kBlocks / kTileSteps, kBlocks);
  }

  /// Fills the tables for `count` joined weights. The block's first `threads` threads call it.
  NYBBLE_DEVICE void prepare(const Piece* /*pieces*/, int /*count*/, int /*threads*/) const {}
  /// `row` and the next. They may lie in the padding.
  [[nodiscard]] NYBBLE_DEVICE RowState rows(const Piece& /*piece*/, const Work& /*work*/, int /*row*/,
                                            int /*first_tile*/) const {
    return {};
  }

  /// `scales` is at the scale_offset of `row` and `step`, or at the same place in another strip.
  [[nodiscard]] NYBBLE_DEVICE Staged read_step(const uint8_t* scales, int /*row*/, int /*step*/) const {
    return kBlocks == 0 ? 0 : at<uint16_t>(scales);
  }
};

/// For formats whose blocks and scales have sizes that only the layout knows. A tile has one block or two, or
/// for a code book four.
template <class F, class HostConstants>
struct VariableBlocksBase : DecoderBase<F, 0, HostConstants> {
  static NYBBLE_DEVICE int scale_tile(const Problem& p, int k_tile) { return k_tile >> p.layout.scale_shift; }
  static NYBBLE_DEVICE int scale_tile_bytes(const Problem& p) { return p.layout.scale_tile_bytes(); }
  static NYBBLE_DEVICE int scale_offset(const Problem& p, int row, int step) {
    return p.layout.offset_of_scale(row, block_of(p, step));
  }

  static NYBBLE_DEVICE int block_of(const Problem& p, int step) {
    return step * p.layout.blocks_per_tile >> 2;
  }

  /// Calls `of_step` once for each block.
  template <class Scale, class OfStep>
  NYBBLE_DEVICE void fill_steps(Scale (&scales)[kTileSteps], OfStep&& of_step) const {
    scales[0] = scales[1] = of_step(0);
    scales[2] = scales[3] = this->p.layout.blocks_per_tile == 1 ? scales[0] : of_step(2);
    if (F::kBlocking == Blocking::kFlat && this->p.layout.blocks_per_tile == kTileSteps) [[unlikely]] {
      scales[1] = of_step(1);
      scales[3] = of_step(3);
    }
  }
};

template <class Decode>
NYBBLE_DEVICE TileAddress at_tile(const Problem& p, const TileAddress& first, int k_tile) {
  return {first.codes + int64_t{k_tile} * (Decode::kChunks * kChunkPlaneBytes),
          in_global(first.scales) + int64_t{Decode::scale_tile(p, k_tile)} * Decode::scale_tile_bytes(p)};
}

/// Multiplies sums in mma order, where elements 0 and 1 of every four are the first row's.
template <int kCount>
NYBBLE_DEVICE void scale_sums(float* sums, const float (&factor)[2]) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i) sums[i] *= factor[i / 2 % 2];
}

/// Adds the sums of a part of K, each row's times its factor.
template <int kCount, class Sum, class Factors>
NYBBLE_DEVICE void add_scaled(float* sums, const Sum* part, const Factors& factors) {
  NYBBLE_UNROLL
  for (int i = 0; i < kCount; ++i)
    sums[i] = fused_multiply_add(static_cast<float>(part[i]), factors[i / 2 % 2], sums[i]);
}

}  // namespace nybble::gpu
