#pragma once

// What the multiply instruction takes. A lane of an operand is one float32 or, with a bfloat16 dot product,
// two adjacent columns. Either way it is four bytes, and is called a step along K.

#include "cpu/kernels.hpp"
#include "cpu/kernels/decoders.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

#ifndef NYBBLE_ISA_DOTS_PAIRS

inline constexpr int kStepCols = 1;

NYBBLE_INLINE inline Floats accumulate(Words w, Words x, Floats sum) {
  return multiply_add(as_floats(w), as_floats(x), sum);
}

/// Both functions call `use(step, vector, operand)` for a group of weights. `kExact` promises that bfloat16
/// holds the scaled values, which saves rounding them.
template <class Decoder>
struct Operands {
  Decoder decoder;

  template <int kVectors, class Use>
  NYBBLE_INLINE void plain(const uint8_t* group, int row, Use use) const {
    decoder.template decode<kVectors>(
        group, row, [&](int col, int v, Floats values) NYBBLE_INLINE { use(col, v, as_words(values)); });
  }

  template <bool kExact, class Use>
  NYBBLE_INLINE void scaled(const uint8_t* group, int row, Floats scale, Use use) const {
    decoder.template decode<1>(group, row, [&](int col, int v, Floats values) NYBBLE_INLINE {
      use(col, v, as_words(values * scale));
    });
  }
};

#else

inline constexpr int kStepCols = 2;

NYBBLE_INLINE inline Floats accumulate(Words w, Words x, Floats sum) { return dot_pairs(w, x, sum); }

template <class Decoder>
concept LooksUpPairs = requires(Decoder decoder) { decoder.pairs(nullptr, 0, 0, 0); };

template <class Decoder>
struct Operands {
  Decoder decoder;

  template <int kVectors, class Use>
  NYBBLE_INLINE void plain(const uint8_t* group, int row, Use use) const {
    if constexpr (LooksUpPairs<Decoder>) {
      NYBBLE_UNROLLED(step, kGroupCols / 2) {
        NYBBLE_UNROLLED(v, kVectors) use(step, v, decoder.pairs(group, row, v, step));
      }
    } else {
      in_pairs<kVectors, true>(group, row, splat(1.0F), use);
    }
  }

  template <bool kExact, class Use>
  NYBBLE_INLINE void scaled(const uint8_t* group, int row, Floats scale, Use use) const {
    in_pairs<1, kExact>(group, row, scale, use);
  }

  /// Relies on the decoder giving each odd column right after its even one.
  template <int kVectors, bool kExact, class Use>
  NYBBLE_INLINE void in_pairs(const uint8_t* group, int row, Floats scale, Use use) const {
    Floats even[kVectors] = {};
    decoder.template decode<kVectors>(group, row, [&](int col, int v, Floats values) NYBBLE_INLINE {
      if (col % 2 == 0) {
        even[v] = values * scale;
      } else if constexpr (kExact) {
        use(col / 2, v, as_words(even[v]) >> 16 | (as_words(values * scale) & 0xFFFF0000));
      } else {
        use(col / 2, v, make_pairs(even[v], values * scale));
      }
    });
  }
};

#endif

inline constexpr int kGroupSteps = kGroupCols / kStepCols;
/// Of one token in one chunk.
inline constexpr int kTokenBytes = 4 * kChunkCols / kStepCols;

NYBBLE_INLINE inline Words activation(const uint8_t* x, int token, int step) {
  return splat(load<uint32_t>(x + token * kTokenBytes + 4 * step));
}

NYBBLE_INLINE inline void add_scaled(float* sums, Floats part, Floats scale) {
  store(sums, multiply_add(part, scale, load<Floats>(sums)));
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
