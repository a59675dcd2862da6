#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/kernels.hpp"
#include "cpu/kernels/elements.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

/// The zero points that go with decoded scales.
template <class Float>
NYBBLE_INLINE inline Float* zeros_of(Float* scales) {
  return scales + Workspace::kScales;
}

/// The 256 floats that nested scales' codes stand for.
class ScaleBook {
 public:
#ifdef NYBBLE_ISA_PERMUTES_BYTES
  void read(const float* book) {
    for (int code = 0; code < 256; ++code) {
      NYBBLE_UNROLLED(byte, 4) planes_[byte][code] = static_cast<uint8_t>(bits_of(book[code]) >> 8 * byte);
    }
  }

  /// For a strip's rows. Four look-ups of 64 bytes take a fifth of the time of a gather.
  NYBBLE_INLINE void look_up(const uint8_t* codes, float* to) const {
    using Bytes = int8_t __attribute__((vector_size(sizeof(Words))));
    static_assert(sizeof(Words) == kStripRows);
    // The zips deal each 16 bytes to the four results.
    const auto rows = load<Words>(codes);
    const Words index =
        __builtin_shufflevector(rows, rows, 0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    Words bytes[4];
    NYBBLE_UNROLLED(byte, 4) {
      const auto low = reinterpret_cast<Bytes>(lookup_bytes(planes_[byte], index));
      const auto high = reinterpret_cast<Bytes>(lookup_bytes(planes_[byte] + 128, index));
      bytes[byte] = reinterpret_cast<Words>(reinterpret_cast<Bytes>(index) < 0 ? high : low);
    }
    NYBBLE_UNROLLED(half, 2) {
      const Words even = half == 0 ? zip_low_bytes(bytes[0], bytes[2]) : zip_high_bytes(bytes[0], bytes[2]);
      const Words odd = half == 0 ? zip_low_bytes(bytes[1], bytes[3]) : zip_high_bytes(bytes[1], bytes[3]);
      store(to + 2 * half * kLanes, zip_low_bytes(even, odd));
      store(to + (2 * half + 1) * kLanes, zip_high_bytes(even, odd));
    }
  }

 private:
  alignas(64) uint8_t planes_[4][256];
#else
  void read(const float* book) { book_ = book; }

  NYBBLE_INLINE void look_up(const uint8_t* __restrict codes, float* __restrict to) const {
    for (int lane = 0; lane < kStripRows; ++lane) to[lane] = book_[codes[lane]];
  }

 private:
  const float* book_ = nullptr;
#endif
};

/// Decodes a strip's block scales, a chunk at a time, so that the multiply loops need not know the format.
class StripScales {
 public:
  StripScales(const StripProduct& p, const TileLayout& layout)
      : q_(p.w.quantized),
        kind_(facts_of(q_.format).scale),
        are_tiled_(layout.scale_size > 0),
        codec_(p.codec),
        stored_(p.w.tiles + layout.scales_at(p.matrix, p.first_row)),
        stored_zeros_(stored_ + layout.scale_bytes),
        block_bytes_(layout.scale_size * kStripRows),
        span_(q_.block_cols >= q_.cols ? kChunkCols : static_cast<int>(std::gcd(q_.block_cols, kChunkCols))) {
    if (has_integer_codes(q_.format) && !q_.has_zero_points)
      std::fill_n(zeros_of(p.workspace.scales), kChunkCols / span_ * kStripRows,
                  q_.format == Format::kInt4 ? Int4::encode(0) : 0);
    if (are_tiled_ && q_.nested_scales == nullptr) return;
    if (are_tiled_) book_.read(q_.code_book);
    for (int lane = 0; lane < kStripRows; ++lane) {
      const int64_t row = p.matrix * q_.rows + lesser(p.first_row + lane, q_.rows - 1);
      first_index_[lane] = are_tiled_ ? row * q_.blocks_per_row() : q_.scale_index<Fp8>(row, 0);
    }
  }

  /// Chunks are cut into spans of this many columns, none of which crosses a block.
  [[nodiscard]] int span() const { return span_; }

  /// Writes [span][row] for the chunk at `col`. Chunks must come in order.
  void decode(int64_t col, int cols, float* to) {
    if (!are_tiled_) {
      for (int k = 0; k < cols; k += span_, to += kStripRows) gather((col + k) / q_.block_cols, to);
      return;
    }
    if (span_ == q_.block_cols) return decode_blocks(col / span_, ceil_div(cols, span_), to);
    for (int k = 0; k < cols; k += span_, to += kStripRows) decode_blocks((col + k) / q_.block_cols, 1, to);
  }

 private:
  void decode_blocks(int64_t block, int blocks, float* to) {
    const int count = blocks * kStripRows;
    const uint8_t* from = stored_ + block * block_bytes_;
    const int64_t bytes = blocks * block_bytes_;
    prefetch(from + 2 * bytes, bytes);

    if (kind_ == ScaleKind::kE4M3) {
      decode_e4m3(from, count, to);
    } else if (kind_ == ScaleKind::kE8M0) {
      decode_exponents(from, count, to);
    } else if (q_.nested_scales != nullptr) {
      for (int i = 0; i < count; i += kStripRows) decode_nested(block + i / kStripRows, from + i, to + i);
    } else {
      codec_.load(from, q_.scale_dtype, count, to);
    }
    if (q_.has_zero_points) decode_zeros(stored_zeros_ + block * kStripRows, count, zeros_of(to));
  }

  static void decode_zeros(const uint8_t* from, int count, float* to) {
    prefetch(from + 2 * count, count);
    for (int i = 0; i < count; i += kLanes) store(to + i, from_signed_bytes(from + i));
  }

  static void decode_e4m3(const uint8_t* from, int count, float* to) {
    // In a pass of their own, the 16-bit steps fill whole registers.
    alignas(64) uint16_t halves[Workspace::kScales];
    for (int start = 0; start < count; start += kStripRows) {
      NYBBLE_UNROLLED(pair, kStripRows / kLanes / 2) {
        const int i = start + 2 * pair * kLanes;
        store(halves + i, e4m3_to_float16(load_twice_the_bytes(from + i)));
      }
    }
    for (int start = 0; start < count; start += kStripRows) {
      NYBBLE_UNROLLED(v, kStripRows / kLanes) {
        const int i = start + v * kLanes;
        store(to + i, from_float16(load<Halves>(halves + i)) * kE4M3OverFloat16);
      }
    }
  }

  static void decode_exponents(const uint8_t* __restrict from, int count, float* __restrict to) {
    for (int i = 0; i < count; ++i) {
      if constexpr (kLanes == 16) {
        to[i] = E8M0::decode(from[i]);
      } else {
        // The same without selections, which are dear where there are no mask registers.
        const uint32_t bits = uint32_t{from[i]} << 23;
        to[i] = float_of(greater(bits, bits_of(E8M0::decode(0))) | (bits == kInfinityBits ? ~0U : 0U));
      }
    }
  }

  void gather(int64_t block, float* to) {
    if (block >= next_refresh_) {
      for (int lane = 0; lane < kStripRows; ++lane) {
        held_[lane] = load_float(q_.scales, q_.scale_dtype, first_index_[lane] + block);
      }
      next_refresh_ = block + 1;
    }
    std::memcpy(to, held_, sizeof held_);
  }

  void decode_nested(int64_t block, const uint8_t* __restrict codes, float* __restrict to) {
    constexpr int64_t kShared = NestedScales::kBlockSize;
    if (block >= next_refresh_) {
      int64_t furthest = 0;
      for (int lane = 0; lane < kStripRows; ++lane) {
        held_[lane] = q_.nested_scales[(first_index_[lane] + block) / kShared];
        furthest = greater(furthest, (first_index_[lane] + block) % kShared);
      }
      next_refresh_ = block + kShared - furthest;
    }
    book_.look_up(codes, to);
    const float offset = *q_.nested_offset;
    for (int lane = 0; lane < kStripRows; ++lane)
      to[lane] = NestedScales::decode(to[lane], held_[lane], offset);
  }

  const QuantizedView& q_;
  ScaleKind kind_;
  bool are_tiled_;
  const Codec& codec_;
  const uint8_t* stored_;
  const uint8_t* stored_zeros_;
  int64_t block_bytes_;
  int span_;
  ScaleBook book_;

  // Scales that stay outside the tiles, fp8's and the nested ones, are fetched only when they change.
  int64_t first_index_[kStripRows];  ///< Of each row's first block.
  float held_[kStripRows];
  int64_t next_refresh_ = 0;  ///< The first block for which `held_` is stale.
};

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
