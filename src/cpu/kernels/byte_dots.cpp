// bfloat16 activations times E2M1 or int4, a token at a time, on a dot product of bytes.
// fixed_point.cpp says how that is exact.

#include "cpu/kernels/digits.hpp"

NYBBLE_BEGIN_ISA
namespace nybble::cpu::NYBBLE_ISA {
namespace {

template <Nibbles kNibbles, int kBlock>
void multiply_tiles(const StripProduct& p) {
  for_each_tiled_chunk<4>(p, [&](Chunk chunk) {
    for (int token = 0; token < p.tokens; ++token, chunk.x += sizeof(Token), chunk.sums += kStripRows) {
      stream_digits<kNibbles, kBlock>(chunk);
      add_leftovers<kNibbles>(nibble_values_of(p.w.quantized.format), chunk, 1);
    }
  });
}

void multiply(const StripProduct& p) {
  visit_format(p.w.quantized.format, [&]<class F>(F) {
    constexpr FixedPoint kWeights = fixed_point<F>();
    if constexpr (kWeights.nibbles != Nibbles::kCodeBook)
      multiply_tiles<kWeights.nibbles, kWeights.block_cols>(p);
  });
}

/// A further token takes fewer instructions in float32, which decodes the weights only once.
bool takes(const uint16_t* x, const QuantizedView& w, int peers, bool at_any_cost) {
  if (fixed_point_of(w.format).nibbles == Nibbles::kCodeBook) return false;
  return at_any_cost || (peers == 1 && splitting_pays(x, w, kLoneLeftoverPercent));
}

void split_token(const uint16_t* x, int cols, Format format, int /*peers*/, void* to) {
  split(x, cols, format, true, to);
}

}  // namespace

extern const Multiplier kMultiplier = {.name = "fixed_point",
                                       .operand = DType::kBFloat16,
                                       .multiply = multiply,
                                       .takes = takes,
                                       .split = split_token,
                                       .split_bytes = sizeof(Token)};

}  // namespace nybble::cpu::NYBBLE_ISA
NYBBLE_END_ISA
