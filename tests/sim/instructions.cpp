// NVIDIA's matrix instructions, and asynchronous copies of chunks.

#include <algorithm>

#include "gpu/hopper/wgmma.hpp"
#include "gpu/primitives.hpp"

namespace nybble::sim {
namespace {

using gpu::Chunk;

const uint8_t* shared_chunk(int64_t address) {
  return checked_shared(*current->block, address, sizeof(Chunk));
}

/// The 16 x 16 left operand of mma and of wgmma, whose layouts agree.
class LeftOperand {
 public:
  template <class WordsOfLane>
  LeftOperand(DType dtype, WordsOfLane words_of) : values_(values_of(dtype)) {
    for (int lane = 0; lane < 32; ++lane) {
      const uint32_t* words = words_of(lane);
      for (int i = 0; i < 8; ++i) {
        by_k_[lane % 4 * 2 + i / 4 * 8 + i % 2][lane / 4 + i / 2 % 2 * 8] =
            values_[words[i / 2] >> i % 2 * 16 & 0xFFFF];
      }
    }
  }

  /// Adds its product with one column of the right operand to the sums of the lanes that hold that column.
  template <class SumsOfLane>
  void multiply(const std::array<uint16_t, 16>& b, int col, SumsOfLane sums_of) const {
    std::array<float, 16> products{};
    for (int k = 0; k < 16; ++k) {
      for (int row = 0; row < 16; ++row) products[row] += by_k_[k][row] * values_[b[k]];
    }
    for (int row = 0; row < 16; ++row) {
      sums_of(row % 8 * 4 + col % 8 / 2)[col / 8 * 4 + row / 8 * 2 + col % 2] += products[row];
    }
  }

 private:
  const float* values_;
  std::array<std::array<float, 16>, 16> by_k_;
};

/// Of wgmma's transposed right operand: for each 64 columns, 64 swizzled rows of K.
std::array<uint16_t, 16> transposed_column(uint32_t start, int col) {
  std::array<uint16_t, 16> column;
  for (int k = 0; k < 16; ++k) {
    const uint32_t address = start + (col / 64 * 64 + k) * 128 + col % 64 / 8 * 16;
    column[k] = gpu::at<uint16_t>(shared_chunk(swizzled(address)), col % 8 * 2);
  }
  return column;
}

}  // namespace

std::array<uint16_t, 16> swizzled_column(uint32_t start, int col) {
  std::array<uint16_t, 16> column;
  for (size_t half = 0; half < 2; ++half) {
    const auto address = static_cast<uint32_t>(start + col * 128 + half * 16);
    std::memcpy(&column[half * 8], shared_chunk(swizzled(address)), sizeof(Chunk));
  }
  return column;
}

void copy_async(void* to, const void* from) {
  if (from != nullptr) check_global(from, sizeof(Chunk));
  std::fill_n(checked_shared(*current->block, gpu::shared_address(to), sizeof(Chunk)), sizeof(Chunk),
              kPoison);
  current->copies.add({to, from});
  if (gpu::copies_are_async()) return;
  current->copies.commit();
  wait_for_copies(0);
}

void wait_for_copies(int pending) {
  for (const ChunkCopy& copy : current->copies.take(pending)) {
    gpu::at<Chunk>(copy.to) = copy.from != nullptr ? gpu::at<Chunk>(copy.from) : Chunk{};
  }
}

Chunk load_matrices(const void* row, bool transposed) {
  struct Operands {
    const uint8_t* row;
    bool transposed;
    Chunk result;
  } mine{shared_chunk(gpu::shared_address(row)), transposed};
  together(&mine, [](Lanes lanes) {
    for (int lane = 0; lane < 32; ++lane) {
      auto& receiver = of<Operands>(lanes, lane);
      for (int i = 0; i < 8; ++i) {
        int from_row = lane / 4;
        int from_col = lane % 4 * 2 + i % 2;
        if (receiver.transposed) std::swap(from_row, from_col);
        std::memcpy(&gpu::at<uint8_t>(&receiver.result, i * 2),
                    of<Operands>(lanes, i / 2 * 8 + from_row).row + from_col * 2, 2);
      }
    }
  });
  return mine.result;
}

void mma_16x8x16(float* d, const Chunk& a, uint32_t b0, uint32_t b1, DType dtype) {
  struct Operands {
    float* d;
    const uint32_t* a;
    std::array<uint32_t, 2> b;
    DType dtype;
  } mine{d, a.word, {b0, b1}, dtype};
  together(&mine, [](Lanes lanes) {
    const LeftOperand left(of<Operands>(lanes, 0).dtype,
                           [&](int lane) { return of<Operands>(lanes, lane).a; });
    for (int col = 0; col < 8; ++col) {
      std::array<uint32_t, 8> pairs;
      for (int i = 0; i < 8; ++i) pairs[i] = of<Operands>(lanes, col * 4 + i % 4).b[i / 4];
      left.multiply(std::bit_cast<std::array<uint16_t, 16>>(pairs), col,
                    [&](int lane) { return of<Operands>(lanes, lane).d; });
    }
  });
}

// A wgmma reads shared memory and writes its sums only now, as late as the hardware may.
void wait_for_wgmmas(int pending) {
  using Operands = std::span<const Wgmma>;
  Operands mine = current->wgmmas.take(pending);
  together(&mine, [](Lanes lanes) {
    for (size_t i = 0; i < of<Operands>(lanes, 0).size(); ++i) {
      const Wgmma& first = of<Operands>(lanes, 0)[i];
      if (first.dtype == DType::kInt8 || first.dtype == DType::kFloat8E4M3) {
        run_byte_wgmma([&](int lane) -> const Wgmma& { return of<Operands>(lanes, lane)[i]; });
        continue;
      }
      const LeftOperand left(first.dtype, [&](int lane) { return of<Operands>(lanes, lane)[i].a.data(); });
      for (int lane = 0; lane < gpu::kWaveSize && !first.adds; ++lane)
        std::fill_n(static_cast<float*>(of<Operands>(lanes, lane)[i].sums), first.tokens / 2, 0.0F);
      for (int col = 0; col < first.tokens; ++col) {
        left.multiply((first.is_transposed ? transposed_column : swizzled_column)(first.b_address, col), col,
                      [&](int lane) { return static_cast<float*>(of<Operands>(lanes, lane)[i].sums); });
      }
    }
  });
}

}  // namespace nybble::sim
