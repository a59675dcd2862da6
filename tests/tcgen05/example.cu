#include <cuda/ptx>
#include <nybble/device/tcgen05.hpp>

namespace tc = nybble::experimental::tcgen05;

constexpr int kRows = 128, kK = 256, kRowBytes = kK / 2, kBlocks = kK / 16;
constexpr tc::Mma kNvfp4{.kind = tc::Kind::kMxf4Nvf4,
                         .m = kRows,
                         .n = kRows,
                         .a = tc::Type::kE2M1,
                         .scale = tc::Type::kUe4M3,
                         .block = 16};
using Tile = tc::KMajorTile<kRows, kRowBytes>;
using ScaleTile = tc::ScaleTile<kNvfp4, kRows, kK>;

struct Shared {
  alignas(Tile::kAlignment) uint8_t codes[2][Tile::kBytes];
  uint8_t scales[2][ScaleTile::kBytes];
  uint64_t done;
  tc::TensorAddress slot;
};

// d[128, 128] = a[128, 256] * b[128, 256]^T. Codes and scales are row-major, a's and then b's.
// Launch it as multiply<<<1, 128, sizeof(Shared)>>>.
__global__ void multiply(const uint8_t* codes, const uint8_t* scales, float* d) {
  extern __shared__ Shared storage[];
  Shared& shared = storage[0];
  const int row = threadIdx.x;

  for (int side = 0; side < 2; ++side) {
    for (int i = 0; i < kRowBytes; ++i)
      shared.codes[side][Tile::offset(row, i)] = codes[(side * kRows + row) * kRowBytes + i];
    for (int i = 0; i < kBlocks; ++i)
      shared.scales[side][ScaleTile::offset(row, i)] = scales[(side * kRows + row) * kBlocks + i];
  }
  if (row == 0) cuda::ptx::mbarrier_init(&shared.done, 1);
  tc::fence_shared_stores();

  // Also the barrier after those stores.
  const tc::Allocation<tc::allocation_for(kRows + 2 * ScaleTile::kColumns)> memory(&shared.slot);
  if (row == 0) {
    const tc::TensorAddress a_scales = memory.address().plus_columns(kRows);
    const tc::TensorAddress b_scales = a_scales.plus_columns(ScaleTile::kColumns);
    tc::cp(ScaleTile(), a_scales, tc::shared_address(shared.scales[0]));
    tc::cp(ScaleTile(), b_scales, tc::shared_address(shared.scales[1]));
    for (int step = 0; step < Tile::kSteps; ++step) {
      tc::mma<kNvfp4>(memory.address(), Tile::descriptor(tc::shared_address(shared.codes[0]), step),
                      Tile::descriptor(tc::shared_address(shared.codes[1]), step),
                      ScaleTile::scales(a_scales, step), ScaleTile::scales(b_scales, step), step > 0);
    }
    tc::commit(&shared.done);
  }
  while (!cuda::ptx::mbarrier_try_wait_parity(&shared.done, 0)) continue;
  __syncwarp();
  tc::fence_after_thread_sync();

  for (int col = 0; col < kRows; col += 32) {
    float sums[32];
    tc::ld(sums, memory.warp_address().plus_columns(col));
    tc::wait_ld();
    for (int i = 0; i < 32; ++i) d[row * kRows + col + i] = sums[i];
  }
}
