#pragma once

// What gemm's tensor-core kernels share, and all of the one on mma.sync but its main loop. T is the 16-bit
// type.
//
// Sides    Either operand may be the instruction's left one, so the product may be computed transposed. Only
//          the left one may have 8 bits. It is widened in registers, each number once.
// Tile     kShape.left x kShape.right lines. Each of eight waves takes an eighth of the left lines, in strips
//          of 16, and all of the right ones. Tiles of K pass through a ring of stages.
// Needs    Each run of adjacent elements in whole, aligned chunks, and K below 2^30.

#include "gpu/gemm/gemm.hpp"
#include "gpu/gemm/stage.hpp"

namespace nybble::gpu {

/// An 8-bit float's fields, moved into those of T, are its value but for a power of two. A NaN is not, but it
/// spoils its whole line, so it is enough to note that the line held one.
struct Widening {
  uint32_t shift_multiplier = 0;
  uint32_t field_mask = 0;
  uint32_t factor = 0;    ///< A pair.
  uint32_t nan_mask = 0;  ///< In each of four bytes, as is the next.
  uint32_t nan_bits = 0;

  /// Nothing if the top exponent changes its meaning on the way.
  template <class Element, class T>
  static std::optional<Widening> of() {
    constexpr bool kIsHalf = std::is_same_v<T, Float16>;
    constexpr bool kIsFnuz = Element::kNanCode == Element::kSignBit;
    constexpr int kShift = (kIsHalf ? 10 : 7) - Element::kMantissaBits;
    if (Element::kExponentBits == 5 && kIsFnuz == kIsHalf) return {};
    return Widening{1U << kShift, (0x8000U | 0x7FU << kShift) * 0x10001U,
                    T::encode(power_of_two((kIsHalf ? 15 : 127) - Element::kBias)) * 0x10001U,
                    kIsFnuz ? 0xFFFFFFFF : 0x7F7F7F7F, Element::kNanCode * 0x01010101U};
  }

  template <class T, int kPair>
  [[nodiscard]] NYBBLE_DEVICE uint32_t pair(uint32_t bytes) const {
    return multiply_pairs<T>(widen_signed_bytes<kPair>(bytes) * shift_multiplier & field_mask, factor);
  }

  /// Has one of kTopBits if any byte is NaN.
  static constexpr uint32_t kTopBits = 0x80808080;
  [[nodiscard]] NYBBLE_DEVICE uint32_t nans(uint32_t bytes) const {
    const uint32_t distance = (bytes & nan_mask) ^ nan_bits;
    return (distance - 0x01010101) & ~distance;
  }
};

/// A wave's 16 lines of the left operand. `Stage` is a GemmStage.
template <class T, class Stage>
class LeftStrip {
 public:
  /// The two steps of the slab at `k`.
  NYBBLE_DEVICE std::array<Chunk, 2> read(const uint8_t* tile, int line, int k, const Widening& widening) {
    if constexpr (Stage::kIsNarrow) {
      const Chunk bytes = Stage::left_bytes(tile, line, k);
      std::array<Chunk, 2> steps;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        uint32_t* row = steps[i / 2].word + i % 2;
        row[0] = widening.pair<T, 0>(bytes.word[i]);
        row[2] = widening.pair<T, 1>(bytes.word[i]);
        nans_[i % 2] |= widening.nans(bytes.word[i]);
      }
      return steps;
    } else {
      return {Stage::left(tile, line, k), Stage::left(tile, line, k + 16)};
    }
  }

  /// Makes the sums NaN of each line that held one.
  template <int kSums>
  NYBBLE_DEVICE void spoil(float* sums) const {
    NYBBLE_UNROLL
    for (int row = 0; row < 2 && Stage::kIsNarrow; ++row) {
      if (wave_max(nans_[row] & Widening::kTopBits, 4) == 0) continue;
      NYBBLE_UNROLL
      for (int i = 0; i < kSums / 2; ++i) sums[i / 2 * 4 + row * 2 + i % 2] = kNan;
    }
  }

 private:
  uint32_t nans_[2] = {};
};

struct TensorGemm {
  GemmGrid grid;
  bool is_transposed;  ///< Whether `b` is the left operand.
  Widening widening;

  [[nodiscard]] constexpr const Operand& left() const { return is_transposed ? grid.b : grid.a; }
  [[nodiscard]] constexpr const Operand& right() const { return is_transposed ? grid.a : grid.b; }

  /// Eight neighbours in a row, any of which may lie outside the result.
  NYBBLE_DEVICE void store(int64_t part, int64_t row, int64_t col, const float* eight) const {
    const Rows& c = grid.c;
    if (row >= grid.a.lines) return;
    const int64_t byte =
        ((part * grid.a.lines + row) * c.stride + col) * (c.dtype == DType::kFloat32 ? 4 : 2);
    if (col + 8 > grid.b.lines || (reinterpret_cast<std::uintptr_t>(c.data) + byte) % sizeof(Chunk) != 0) {
      NYBBLE_NO_UNROLL
      for (int i = 0; i < 8; i += 2) grid.store(part, row, col + i, eight[i], eight[i + 1]);
      return;
    }
    Chunk wide[2] = {at<Chunk>(eight), at<Chunk>(eight + 4)};
    Chunk narrow;
    NYBBLE_UNROLL
    for (int i = 0; i < 8; i += 2) {
      uint32_t* two = wide[i / 4].word + i % 4;
      const float first = grid.scaled(float_of(two[0]), row, col + i);
      const float second = grid.scaled(float_of(two[1]), row, col + i + 1);
      two[0] = bits_of(first);
      two[1] = bits_of(second);
      narrow.word[i / 2] = round_pair_to(c.dtype, first, second);
    }
    if (c.dtype == DType::kFloat32) {
      at<Chunk>(c.data, byte) = wide[0];
      at<Chunk>(c.data, byte + sizeof(Chunk)) = wide[1];
    } else {
      at<Chunk>(c.data, byte) = narrow;
    }
  }
};

struct BlockShape {
  int left;
  int right;
  int depth;
  int stages;
  int resident;
};

struct OperandForms {
  bool left_is_narrow;
  bool left_along_k;
  bool right_along_k;
};

template <class T, BlockShape kShape, OperandForms kForms, bool kGathered>
class GemmBlock {
 public:
  using Left = GemmStage<StageLayout{kForms.left_is_narrow ? 1 : 2, kShape.left, kShape.depth,
                                     kForms.left_along_k, kGathered}>;
  using Right = GemmStage<StageLayout{2, kShape.right, kShape.depth, kForms.right_along_k, kGathered}>;

  static constexpr int kStageBytes = Left::kBytes + Right::kBytes;
  static constexpr int kSharedBytes = kShape.stages * kStageBytes;
  static constexpr int kStrips = kShape.left / (kGemmThreads / kWaveSize) / 16;
  static constexpr int kGroups = kShape.right / 8;

  /// A wave's left operands.
  using Slab = std::array<std::array<Chunk, 2>, kStrips>;

  /// Four for each group of eight right lines, as mma_16x8x16 holds them.
  float sums[kStrips][kGroups * 4] = {};

  static constexpr GemmShape shape(bool is_transposed) {
    return {is_transposed ? kShape.right : kShape.left, is_transposed ? kShape.left : kShape.right,
            kShape.depth, kShape.resident};
  }

  NYBBLE_DEVICE explicit GemmBlock(const TensorGemm& p)
      : p_(p),
        tile_(p.grid.tile(shape(p.is_transposed))),
        left_(p.left(), p.is_transposed ? tile_.first_col : tile_.first_row, tile_.first_k, tile_.end_k),
        right_(p.right(), p.is_transposed ? tile_.first_row : tile_.first_col, tile_.first_k, tile_.end_k) {}

  [[nodiscard]] NYBBLE_DEVICE int k_tiles() const {
    return ceil_div(static_cast<int>(tile_.end_k - tile_.first_k), kShape.depth);
  }

  /// Waits for the stream's previous kernel, and starts to fill that many stages.
  NYBBLE_DEVICE void start(int stages) {
    release_successor();
    wait_for_predecessor();
    NYBBLE_NO_UNROLL
    for (int i = 0; i < stages; ++i) fetch();
  }

  /// Starts to fill the next stage, as one group of copies. Past the end of K it reads nothing.
  NYBBLE_DEVICE void fetch() {
    left_.fetch(shared_memory() + filling_);
    right_.fetch(shared_memory() + filling_ + Left::kBytes);
    commit_copies();
    filling_ = after(filling_);
  }

  NYBBLE_DEVICE void advance() { reading_ = after(reading_); }

  [[nodiscard]] NYBBLE_DEVICE const uint8_t* right_tile() const {
    return shared_memory() + reading_ + Left::kBytes;
  }

  NYBBLE_DEVICE Slab left_slab(int k) {
    const uint8_t* tile = shared_memory() + reading_;
    Slab slab;
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      slab[strip] = strips_[strip].read(tile, first_line(strip), k, p_.widening);
    return slab;
  }

  NYBBLE_DEVICE void finish() {
    NYBBLE_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) strips_[strip].template spoil<kGroups * 4>(sums[strip]);
    wait_for_copies<0>();
    write();
  }

 private:
  static constexpr int after(int stage) {
    return stage + kStageBytes == kSharedBytes ? 0 : stage + kStageBytes;
  }

  static NYBBLE_DEVICE int first_line(int strip) {
    return (static_cast<int>(thread_index() / kWaveSize) * kStrips + strip) * 16;
  }

  /// Through shared memory, where the sums lie as they do in `c`, some of the right lines at a time.
  NYBBLE_DEVICE void write() const {
    constexpr int kLines = lesser(kShape.right, 64);
    static_assert((kLines + 4) * (kShape.left + 4) * sizeof(float) <= kSharedBytes);
    auto* staged = &at<float>(shared_memory());
    const int cols = p_.is_transposed ? kShape.left : kLines;
    const int left_stride = p_.is_transposed ? 1 : cols + 4;
    const int right_stride = p_.is_transposed ? cols + 4 : 1;
    NYBBLE_NO_UNROLL
    for (int first = 0; first < kShape.right; first += kLines) {
      sync_block();
      NYBBLE_UNROLL
      for (int i = 0; i < kGroups * kStrips * 4; ++i) {
        const int line = i / (kStrips * 4) * 8;
        const int strip = i / 4 % kStrips;
        if (line / kLines * kLines != first) continue;
        staged[(first_line(strip) + Left::line_of_row(i / 2 % 2)) * left_stride +
               (line % kLines + lane_index() % 4 * 2 + i % 2) * right_stride] = sums[strip][line / 2 + i % 4];
      }
      sync_block();
      NYBBLE_NO_UNROLL
      for (uint32_t i = thread_index() * 8; i < kShape.left * kLines; i += kGemmThreads * 8) {
        const uint32_t row = p_.is_transposed ? i / kShape.left : i / kLines;
        const uint32_t col = i - row * cols;
        p_.store(tile_.part, tile_.first_row + row + (p_.is_transposed ? first : 0),
                 tile_.first_col + col + (p_.is_transposed ? 0 : first), staged + i + row * 4);
      }
    }
  }

  const TensorGemm& p_;
  GemmTile tile_;
  Left left_;
  Right right_;
  int filling_ = 0;
  int reading_ = 0;
  LeftStrip<T, Left> strips_[kStrips];
};

/// Calls `visitor` with the answers as template arguments.
template <bool... kKnown, class Visitor, class... Rest>
void visit_answers(const Visitor& visitor, bool next, Rest... rest) {
  if constexpr (sizeof...(rest) > 0) {
    next ? visit_answers<kKnown..., true>(visitor, rest...)
         : visit_answers<kKnown..., false>(visitor, rest...);
  } else {
    next ? visitor.template operator()<kKnown..., true>() : visitor.template operator()<kKnown..., false>();
  }
}

/// Calls `visitor.operator()<T, kForms>()` for operands that have been made ready.
template <class Visitor>
void visit_forms(const TensorGemm& p, const Visitor& visitor) {
  visit_answers(
      [&]<bool kIsHalf, bool... kForms>() {
        visitor
            .template operator()<std::conditional_t<kIsHalf, Float16, BFloat16>, OperandForms{kForms...}>();
      },
      p.right().dtype == DType::kFloat16, is_float8(p.left().dtype), p.left().k_is_adjacent,
      p.right().k_is_adjacent);
}

/// Whether the copy engine can describe both operands.
bool suits_wgmma(const TensorGemm& p);
void gemm_wgmma(const TensorGemm& p, const Stream& stream);

}  // namespace nybble::gpu
