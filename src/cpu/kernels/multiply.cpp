// sums[tokens][64] += x[tokens, K] * strip[64, K]^T, a chunk of K at a time. Lanes are weight rows, and
// activations are broadcast.
//
// Few tokens    Bound by memory. Weights are decoded in registers and used at once; a block's products are
//               summed first and scaled after, which costs one operation a block rather than one a weight.
// Many tokens   Bound by arithmetic. Two vectors of rows are decoded and scaled into a panel in the
//               first-level cache, and all tokens stream past it.

#include <utility>

#include "cpu/kernels/blocks.hpp"
#include "cpu/kernels/chunks.hpp"
#include "cpu/kernels/panel.hpp"
#include "cpu/kernels/untiled.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

/// Beyond this, a panel is faster.
constexpr int kMaxStreamTokens = kHasMatrixUnit ? 1 : kRegisters / 4;

template <class Decoder, int kTokens>
void stream_chunk(const Decoder& decoder, Chunk chunk) {
  constexpr int kVectors = kRegisters < 32 ? 1 : kLanes == 16 && kTokens <= 4 ? 4 : 2;
  constexpr int kChains = ceil_div(4, kTokens * kVectors);  // independent sums, to hide the adder's latency
  constexpr int kColBytes = kStripRows * Decoder::kBits / 8;
  constexpr int kPassBytes = kLeastSpan * kVectors * kLanes * Decoder::kBits / 8;

  Operands<Decoder> operands{decoder};  // a copy, which no store can alias
  const uint8_t* ahead = chunk.codes + kPrefetchBytes;
  for (int start = 0; start < chunk.cols; start += chunk.span, chunk.scales += kStripRows) {
    if constexpr (SubtractsZeroPoints<Decoder>) operands.decoder.zeros = zeros_of(chunk.scales);
    const int span = lesser(chunk.span, chunk.cols - start);
    for (int row = 0; row < kStripRows; row += kVectors * kLanes) {
      Floats parts[kTokens][kVectors][kChains] = {};
      const uint8_t* codes = chunk.codes + start * kColBytes;
      const uint8_t* x = chunk.x + start / kStepCols * 4;
      const auto use = [&](int step, int v, Words w) NYBBLE_INLINE {
        NYBBLE_UNROLLED(t, kTokens) {
          Floats& part = parts[t][v][step % kChains];
          part = accumulate(w, activation(x, t, step), part);
        }
      };
      for (int col = 0; col < span; col += kLeastSpan, ahead += kPassBytes) {
        prefetch(ahead, kPassBytes);
        NYBBLE_UNROLLED(group, kLeastSpan / kGroupCols) {
          operands.template plain<kVectors>(codes, row, use);
          codes += kGroupCols * kColBytes;
          x += kGroupSteps * 4;
        }
      }
      NYBBLE_UNROLLED(v, kVectors) {
        const auto scale = load<Floats>(chunk.scales + row + v * kLanes);
        NYBBLE_UNROLLED(t, kTokens) {
          NYBBLE_UNROLLED(chain, kChains - 1) parts[t][v][0] += parts[t][v][chain + 1];
          add_scaled(chunk.sums + t * kStripRows + row + v * kLanes, parts[t][v][0], scale);
        }
      }
    }
  }
}

template <class Decoder>
constexpr auto kStreamKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
  return std::array{stream_chunk<Decoder, kIndex + 1>...};
}(std::make_integer_sequence<int, kMaxStreamTokens>());

/// Decodes the rows from `row` on. Without `scaled`, it leaves the block scales out.
template <bool kExact, class Decoder>
void fill_panel(const Decoder& decoder, Chunk chunk, int row, bool scaled, uint32_t* panel) {
  constexpr int kGroupBytes = kStripRows * Decoder::kBits;
  constexpr int kPassBytes = kPanelRows * Decoder::kBits;
  Operands<Decoder> operands{decoder};
  const uint8_t* codes = chunk.codes;
  const uint8_t* ahead = codes + kChunkCols / kGroupCols * (kGroupBytes + row * Decoder::kBits);
  for (int start = 0; start < chunk.cols; start += chunk.span, chunk.scales += kStripRows) {
    if constexpr (SubtractsZeroPoints<Decoder>) operands.decoder.zeros = zeros_of(chunk.scales);
    Floats scales[kPanelVectors];
    NYBBLE_UNROLLED(v, kPanelVectors)
      scales[v] = scaled ? load<Floats>(chunk.scales + row + v * kLanes) : splat(1.0F);
    for (int col = start; col < lesser(start + chunk.span, chunk.cols); col += kGroupCols) {
      prefetch(ahead, kPassBytes);
      NYBBLE_UNROLLED(v, kPanelVectors) {
        operands.template scaled<kExact>(
            codes, row + v * kLanes, scales[v],
            [&](int step, int, Words w) NYBBLE_INLINE { store(panel + step * kPanelRows + v * kLanes, w); });
      }
      ahead += kPassBytes;
      codes += kGroupBytes;
      panel += kGroupSteps * kPanelRows;
    }
  }
}

template <class Decoder>
void panel_chunk(const Decoder& decoder, Chunk chunk, const StripProduct& p) {
  const FormatFacts facts = facts_of(p.w.quantized.format);
  const bool scaled = !facts.scales_sums;
  uint32_t* panel = p.workspace.panel;
  for (int row = 0; row < kStripRows && p.first_row + row < p.w.quantized.rows; row += kPanelRows) {
    if (kStepCols == 2 && !facts.rounds_weights()) {
      fill_panel<true>(decoder, chunk, row, scaled, panel);
    } else {
      fill_panel<false>(decoder, chunk, row, scaled, panel);
    }
    const int span = scaled ? chunk.cols : chunk.span;
    for (int col = 0; col < chunk.cols; col += span) {
      const int step = col / kStepCols;
      multiply_panel({.weights = panel + step * kPanelRows,
                      .steps = lesser(span, chunk.cols - col) / kStepCols,
                      .x = chunk.x + 4 * step,
                      .scales = scaled ? nullptr : chunk.scales + col / span * kStripRows + row,
                      .sums = chunk.sums + row},
                     p.tokens);
    }
  }
}

template <class Decoder>
void multiply_tiles(const Decoder& decoder, const StripProduct& p) {
  for_each_tiled_chunk<Decoder::kBits>(p, [&](const Chunk& chunk) NYBBLE_INLINE {
    if (p.tokens <= kMaxStreamTokens) {
      kStreamKernels<Decoder>[p.tokens - 1](decoder, chunk);
    } else {
      panel_chunk(decoder, chunk, p);
    }
  });
}

void multiply_integers(const StripProduct& p) {
  static constexpr float kStoredNibbles[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const QuantizedView& q = p.w.quantized;
  if (q.format == Format::kInt8) return multiply_tiles(LessZeroPoints<ByteDecoder<BiasedByte>>{}, p);
  if (!q.has_zero_points) return multiply_tiles(NarrowNibbleDecoder(nibble_values_of(q.format)), p);
  multiply_tiles(LessZeroPoints<NarrowNibbleDecoder>{NarrowNibbleDecoder(kStoredNibbles)}, p);
}

void multiply(const StripProduct& p) {
  const Format format = p.w.quantized.format;
  [[maybe_unused]] const MatrixUnit unit;
  if constexpr (kStepCols == 1) {
    if (p.w.tiles == nullptr) return multiply_untiled(p);
  }
  switch (facts_of(format).element) {
    case ElementKind::kE5M2:
      return multiply_tiles(ByteDecoder<E5M2>(), p);
    case ElementKind::kE4M3:
      return multiply_tiles(ByteDecoder<E4M3>(), p);
    case ElementKind::kFixedBook:
      if (!p.x_was_bfloat16) return multiply_tiles(NibbleDecoder(nibble_values_of(format)), p);
      [[fallthrough]];
    case ElementKind::kE2M1:
      return multiply_tiles(NarrowNibbleDecoder(nibble_values_of(format)), p);
    case ElementKind::kInteger:
      return multiply_integers(p);
    case ElementKind::kStoredBook:  // never multiplied
      break;
  }
}

}  // namespace

extern const Multiplier kMultiplier = {kStepCols == 1 ? DType::kFloat32 : DType::kBFloat16,
                                       kHasMatrixUnit ? 6 : 1, multiply, multiply_block};

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
