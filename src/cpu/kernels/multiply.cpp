// sums[tokens][64] += x[tokens, K] * strip[64, K]^T, a chunk of K at a time. Lanes are weight rows, and
// activations are broadcast.
//
// Few tokens    Bound by memory. Weights are decoded in registers and used at once; a block's products are
//               summed first and scaled after, which costs one operation a block rather than one a weight.
// Many tokens   Bound by arithmetic. A few vectors of rows are decoded and scaled into a panel in the
//               cache, and all tokens stream past it.

#include <bit>
#include <utility>

#include "cpu/kernels/chunks.hpp"
#include "cpu/kernels/gemm.hpp"
#include "cpu/kernels/panel.hpp"
#include "cpu/kernels/plain.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

constexpr int kMaxPassTokens = kHasMatrixUnit ? 1 : 8;

/// Beyond this, a panel is faster. Only nibbles are cheap enough to decode twice, and only in wide vectors.
constexpr int max_stream_tokens(int bits) {
  return bits == 4 && kLanes == 16 && !kHasMatrixUnit ? 2 * kMaxPassTokens : kMaxPassTokens;
}

/// Enough vectors of rows for the independent sums that hide the adder's latency, if registers allow.
template <class Decoder>
constexpr int stream_vectors(int tokens) {
  const int most = kRegisters < 32 && Decoder::kBits == 4 ? ceil_div(5, tokens) : kRegisters / 2 / tokens;
  return lesser<int>(std::bit_floor<unsigned>(most), lesser(kStripRows / kLanes, 8));
}

/// Each sum is made of kChains, which take the steps in turn. kTokens does not change the order of its terms.
template <class Decoder, int kTokens, int kChains = 1>
void stream_chunk(const Decoder& decoder, Chunk chunk) {
  constexpr int kVectors = stream_vectors<Decoder>(kTokens);
  // With few registers, nibbles are decoded two vectors at a time.
  constexpr int kTogether = kRegisters < 32 && Decoder::kBits == 4 ? lesser(kVectors, 2) : kVectors;
  constexpr int kColBytes = kStripRows * Decoder::kBits / 8;
  constexpr int kPassBytes = kGroupCols * kVectors * kLanes * Decoder::kBits / 8;

  Operands<Decoder> operands{decoder};  // a copy, which no store can alias
  const uint8_t* ahead = chunk.codes + kPrefetchBytes;
  for (int start = 0; start < chunk.cols; start += chunk.span, chunk.scales += kStripRows) {
    if constexpr (SubtractsZeroPoints<Decoder>) operands.decoder.zeros = zeros_of(chunk.scales);
    const int span = lesser(chunk.span, chunk.cols - start);
    for (int row = 0; row < kStripRows; row += kVectors * kLanes) {
      Floats parts[kChains][kTokens][kVectors] = {};
      const uint8_t* codes = chunk.codes + start * kColBytes;
      const uint8_t* x = chunk.x + start / kStepCols * 4;
      _Pragma("GCC unroll 1") for (int col = 0; col < span; col += kGroupCols, ahead += kPassBytes) {
        prefetch(ahead, kPassBytes);
        NYBBLE_UNROLLED(turn, kVectors / kTogether) {
          const int first = turn * kTogether;
          operands.template plain<kTogether>(codes, row + first * kLanes,
                                             [&](int step, int v, Words w) NYBBLE_INLINE {
                                               NYBBLE_UNROLLED(t, kTokens) {
                                                 Floats& part = parts[step % kChains][t][first + v];
                                                 part = accumulate(w, activation(x, t, step), part);
                                               }
                                             });
        }
        codes += kGroupCols * kColBytes;
        x += kGroupSteps * 4;
      }
      NYBBLE_UNROLLED(v, kVectors) {
        const auto scale = load<Floats>(chunk.scales + row + v * kLanes);
        NYBBLE_UNROLLED(t, kTokens) {
          NYBBLE_UNROLLED(chain, kChains - 1) parts[0][t][v] += parts[chain + 1][t][v];
          add_scaled(chunk.sums + t * kStripRows + row + v * kLanes, parts[0][t][v], scale);
        }
      }
    }
  }
}

/// In passes of nearly equal size.
template <class Decoder>
void stream_tokens(const Decoder& decoder, Chunk chunk, const StripProduct& p) {
  // In wide vectors a lone token has too few sums to hide the adder's latency.
  if constexpr (kLanes == 16 && !kHasMatrixUnit) {
    if (p.peers == 1) return stream_chunk<Decoder, 1, 2>(decoder, chunk);
  }
  static constexpr auto kKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{stream_chunk<Decoder, kIndex + 1>...};
  }(std::make_integer_sequence<int, kMaxPassTokens>());
  int tokens = p.tokens;
  for (int passes = ceil_div(tokens, kMaxPassTokens); passes > 0; --passes) {
    const int count = ceil_div(tokens, passes);
    kKernels[count - 1](decoder, chunk);
    chunk.x += count * kTokenBytes;
    chunk.sums += count * kStripRows;
    tokens -= count;
  }
}

/// The activations take E4M3's factor, which saves a multiply a weight. Any that overflows is a huge one,
/// whose token the caller computes again.
template <class Decoder = SmallE4M3Decoder>
void stream_e4m3(Chunk chunk, const StripProduct& p) {
  uint32_t* scaled = p.workspace.panel;
  for (int at = 0; at < p.tokens * kChunkCols; at += kChunkCols) {
    for (int i = at; i < at + chunk.cols; i += kLanes)
      store(scaled + i, load<Floats>(chunk.x + 4 * i) * kE4M3OverFloat16);
  }
  chunk.x = reinterpret_cast<const uint8_t*>(scaled);
  stream_tokens(Decoder(), chunk, p);
}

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

/// Whether a weight times its scale could be a subnormal, which a bfloat16 multiplier takes for zero.
bool has_tiny_scale(const Chunk& chunk) {
  constexpr uint32_t kLeast = bits_of(power_of_two(kLeastScaleExponent));
  uint32_t found = 0;
  for (int i = 0; i < ceil_div(chunk.cols, chunk.span) * kStripRows; ++i)
    found |= magnitude_bits(chunk.scales[i]) - 1 < kLeast - 1 ? 1 : 0;
  return found != 0;
}

template <class Decoder>
void panel_chunk(const Decoder& decoder, Chunk chunk, const StripProduct& p) {
  const FormatFacts facts = facts_of(p.w.quantized.format);
  // Scales that stay out of the panel multiply each span's sums instead, in float32.
  const bool scaled = !facts.scales_sums && !(kStepCols == 2 && has_tiny_scale(chunk));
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
    if (p.peers > max_stream_tokens(Decoder::kBits)) {
      panel_chunk(decoder, chunk, p);
    } else if constexpr (kStepCols == 1 && std::is_same_v<Decoder, ByteDecoder<E4M3>>) {
      stream_e4m3(chunk, p);
    } else {
      stream_tokens(decoder, chunk, p);
    }
  });
}

void multiply_integers(const StripProduct& p) {
  const QuantizedView& q = p.w.quantized;
  if (q.format == Format::kInt8) return multiply_tiles(Int8Decoder(), p);
  if (q.has_zero_points) return multiply_tiles(Int4Decoder(), p);
  multiply_tiles(NarrowNibbleDecoder(nibble_values_of(q.format)), p);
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
      if constexpr (kStepCols == 1) {
        if (!p.x_was_bfloat16) return multiply_tiles(NibbleDecoder(nibble_values_of(format)), p);
      }
      [[fallthrough]];
    case ElementKind::kE2M1:
      return multiply_tiles(NarrowNibbleDecoder(nibble_values_of(format)), p);
    case ElementKind::kInteger:
      return multiply_integers(p);
    case ElementKind::kStoredBook:  // never multiplied
      break;
  }
}

#ifdef NYBBLE_ISA_DOTS_PAIRS
bool looks_up_pairs(const QuantizedView& w) {
  if (w.format == Format::kInt8) return LooksUpPairs<Int8Decoder>;
  if (code_bits(w.format) == 8) return LooksUpPairs<ByteDecoder<E4M3>>;
  return !w.has_zero_points || LooksUpPairs<Int4Decoder>;
}

bool takes(const uint16_t* x, const QuantizedView& w, int peers, bool at_any_cost) {
  // For fewer, filling a panel or making pairs out of floats takes longer than it saves.
  constexpr int kLeastTokens = 6;
  const bool pays = peers >= kLeastTokens || (!kHasMatrixUnit && looks_up_pairs(w));
  if (!pays && !at_any_cost) return false;
  constexpr uint16_t kLeast = (127 + kLeastActivationExponent) << 7;
  uint16_t tiny = 0;
  for (int64_t i = 0; i < w.cols; ++i)
    tiny |= static_cast<uint16_t>((x[i] & 0x7FFF) - 1) < kLeast - 1 ? 1 : 0;
  return tiny == 0;
}
#endif

}  // namespace

#ifdef NYBBLE_ISA_DOTS_PAIRS
extern const Multiplier kMultiplier = {
    .name = "bfloat16", .operand = DType::kBFloat16, .multiply = multiply, .takes = takes};
#else
extern const Multiplier kMultiplier = {
    .name = "float32", .operand = DType::kFloat32, .multiply = multiply, .multiply_block = multiply_block};
#endif

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
