#include "sim/amd/instructions.hpp"

#include <cmath>
#include <cstring>

namespace nybble::sim {
namespace {

constexpr int kLines = 16;

struct Operands {
  const MatrixInstruction* instruction;
  DType dtype;
  float* d;
  const void* a;
  const void* b;
};

using ByK = std::array<std::array<float, kLines>, kLines>;

float flushed(float x, float least_normal) { return std::abs(x) < least_normal ? 0 : x; }

ByK gather(Lanes lanes, const void* Operands::* side, float least_normal) {
  const Operands& first = of<Operands>(lanes, 0);
  const MatrixInstruction& instruction = *first.instruction;
  const float* values = values_of(first.dtype);
  const int distinct_lanes = kLines * instruction.depth / instruction.elements;
  ByK by_k;
  for (int lane = 0; lane < instruction.lanes; ++lane) {
    const void* data = of<Operands>(lanes, lane).*side;
    if (lane >= distinct_lanes && std::memcmp(data, of<Operands>(lanes, lane - distinct_lanes).*side,
                                              instruction.elements * size_t{2}) != 0) {
      fault("the halves of a wave give WMMA different operands");
    }
    for (int i = 0; i < instruction.elements; ++i) {
      by_k[instruction.k_of(lane, i)][lane % kLines] =
          first.dtype == DType::kFloat32
              ? *static_cast<const float*>(data)
              : flushed(values[static_cast<const uint32_t*>(data)[i / 2] >> i % 2 * 16 & 0xFFFF],
                        least_normal);
    }
  }
  return by_k;
}

void finish(Lanes lanes) {
  const Operands& first = of<Operands>(lanes, 0);
  const MatrixInstruction& instruction = *first.instruction;
  if (std::ssize(lanes) != instruction.lanes) fault("a matrix instruction for another wave size");
  const bool flushes = first.dtype != DType::kFloat32 && gpu::gpus()[0].architecture == "gfx90a";
  const float least_sum = flushes ? 0x1p-126F : 0;
  const float least_input = flushes && first.dtype == DType::kFloat16 ? 0x1p-14F : least_sum;
  const ByK a = gather(lanes, &Operands::a, least_input);
  const ByK b = gather(lanes, &Operands::b, least_input);
  float products[kLines][kLines] = {};
  for (int k = 0; k < instruction.depth; ++k) {
    for (int row = 0; row < kLines; ++row) {
      for (int col = 0; col < kLines; ++col) products[row][col] += a[k][row] * b[k][col];
    }
  }
  for (int lane = 0; lane < instruction.lanes; ++lane) {
    float* d = of<Operands>(lanes, lane).d;
    for (int i = 0; i < kLines * kLines / instruction.lanes; ++i)
      d[i] = flushed(d[i] + products[instruction.row_of(lane, i)][lane % kLines], least_sum);
  }
}

int four_in_a_row(int lane, int i) { return lane / 16 * 4 + i; }

}  // namespace

const MatrixInstruction kMfma16x16x4{64, 4, 1, [](int lane, int) { return lane / 16; }, four_in_a_row};
const MatrixInstruction kMfma16x16x16{64, 16, 4, four_in_a_row, four_in_a_row};
const MatrixInstruction kWmmaGfx11{32, 16, 16, [](int, int i) { return i; },
                                   [](int lane, int i) { return 2 * i + lane / 16; }};
const MatrixInstruction kWmmaGfx12{32, 16, 8,
                                   [](int lane, int i) { return i / 4 * 8 + four_in_a_row(lane, i % 4); },
                                   [](int lane, int i) { return lane / 16 * 8 + i; }};

void multiply(const MatrixInstruction& instruction, DType dtype, float* d, const void* a, const void* b) {
  Operands mine{&instruction, dtype, d, a, b};
  together(&mine, finish);
}

}  // namespace nybble::sim
