// bfloat16 activations times 4-bit weights, in 16-bit integers. Without a bfloat16 dot product this halves
// the work of decoding, and one instruction makes twice as many products as a float32 one.
//
// Activations  Integers times a power of two for each block (split.hpp). Those left over are multiplied in
//              float32, one by one. So nothing is rounded, and no token affects another.
// Weights      Integers times the format's unit. E2M1 and int4 are exact; for code books see `denominator`.
// Sums         A block's is exact in 32 bits. It is then scaled and added in float32.
//
// As in multiply.cpp, lanes are weight rows, a step is two columns, and many tokens share a decoded panel.

#include <utility>

#include "cpu/kernels/chunks.hpp"
#include "cpu/kernels/decoders.hpp"
#include "cpu/kernels/split.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

/// The low and the high bytes of the integers that a format's codes stand for.
using IntegerBytes = std::array<std::array<uint8_t, 16>, 2>;

template <class F>
constexpr IntegerBytes kIntegerBytes = [] {
  IntegerBytes planes{};
  for (int code = 0; code < 16; ++code) {
    const float value = kNibbleValues<F>[code] * fixed_point<F>().denominator;
    const auto integer = static_cast<int>(value < 0 ? value - 0.5F : value + 0.5F);
    planes[0][code] = static_cast<uint8_t>(integer);
    planes[1][code] = static_cast<uint8_t>(integer >> 8);
  }
  return planes;
}();

NYBBLE_INLINE inline const uint8_t* codes_at(const Chunk& chunk, int col) {
  return chunk.codes + col * (kStripRows / 2);
}

/// A span is a power of two.
NYBBLE_INLINE inline const float* scales_at(const Chunk& chunk, int col) {
  return chunk.scales + (col >> __builtin_ctz(chunk.span)) * kStripRows;
}

NYBBLE_INLINE inline const Token* tokens_of(const Chunk& chunk) {
  return reinterpret_cast<const Token*>(chunk.x);
}

/// Gives each lane two adjacent columns of its row.
template <Nibbles kNibbles>
class PairDecoder {
 public:
  explicit PairDecoder(const IntegerBytes& planes)
      : low_(repeat_16_bytes(planes[0].data())), high_(repeat_16_bytes(planes[1].data())) {}

  /// Calls `use(step, pairs)`, with a vector of pairs for each of kVectors, for every step of the block at
  /// `col`.
  template <int kBlock, int kVectors, class Use>
  NYBBLE_INLINE void decode(const Chunk& chunk, int col, int row, Use use) const {
    static constexpr uint8_t kLowBytes[] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
    const uint8_t* codes = codes_at(chunk, col);
    Words zeros[kVectors] = {};  // in every byte
    NYBBLE_UNROLLED(v, kNibbles == Nibbles::kInteger ? kVectors : 0) {
      const auto zero = load<Floats>(zeros_of(scales_at(chunk, col)) + row + v * kLanes);
      zeros[v] = shuffle_bytes(to_integers(zero), repeat_16_bytes(kLowBytes));
    }
    NYBBLE_UNROLLED(group, kBlock / kGroupCols) {
      Words words[kVectors];
      NYBBLE_UNROLLED(v, kVectors) {
        words[v] = load_nibbles(codes + group * kGroupBytes, row, v);
        if constexpr (kNibbles == Nibbles::kCodeBook)
          words[v] = shuffle_bytes(words[v], repeat_16_bytes(kOrderForTwoPlanes));
      }
      NYBBLE_UNROLLED(nibble, 2) {
        NYBBLE_UNROLLED(odd, 2) {
          Words pairs[kVectors];
          NYBBLE_UNROLLED(v, kVectors)
            pairs[v] = from_bytes(words[v] >> 4 * nibble & 0x0F0F0F0F, zeros[v], odd);
          use(group * kGroupCols / 2 + nibble + 2 * odd, pairs);
        }
      }
    }
  }

 private:
  static constexpr int kGroupBytes = 4 * kStripRows;

  /// From the codes in each word's even or odd bytes. The compiler shares the look-ups between the two.
  [[nodiscard]] NYBBLE_INLINE Words from_bytes(Words codes, Words zeros, int odd) const {
    const Words low =
        kNibbles == Nibbles::kInteger ? subtract_bytes(codes, zeros) : shuffle_bytes(low_, codes);
    if constexpr (kNibbles == Nibbles::kCodeBook) {
      const Words high = shuffle_bytes(high_, codes);
      return odd != 0 ? zip_high_bytes(low, high) : zip_low_bytes(low, high);
    } else {
      return odd != 0 ? extend_odd_bytes(low) : extend_even_bytes(low);
    }
  }

  Words low_;
  Words high_;
};

/// The sums of one block, for a few tokens and vectors of rows.
template <int kBlock, int kTokens, int kVectors>
struct BlockSums {
  const Token* x;
  int block;
  Words sums[kTokens][kVectors] = {};

  NYBBLE_INLINE void operator()(int step, const Words* weights) {
    NYBBLE_UNROLLED(t, kTokens) {
      const Words pair = splat(load<uint32_t>(x[t].integers + block * kBlock + 2 * step));
      NYBBLE_UNROLLED(v, kVectors) sums[t][v] = dot_integer_pairs(weights[v], pair, sums[t][v]);
    }
  }

  [[nodiscard]] NYBBLE_INLINE Floats added_to(Floats total, int t, int v, const float* scales) const {
    const Floats sum = from_integers(sums[t][v]) * x[t].units[block];
    return multiply_add(sum, load<Floats>(scales + v * kLanes), total);
  }
};

/// In one pass. Two passes still cost less than filling a panel.
constexpr int kMaxStreamTokens = 4;

template <Nibbles kNibbles, int kBlock, int kTokens>
void stream_chunk(const PairDecoder<kNibbles>& shared, const Chunk& shared_chunk, int token) {
  const auto [decoder, chunk] = std::pair(shared, shared_chunk);  // copies, which no store can alias
  constexpr int kVectors = kTokens == 1 && kNibbles != Nibbles::kCodeBook ? 4 : 2;
  constexpr int kPassBytes = kBlock * kVectors * kLanes / 2;
  const uint8_t* ahead = chunk.codes + kPrefetchBytes;
  for (int block = 0; block < chunk.cols / kBlock; ++block) {
    const float* scales = scales_at(chunk, block * kBlock);
    _Pragma("GCC unroll 1") for (int row = 0; row < kStripRows; row += kVectors * kLanes) {
      prefetch(ahead, kPassBytes);
      ahead += kPassBytes;
      BlockSums<kBlock, kTokens, kVectors> sums{tokens_of(chunk) + token, block};
      decoder.template decode<kBlock, kVectors>(
          chunk, block * kBlock, row, [&](int step, const Words* w) NYBBLE_INLINE { sums(step, w); });
      NYBBLE_UNROLLED(t, kTokens) {
        NYBBLE_UNROLLED(v, kVectors) {
          float* total = chunk.sums + (token + t) * kStripRows + row + v * kLanes;
          store(total, sums.added_to(load<Floats>(total), t, v, scales + row));
        }
      }
    }
  }
}

/// One token in digits, times E2M1 or int4. The weights stay unsigned bytes, which saves nearly half of their
/// decoding. Their bias or zero point comes out of each block's sum.
template <Nibbles kNibbles, int kBlock>
void stream_digits(Chunk chunk) {
  constexpr bool kInteger = kNibbles == Nibbles::kInteger;
  constexpr int kVectors = 4;
  // A sum of 16 bits holds a product for every second column of a part.
  constexpr int kPartCols = kInteger ? 32 : 16;
  static_assert(kPartCols / 2 * (kInteger ? 15 : 2 * kE2M1Bias) * 128 <= INT16_MAX);
  constexpr int kPartBytes = kPartCols * kVectors * kLanes / 2;
  static constexpr auto kBiased = [] {
    std::array<uint8_t, 16> table = kIntegerBytes<Mxfp4>[0];
    for (uint8_t& integer : table) integer += kE2M1Bias;
    return table;
  }();
  const Words table = repeat_16_bytes(kBiased.data());
  const Token& x = *tokens_of(chunk);
  const uint8_t* ahead = chunk.codes + kPrefetchBytes;
  for (int block = 0; block < chunk.cols / kBlock; ++block) {
    for (int row = 0; row < kStripRows; row += kVectors * kLanes) {
      Words sums[kVectors] = {};
      NYBBLE_UNROLLED(part, kBlock / kPartCols) {
        prefetch(ahead, kPartBytes);
        ahead += kPartBytes;
        Words low[kVectors] = {};
        Words high[kVectors] = {};
        NYBBLE_UNROLLED(group, kPartCols / kGroupCols) {
          const int col = block * kBlock + kPartCols * part + group * kGroupCols;
          NYBBLE_UNROLLED(v, kVectors) {
            const Words codes = load_nibbles(codes_at(chunk, col), row, v);
            NYBBLE_UNROLLED(nibble, 2) {
              const Words nibbles = codes >> 4 * nibble & 0x0F0F0F0F;
              const Words w = kInteger ? nibbles : shuffle_bytes(table, nibbles);
              const uint16_t* digits = x.integers + col + 4 * nibble;
              low[v] = dot_byte_pairs(w, splat(load<uint32_t>(digits)), low[v]);
              high[v] = dot_byte_pairs(w, splat(load<uint32_t>(digits + 2)), high[v]);
            }
          }
        }
        NYBBLE_UNROLLED(v, kVectors) {
          sums[v] = dot_integer_pairs(low[v], splat(0x00010001U), sums[v]);
          sums[v] = dot_integer_pairs(high[v], splat(0x01000100U), sums[v]);
        }
      }
      // The bias adds under 2^24, so the conversion rounds only a sum that is large without it.
      NYBBLE_UNROLLED(v, kVectors) {
        const float* scales = scales_at(chunk, block * kBlock) + row + v * kLanes;
        const Floats bias = kInteger ? load<Floats>(zeros_of(scales)) : splat(float{kE2M1Bias});
        const Floats sum =
            multiply_add(from_integers(sums[v]), splat(x.units[block]), bias * x.offsets[block]);
        float* total = chunk.sums + row + v * kLanes;
        store(total, multiply_add(sum, load<Floats>(scales), load<Floats>(total)));
      }
    }
  }
}

constexpr int kPanelVectors = 2;
constexpr int kPanelRows = kPanelVectors * kLanes;
/// Each has an integer sum and a float32 one for each vector, which leaves four registers.
constexpr int kMaxPanelTokens = (kRegisters - 4) / (2 * kPanelVectors);

/// `panel` is [step][row], and `chunk` starts at its first row.
template <int kBlock, int kTokens>
void multiply_panel(const uint32_t* panel, const Chunk& chunk, int token) {
  float* first = chunk.sums + token * kStripRows;
  Floats totals[kTokens][kPanelVectors];
  // The processor does not foresee the jump to the next tokens, which lie in the second-level cache.
  const Token* next = tokens_of(chunk) + token + kTokens;
  NYBBLE_UNROLLED(t, kTokens) {
    NYBBLE_UNROLLED(v, kPanelVectors) totals[t][v] = load<Floats>(first + t * kStripRows + v * kLanes);
    __builtin_prefetch(first + (kTokens + t) * kStripRows);
    __builtin_prefetch(next[t].units);
  }
  for (int block = 0; block < chunk.cols / kBlock; ++block) {
    BlockSums<kBlock, kTokens, kPanelVectors> sums{tokens_of(chunk) + token, block};
    NYBBLE_UNROLLED(t, kTokens) __builtin_prefetch(next[t].integers + block * kBlock);
    NYBBLE_UNROLLED(step, kBlock / 2) {
      Words weights[kPanelVectors];
      NYBBLE_UNROLLED(v, kPanelVectors) weights[v] = load<Words>(panel + v * kLanes);
      sums(step, weights);
      panel += kPanelRows;
    }
    NYBBLE_UNROLLED(t, kTokens) {
      NYBBLE_UNROLLED(v, kPanelVectors)
        totals[t][v] = sums.added_to(totals[t][v], t, v, scales_at(chunk, block * kBlock));
    }
  }
  NYBBLE_UNROLLED(t, kTokens) {
    NYBBLE_UNROLLED(v, kPanelVectors) store(first + t * kStripRows + v * kLanes, totals[t][v]);
  }
}

template <Nibbles kNibbles, int kBlock>
void panel_chunk(PairDecoder<kNibbles> decoder, Chunk chunk, const StripProduct& p) {
  constexpr int kPassBytes = kBlock * kPanelRows / 2;
  uint32_t* panel = p.workspace.panel;
  const uint8_t* ahead = codes_at(chunk, kChunkCols);
  Chunk own_rows = chunk;
  for (int row = 0; row < kStripRows && p.first_row + row < p.w.quantized.rows; row += kPanelRows) {
    for (int col = 0; col < chunk.cols; col += kBlock, ahead += kPassBytes) {
      prefetch(ahead, kPassBytes);
      decoder.template decode<kBlock, kPanelVectors>(
          chunk, col, row, [&](int step, const Words* w) NYBBLE_INLINE {
            NYBBLE_UNROLLED(v, kPanelVectors) store(panel + (col / 2 + step) * kPanelRows + v * kLanes, w[v]);
          });
    }
    int token = 0;
    for (; token + kMaxPanelTokens <= p.tokens; token += kMaxPanelTokens) {
      multiply_panel<kBlock, kMaxPanelTokens>(panel, own_rows, token);
    }
    for (; token + 2 <= p.tokens; token += 2) multiply_panel<kBlock, 2>(panel, own_rows, token);
    if (token < p.tokens) multiply_panel<kBlock, 1>(panel, own_rows, token);
    own_rows.scales += kPanelRows;
    own_rows.sums += kPanelRows;
  }
}

/// By the low four bits of each lane. E2M1 is a sign and a magnitude, which takes half the look-ups.
NYBBLE_INLINE inline Floats e2m1_values(Words codes) {
  // The magnitude's bits come along with the sign, so the table holds them flipped in advance.
  static constexpr auto kFlipped = [] {
    std::array<uint32_t, 8> table{};
    for (uint32_t code = 0; code < 8; ++code) table[code] = bits_of(E2M1::decode(code)) ^ code << 28;
    return table;
  }();
  return as_floats(lookup_of_8(kFlipped.data(), codes) ^ codes << 28);
}

template <Nibbles kNibbles>
void add_leftovers(const float* values, Chunk chunk, int tokens) {
  constexpr int kVectors = kStripRows / kLanes;
  for (const Token* x = tokens_of(chunk); tokens > 0; --tokens, ++x, chunk.sums += kStripRows) {
    if (x->leftover_count == 0) continue;
    Floats totals[kVectors];
    NYBBLE_UNROLLED(v, kVectors) totals[v] = load<Floats>(chunk.sums + v * kLanes);
    for (int i = 0; i < x->leftover_count; ++i) {
      const auto col = static_cast<int>(x->leftovers[i] & 0xFFFF);
      const Floats value = as_floats(splat(x->leftovers[i] & 0xFFFF0000));
      const uint8_t* group = codes_at(chunk, col / kGroupCols * kGroupCols);
      const Words shift = splat(static_cast<uint32_t>(4 * nibble_of_column(col % kGroupCols)));
      NYBBLE_UNROLLED(v, kVectors) {
        const Words codes = load_nibbles(group, 0, v) >> shift;
        const float* scales = scales_at(chunk, col) + v * kLanes;
        const Floats w = kNibbles == Nibbles::kCodeBook ? lookup(values, codes)
                         : kNibbles == Nibbles::kE2M1
                             ? e2m1_values(codes)
                             : from_integers(codes & 15) - load<Floats>(zeros_of(scales));
        totals[v] = multiply_add(w * load<Floats>(scales), value, totals[v]);
      }
    }
    NYBBLE_UNROLLED(v, kVectors) store(chunk.sums + v * kLanes, totals[v]);
  }
}

template <Nibbles kNibbles, int kBlock>
void multiply_tiles(const IntegerBytes& integers, const StripProduct& p) {
  static constexpr auto kStreamKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{stream_chunk<kNibbles, kBlock, kIndex + 1>...};
  }(std::make_integer_sequence<int, kMaxStreamTokens>());

  const PairDecoder<kNibbles> decoder(integers);
  for_each_tiled_chunk<4>(p, [&](const Chunk& chunk) {
    if (kNibbles != Nibbles::kCodeBook && tokens_of(chunk)->in_digits) {
      stream_digits<kNibbles, kBlock>(chunk);
    } else if (p.tokens <= 2 * kMaxStreamTokens) {
      for (int token = 0; token < p.tokens; token += kMaxStreamTokens) {
        kStreamKernels[lesser(p.tokens - token, kMaxStreamTokens) - 1](decoder, chunk, token);
      }
    } else {
      panel_chunk<kNibbles, kBlock>(decoder, chunk, p);
    }
    add_leftovers<kNibbles>(nibble_values_of(p.w.quantized.format), chunk, p.tokens);
  });
}

void multiply(const StripProduct& p) {
  visit_format(p.w.quantized.format, [&]<class F>(F) {
    if constexpr (F::kBits == 4) {
      multiply_tiles<fixed_point<F>().nibbles, fixed_point<F>().block_cols>(kIntegerBytes<F>, p);
    }
  });
}

}  // namespace

extern const Multiplier kFixedPointMultiplier = {.operand = DType::kBFloat16,
                                                 .least_tokens = 1,
                                                 .multiply = multiply,
                                                 .split = split,
                                                 .split_bytes = sizeof(Token)};

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
