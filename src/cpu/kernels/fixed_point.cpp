// bfloat16 activations times 4-bit weights, in 16-bit integers. Without a bfloat16 dot product this halves
// the work of decoding, and one instruction makes twice as many products as a float32 one.
//
// Activations  Each block of 16 or 32 is written as integers times one power of two. That is exact for the
//              eight binades at the top of the block, and for zeros. The others, a few in a hundred in a
//              language model, are left over: they count as zero here and are multiplied in float32, one by
//              one. So nothing is rounded, and no token affects another.
// Weights      Integers times the format's unit. E2M1 is exact; see `denominator` for the code books.
// Sums         A block's is exact in 32 bits. It is then scaled and added in float32.
//
// As in multiply.cpp, lanes are weight rows, a step is two columns, and many tokens share a decoded panel.

#include <utility>

#include "cpu/kernels/chunks.hpp"
#include "cpu/kernels/decoders.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

/// What makes a format's values whole. nf4's are then rounded, each no further than to bfloat16.
constexpr int denominator(Format format) {
  return format == Format::kNf4 ? 2048 : format == Format::kFp4 ? 192 : 2;
}

/// Activations that share a power of two. They lie within one block of the weight.
constexpr int block_cols(Format format) { return format == Format::kNvfp4 ? 16 : 32; }

constexpr int kHeadroom = 7;  ///< Bits below a block's largest significand.
static_assert(int64_t{denominator(Format::kNf4)} * (255 << kHeadroom) * 32 <= INT32_MAX);

/// One token's activations in one chunk.
struct alignas(64) Token {
  uint16_t integers[kChunkCols];
  float units[kChunkCols / kLeastSpan];  ///< Of each block, times the weights' unit.
  int leftover_count;
  uint32_t leftovers[kChunkCols];  ///< The bfloat16 value above its column.
};

template <int kBlock>
void split_blocks(const uint16_t* __restrict from, int cols, float weight_unit, Token& __restrict to) {
  // Keeps units normal. Infinity and NaN lie above the range, and so are left over.
  constexpr uint32_t kLeastTop = 27;
  constexpr uint32_t kMostTop = 254;
  for (int start = 0; start < cols; start += kBlock) {
    uint16_t largest = 0;
    _Pragma("GCC unroll 1") for (int i = start; i < start + kBlock; ++i) {
      largest = greater<uint16_t>(largest, from[i] & 0x7FFF);
    }
    const uint32_t top = lesser(greater<uint32_t>(largest >> 7, kLeastTop), kMostTop);
    to.units[start / kBlock] = float_of((top - 7 - kHeadroom) << 23) * weight_unit;

    for (int col = start; col < start + kBlock; col += kLanes) {
      const Words bits = widen(load<Halves>(from + col));
      const Words distance = top - (bits >> 7 & 0xFF);
      const Words shift = distance < 31 ? distance : 31;
      const Words significand = ((bits & 0x7F) | 0x80) << kHeadroom;
      const Words whole = significand >> shift;
      const auto fits = whole << shift == significand;
      store(to.integers + col, narrow(fits ? (bits < 0x8000 ? whole : -whole) : 0));
      for (uint32_t rest = lanes_set(~fits & ((bits & 0x7FFF) != 0)); rest != 0; rest &= rest - 1) {
        const int at = col + __builtin_ctz(rest);
        to.leftovers[to.leftover_count++] = uint32_t{from[at]} << 16 | at;
      }
    }
  }
}

void split(const uint16_t* from, int cols, Format format, void* to) {
  Token& token = *new (to) Token;
  token.leftover_count = 0;
  const float weight_unit = 1.0F / static_cast<float>(denominator(format));
  (block_cols(format) == 16 ? split_blocks<16> : split_blocks<32>)(from, cols, weight_unit, token);
}

/// The low and the high bytes of the integers that a format's codes stand for.
using IntegerBytes = std::array<std::array<uint8_t, 16>, 2>;

template <Format kFormat>
constexpr IntegerBytes kIntegerBytes = [] {
  IntegerBytes planes{};
  for (int code = 0; code < 16; ++code) {
    const float value = nibble_values(kFormat)[code] * denominator(kFormat);
    const auto integer = static_cast<int>(value < 0 ? value - 0.5F : value + 0.5F);
    planes[0][code] = static_cast<uint8_t>(integer);
    planes[1][code] = static_cast<uint8_t>(integer >> 8);
  }
  return planes;
}();

/// Gives each lane two adjacent columns of its row. Without `kWide`, the integers fit one byte.
template <bool kWide>
class PairDecoder {
 public:
  explicit PairDecoder(const IntegerBytes& planes)
      : low_(repeat_16_bytes(planes[0].data())), high_(repeat_16_bytes(planes[1].data())) {}

  /// Calls `use(step, pairs)`, with a vector of pairs for each of kVectors, for every step of a block.
  template <int kBlock, int kVectors, class Use>
  NYBBLE_INLINE void decode(const uint8_t* codes, int row, Use use) const {
    NYBBLE_UNROLLED(group, kBlock / kGroupCols) {
      Words words[kVectors];
      NYBBLE_UNROLLED(v, kVectors) {
        words[v] = load_nibbles(codes + group * kGroupBytes, row, v);
        if constexpr (kWide) words[v] = shuffle_bytes(words[v], repeat_16_bytes(kOrderForTwoPlanes));
      }
      NYBBLE_UNROLLED(nibble, 2) {
        NYBBLE_UNROLLED(odd, 2) {
          Words pairs[kVectors];
          NYBBLE_UNROLLED(v, kVectors) pairs[v] = from_bytes(words[v] >> 4 * nibble & 0x0F0F0F0F, odd);
          use(group * kGroupCols / 2 + nibble + 2 * odd, pairs);
        }
      }
    }
  }

  static constexpr int kGroupBytes = 4 * kStripRows;

 private:
  /// From the codes in each word's even or odd bytes. The compiler shares the look-ups between the two.
  [[nodiscard]] NYBBLE_INLINE Words from_bytes(Words codes, int odd) const {
    const Words low = shuffle_bytes(low_, codes);
    if constexpr (kWide) {
      const Words high = shuffle_bytes(high_, codes);
      return odd != 0 ? zip_high_bytes(low, high) : zip_low_bytes(low, high);
    } else {
      return odd != 0 ? extend_odd_bytes(low) : extend_even_bytes(low);
    }
  }

  Words low_;
  Words high_;
};

NYBBLE_INLINE inline const uint8_t* codes_at(const Chunk& chunk, int col) {
  return chunk.codes + col * (kStripRows / 2);
}

/// A 4-bit format's span is a power of two.
NYBBLE_INLINE inline const float* scales_at(const Chunk& chunk, int col) {
  return chunk.scales + (col >> __builtin_ctz(chunk.span)) * kStripRows;
}

NYBBLE_INLINE inline const Token* tokens_of(const Chunk& chunk) {
  return reinterpret_cast<const Token*>(chunk.x);
}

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

constexpr int kMaxStreamTokens = 4;

template <bool kWide, int kBlock, int kTokens>
void stream_chunk(const PairDecoder<kWide>& shared, const Chunk& shared_chunk) {
  const auto [decoder, chunk] = std::pair(shared, shared_chunk);  // copies, which no store can alias
  constexpr int kVectors = kTokens == 1 && !kWide ? 4 : 2;
  constexpr int kPassBytes = kBlock * kVectors * kLanes / 2;
  const uint8_t* ahead = chunk.codes + kPrefetchBytes;
  for (int block = 0; block < chunk.cols / kBlock; ++block) {
    const float* scales = scales_at(chunk, block * kBlock);
    _Pragma("GCC unroll 1") for (int row = 0; row < kStripRows; row += kVectors * kLanes) {
      prefetch(ahead, kPassBytes);
      ahead += kPassBytes;
      BlockSums<kBlock, kTokens, kVectors> sums{tokens_of(chunk), block};
      decoder.template decode<kBlock, kVectors>(codes_at(chunk, block * kBlock), row,
                                                [&](int step, const Words* w)
                                                    NYBBLE_INLINE { sums(step, w); });
      NYBBLE_UNROLLED(t, kTokens) {
        NYBBLE_UNROLLED(v, kVectors) {
          float* total = chunk.sums + t * kStripRows + row + v * kLanes;
          store(total, sums.added_to(load<Floats>(total), t, v, scales + row));
        }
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

template <bool kWide, int kBlock>
void panel_chunk(PairDecoder<kWide> decoder, Chunk chunk, const StripProduct& p) {
  constexpr int kPassBytes = kBlock * kPanelRows / 2;
  uint32_t* panel = p.workspace.panel;
  const uint8_t* ahead = codes_at(chunk, kChunkCols);
  for (int row = 0; row < kStripRows && p.first_row + row < p.w.encoded.rows; row += kPanelRows) {
    for (int col = 0; col < chunk.cols; col += kBlock, ahead += kPassBytes) {
      prefetch(ahead, kPassBytes);
      decoder.template decode<kBlock, kPanelVectors>(
          codes_at(chunk, col), row, [&](int step, const Words* w) NYBBLE_INLINE {
            NYBBLE_UNROLLED(v, kPanelVectors) store(panel + (col / 2 + step) * kPanelRows + v * kLanes, w[v]);
          });
    }
    int token = 0;
    for (; token + kMaxPanelTokens <= p.tokens; token += kMaxPanelTokens) {
      multiply_panel<kBlock, kMaxPanelTokens>(panel, chunk, token);
    }
    for (; token + 2 <= p.tokens; token += 2) multiply_panel<kBlock, 2>(panel, chunk, token);
    if (token < p.tokens) multiply_panel<kBlock, 1>(panel, chunk, token);
    chunk.scales += kPanelRows;
    chunk.sums += kPanelRows;
  }
}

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
        const Floats w = lookup(values, load_nibbles(group, 0, v) >> shift);
        totals[v] = multiply_add(w * load<Floats>(scales_at(chunk, col) + v * kLanes), value, totals[v]);
      }
    }
    NYBBLE_UNROLLED(v, kVectors) store(chunk.sums + v * kLanes, totals[v]);
  }
}

template <bool kWide, int kBlock>
void multiply_tiles(const IntegerBytes& integers, const StripProduct& p) {
  static constexpr auto kStreamKernels = []<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{stream_chunk<kWide, kBlock, kIndex + 1>...};
  }(std::make_integer_sequence<int, kMaxStreamTokens>());

  const PairDecoder<kWide> decoder(integers);
  for_each_tiled_chunk<4>(p, [&](const Chunk& chunk) {
    if (p.tokens <= kMaxStreamTokens) {
      kStreamKernels[p.tokens - 1](decoder, chunk);
    } else {
      panel_chunk<kWide, kBlock>(decoder, chunk, p);
    }
    add_leftovers(nibble_values(p.w.encoded.format), chunk, p.tokens);
  });
}

void multiply(const StripProduct& p) {
  visit_format(p.w.encoded.format, [&]<class F>(F) {
    if constexpr (F::kBits == 4) {
      multiply_tiles<F::kBlocking == Blocking::kFlat, block_cols(F::kFormat)>(kIntegerBytes<F::kFormat>, p);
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
