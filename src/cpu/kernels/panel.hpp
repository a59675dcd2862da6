#pragma once

// A panel is a few vectors of decoded weight rows, [step][row], for up to one chunk of K.

#include <utility>

#include "cpu/kernels/operands.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {

#ifdef NYBBLE_ISA_HAS_MATRIX_UNIT
inline constexpr bool kHasMatrixUnit = true;
#else
inline constexpr bool kHasMatrixUnit = false;
struct MatrixUnit {};
#endif

/// With 32 registers, four vectors by six tokens take the fewest loads.
inline constexpr int kPanelVectors = kRegisters < 32 || kHasMatrixUnit ? 2 : 4;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
static_assert(kPanelRows <= kMaxPanelRows);

/// sums[t][row] += scales[row] * the sum over steps of x[t][step] * weights[step][row]
struct PanelProduct {
  const uint32_t* weights;
  int steps;
  const uint8_t* x;
  const float* scales;  ///< Null for ones.
  float* sums;

  void skip(int tokens) {
    x += tokens * kTokenBytes;
    sums += tokens * kStripRows;
  }

  [[nodiscard]] NYBBLE_INLINE Floats scale(int v) const {
    return scales != nullptr ? load<Floats>(scales + v * kLanes) : splat(1.0F);
  }
};

template <int kTokens>
void multiply_in_registers(const PanelProduct& p) {
  Floats parts[kTokens][kPanelVectors] = {};
  const uint32_t* weights = p.weights;
  const uint8_t* x = p.x;
  _Pragma("GCC unroll 2") for (int step = p.steps; step > 0; --step, weights += kPanelRows, x += 4) {
    NYBBLE_UNROLLED(t, kTokens) {
      NYBBLE_UNROLLED(v, kPanelVectors) {
        parts[t][v] = accumulate(load<Words>(weights + v * kLanes), activation(x, t, 0), parts[t][v]);
      }
    }
  }
  float* sums = p.sums;
  NYBBLE_UNROLLED(v, kPanelVectors) {
    const Floats scale = p.scale(v);
    NYBBLE_UNROLLED(t, kTokens) add_scaled(sums + t * kStripRows + v * kLanes, parts[t][v], scale);
  }
}

inline constexpr int kMaxRegisterTokens = kRegisters * 3 / 4 / kPanelVectors;
inline constexpr auto kRegisterKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{multiply_in_registers<kIndex + 1>...};
}(std::make_integer_sequence<int, kMaxRegisterTokens>());

#ifdef NYBBLE_ISA_HAS_MATRIX_UNIT
/// For one or two tiles of kTokenPadding tokens. Tiles 0 to 3 hold sums, 4 and 5 tokens, 6 and 7 weights.
template <bool kTwo>
void multiply_in_tiles(const PanelProduct& p) {
  constexpr int64_t kSumStride = 4 * kStripRows;
  constexpr int kSecond = kTokenPadding * kStripRows;
  // Unscaled sums go on from where they are. Others start afresh, and are scaled on their way out.
  alignas(64) float fresh[2 * kSecond];
  float* sums = p.scales == nullptr ? p.sums : fresh;
  const auto each_sum = [&](auto visit) NYBBLE_INLINE {
    visit(std::integral_constant<int, 0>(), sums);
    visit(std::integral_constant<int, 1>(), sums + kLanes);
    if constexpr (kTwo) {
      visit(std::integral_constant<int, 2>(), sums + kSecond);
      visit(std::integral_constant<int, 3>(), sums + kSecond + kLanes);
    }
  };
  each_sum([&](auto tile, const float* at) NYBBLE_INLINE {
    p.scales == nullptr ? load_tile<tile()>(at, kSumStride) : zero_tile<tile()>();
  });
  for (int step = 0; step < p.steps; step += kLanes) {
    stream_tile<4>(p.x + 4 * step, kTokenBytes);
    load_tile<6>(p.weights + step * kPanelRows, 4 * kPanelRows);
    dot_tiles<0, 4, 6>();
    load_tile<7>(p.weights + step * kPanelRows + kLanes, 4 * kPanelRows);
    dot_tiles<1, 4, 7>();
    if constexpr (kTwo) {
      stream_tile<5>(p.x + kTokenPadding * kTokenBytes + 4 * step, kTokenBytes);
      dot_tiles<2, 5, 6>();
      dot_tiles<3, 5, 7>();
    }
  }
  each_sum([](auto tile, float* at) NYBBLE_INLINE { store_tile<tile()>(at, kSumStride); });
  if (p.scales == nullptr) return;
  for (int at = 0; at < (kTwo ? 2 : 1) * kSecond; at += kStripRows) {
    NYBBLE_UNROLLED(v, kPanelVectors)
      add_scaled(p.sums + at + v * kLanes, load<Floats>(fresh + at + v * kLanes), p.scale(v));
  }
}
#endif

inline void multiply_panel(PanelProduct p, int tokens) {
#ifdef NYBBLE_ISA_HAS_MATRIX_UNIT
  if (p.steps % kLanes == 0) {
    for (; tokens > kTokenPadding; tokens -= 2 * kTokenPadding) {
      multiply_in_tiles<true>(p);
      p.skip(2 * kTokenPadding);
    }
    if (tokens > 0) multiply_in_tiles<false>(p);
    return;
  }
#endif
  // In groups of nearly equal size, since a very small one cannot keep the arithmetic units busy.
  for (int groups = ceil_div(tokens, kMaxRegisterTokens); groups > 0; --groups) {
    const int count = ceil_div(tokens, groups);
    kRegisterKernels[count - 1](p);
    p.skip(count);
    tokens -= count;
  }
}

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
