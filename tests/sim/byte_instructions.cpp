// NVIDIA's matrix instructions on bytes.

#include <algorithm>
#include <cmath>

#include "gpu/hopper/wgmma.hpp"
#include "gpu/primitives.hpp"

namespace nybble::sim {
namespace {

constexpr int kDepth = 32;
using Bytes = std::array<uint8_t, kDepth>;

/// Hopper's and Ada's sum of E4M3 products: every term is cut off 13 bits below the largest one's first.
float coarse_sum(float sum, const Bytes& a, const Bytes& b) {
  static const auto values = [] {
    std::array<float, 256> table;
    for (uint32_t code = 0; code < table.size(); ++code) table[code] = E4M3::decode(code);
    return table;
  }();
  std::array<float, kDepth + 1> terms{sum};
  for (int k = 0; k < kDepth; ++k) terms[k + 1] = values[a[k]] * values[b[k]];
  uint32_t most = 0;
  for (const float term : terms) most = greater(most, magnitude_bits(term));
  if (most == 0 || most >= kInfinityBits) return most == 0 ? 0 : kNan;
  const float last_place = float_of(most & kInfinityBits) * 0x1p-13F;
  int total = 0;
  for (const float term : terms) total += static_cast<int>(term / last_place);
  return static_cast<float>(total) * last_place;
}

/// The 16 x 32 left operand of mma and of wgmma, whose layouts agree.
class LeftOperand {
 public:
  template <class WordsOfLane>
  explicit LeftOperand(WordsOfLane words_of) {
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i)
        std::memcpy(&rows_[lane / 4 + i % 2 * 8][lane % 4 * 4 + i / 2 * 16], &words_of(lane)[i], 4);
    }
  }

  /// Its product with one column of the right operand, into the sums of the lanes that hold that column.
  template <class SumsOfLane>
  void multiply(const Bytes& b, int col, DType dtype, bool adds, SumsOfLane sums_of) const {
    for (int row = 0; row < 16; ++row) {
      void* sums = sums_of(row % 8 * 4 + col % 8 / 2);
      const int index = col / 8 * 4 + row / 8 * 2 + col % 2;
      if (dtype == DType::kInt8) {
        int& sum = static_cast<int*>(sums)[index];
        if (!adds) sum = 0;
        for (int k = 0; k < kDepth; ++k)
          sum += static_cast<int8_t>(rows_[row][k]) * static_cast<int8_t>(b[k]);
      } else {
        float& sum = static_cast<float*>(sums)[index];
        sum = coarse_sum(adds ? sum : 0, rows_[row], b);
      }
    }
  }

 private:
  std::array<Bytes, 16> rows_;
};

}  // namespace

void mma_16x8x32(void* d, const gpu::Chunk& a, uint32_t b0, uint32_t b1, DType dtype) {
  struct Operands {
    void* d;
    const uint32_t* a;
    std::array<uint32_t, 2> b;
    DType dtype;
  } mine{d, a.word, {b0, b1}, dtype};
  together(&mine, [](Lanes lanes) {
    const LeftOperand left([&](int lane) { return of<Operands>(lanes, lane).a; });
    for (int col = 0; col < 8; ++col) {
      std::array<uint32_t, 8> words;
      for (int i = 0; i < 8; ++i) words[i] = of<Operands>(lanes, col * 4 + i % 4).b[i / 4];
      left.multiply(std::bit_cast<Bytes>(words), col, of<Operands>(lanes, 0).dtype, true,
                    [&](int lane) { return of<Operands>(lanes, lane).d; });
    }
  });
}

void run_byte_wgmma(const std::function<const Wgmma&(int lane)>& of_lane) {
  const Wgmma& first = of_lane(0);
  const LeftOperand left([&](int lane) { return of_lane(lane).a.data(); });
  for (int col = 0; col < first.tokens; ++col) {
    left.multiply(std::bit_cast<Bytes>(swizzled_column(first.b_address, col)), col, first.dtype, first.adds,
                  [&](int lane) { return of_lane(lane).sums; });
  }
}

}  // namespace nybble::sim
