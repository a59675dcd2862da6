// bfloat16 activations times 4-bit weights, in 16-bit integers. Without a bfloat16 dot product this halves
// the work of decoding, and one instruction makes twice as many products as a float32 one.
//
// Activations  Integers times a power of two for each block (split.hpp). Those left over are multiplied in
//              float32, one by one. So nothing is rounded, and no token affects another.
// Weights      Integers times the format's unit. E2M1 and int4 are exact; for code books see `denominator`.
// Sums         A block's is exact in 32 bits. It is then scaled and added in float32.
//
// As in multiply.cpp, lanes are weight rows, a step is two columns, and many tokens share a decoded panel.

#include "cpu/kernels/digits.hpp"
#include "os/cpu.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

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

/// One token times a code book, whose integers are too large for bytes.
template <int kBlock>
void stream_pairs(PairDecoder<Nibbles::kCodeBook> decoder, Chunk chunk) {
  constexpr int kVectors = 2;
  constexpr int kPassBytes = kBlock * kVectors * kLanes / 2;
  const uint8_t* ahead = chunk.codes + kPrefetchBytes;
  for (int block = 0; block < chunk.cols / kBlock; ++block) {
    const float* scales = scales_at(chunk, block * kBlock);
    _Pragma("GCC unroll 1") for (int row = 0; row < kStripRows; row += kVectors * kLanes) {
      prefetch(ahead, kPassBytes);
      ahead += kPassBytes;
      BlockSums<kBlock, 1, kVectors> sums{tokens_of(chunk), block};
      decoder.decode<kBlock, kVectors>(chunk, block * kBlock, row,
                                       [&](int step, const Words* w) NYBBLE_INLINE { sums(step, w); });
      NYBBLE_UNROLLED(v, kVectors) {
        float* total = chunk.sums + row + v * kLanes;
        store(total, sums.added_to(load<Floats>(total), 0, v, scales + row));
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

template <Nibbles kNibbles, int kBlock>
void multiply_tiles(const IntegerBytes& integers, const StripProduct& p) {
  const PairDecoder<kNibbles> decoder(integers);
  for_each_tiled_chunk<4>(p, [&](const Chunk& chunk) {
    if (p.peers > 1) {
      panel_chunk<kNibbles, kBlock>(decoder, chunk, p);
    } else if constexpr (kNibbles == Nibbles::kCodeBook) {
      stream_pairs<kBlock>(decoder, chunk);
    } else {
      stream_digits<kNibbles, kBlock>(chunk);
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

/// Among several tokens, those that are better off in float32 make the weights be decoded twice. Only many
/// tokens make up for that, and only where integer additions have ports of their own, as on AMD's cores.
bool takes(const uint16_t* x, const QuantizedView& w, int peers, bool at_any_cost) {
  constexpr int kLeastPanelTokens = 64;
  // A panel's leftover costs as much as six columns in float32.
  constexpr int kPanelLeftoverPercent = 3;
  if (at_any_cost) return true;
  if (peers == 1) return splitting_pays(x, w, kLoneLeftoverPercent);
  return peers >= kLeastPanelTokens && os::is_amd_processor() && splitting_pays(x, w, kPanelLeftoverPercent);
}

void split_token(const uint16_t* x, int cols, Format format, int peers, void* to) {
  split(x, cols, format, peers == 1 && fixed_point_of(format).nibbles != Nibbles::kCodeBook, to);
}

}  // namespace

extern const Multiplier kFixedPointMultiplier = {.name = "fixed_point",
                                                 .operand = DType::kBFloat16,
                                                 .multiply = multiply,
                                                 .takes = takes,
                                                 .split = split_token,
                                                 .split_bytes = sizeof(Token)};

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
