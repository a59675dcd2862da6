#include "sim/tcgen05.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/fail.hpp"
#include "formats/elements.hpp"
#include "sim/rounding.hpp"
#include "sim/tensor_memory.hpp"

namespace nybble::sim {
namespace {

constexpr int kWarpSize = 32;
constexpr int kLanes = TensorMemory::kLanes;
constexpr int kChunkBytes = sizeof(TensorMemory::SharedChunk);

[[noreturn]] void refuse(std::string_view what) { fault(text("{} is not modelled", what)); }

int bits_of(uint64_t word, int first, int count) {
  return static_cast<int>(word >> first & ((1U << count) - 1));
}
int lane_of(uint32_t address) { return bits_of(address, 16, 16); }
int column_of(uint32_t address) { return bits_of(address, 0, 16); }

/// Drops `prefix` from `name`, if it is there.
bool take(std::string_view& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return false;
  name.remove_prefix(prefix.size());
  return true;
}

/// A K-major matrix in shared memory.
class SharedOperand {
 public:
  SharedOperand(uint64_t descriptor, int row_bytes)
      : start_(bits_of(descriptor, 0, 14) * 16),
        leading_(bits_of(descriptor, 16, 14) * 16),
        stride_(bits_of(descriptor, 32, 14) * 16) {
    constexpr uint64_t kReserved = 0x1FE0'0000'C000'C000;
    const int mode = bits_of(descriptor, 61, 3);
    if ((descriptor & kReserved) != 0 || bits_of(descriptor, 46, 3) != 1 || (mode > 1 && mode % 2 == 1))
      fault(text("{:#018x} is no shared-memory descriptor", descriptor));
    if (mode == 1 || bits_of(descriptor, 49, 4) != 0)
      refuse("a base offset, a leading address or 32-byte atoms");
    if (mode == 0) return;
    width_ = 256 >> mode / 2;
    if (start_ % (8 * width_) + row_bytes > width_ || stride_ % (8 * width_) != 0)
      fault(text("misaligned access: a tile at shared address {} under the {}-byte swizzle", start_, width_));
  }

  [[nodiscard]] TensorMemory::SharedChunk read(int row, int chunk) const {
    const int along_k = chunk * (width_ == kChunkBytes ? leading_ : kChunkBytes);
    const int address = start_ + row / 8 * stride_ + row % 8 * width_ + along_k;
    return TensorMemory::get().read_shared(address ^ address / 128 * kChunkBytes % width_);
  }

 private:
  int start_;
  int leading_;
  int stride_;
  int width_ = kChunkBytes;
};

/// What an mma's name and instruction descriptor ask for.
struct Multiply {
  int m;
  int n;
  int k;
  int block;  ///< All of k, if there are no scales.
  float (*element)(uint32_t);
  float (*scale)(uint32_t);
  std::array<int, 2> scale_bytes;
  bool negates;
};

float unsigned_e4m3(uint32_t code) { return code < 0x80 ? E4M3::decode(code) : kNan; }

Multiply decode(std::string_view name, uint32_t descriptor) {
  const auto field = [&](int first, int count) { return bits_of(descriptor, first, count); };
  const auto require = [&](bool is_legal) {
    if (!is_legal) fault(text("{:#010x} is no instruction descriptor for {}", descriptor, name));
  };
  Multiply mma{.m = field(24, 5) * 16, .n = field(17, 6) * 8, .negates = field(13, 1) != field(14, 1)};
  std::string_view kind = name;
  if (!take(kind, "tcgen05.mma.cta_group::1.kind::")) refuse(name);
  if (kind == "f16") {
    require(field(7, 3) < 2 && field(10, 3) == field(7, 3) && (mma.m == 64 || mma.m == 128));
    require(field(3, 1) == 0 && field(5, 2) == 0 && field(23, 1) == 0 && field(29, 3) == 0);
    if (field(4, 2) != 1 || field(15, 2) != 0) refuse("an mma with 16-bit sums or a transposed operand");
    mma.k = mma.block = 16;
    mma.element = field(7, 3) == 0 ? Float16::decode : BFloat16::decode;
  } else {
    if (kind == "mxf4nvf4.block_scale.block16") {
      mma.block = 16;
    } else if (kind == "mxf4nvf4.block_scale.block32" || kind == "mxf4.block_scale.block32") {
      mma.block = 32;
    } else {
      refuse(name);
    }
    mma.k = 64;
    mma.element = E2M1::decode;
    mma.scale = field(23, 1) == 1 ? E8M0::decode : unsigned_e4m3;
    mma.scale_bytes = {field(29, 2), field(4, 2)};
    require(field(7, 3) == 1 && field(10, 3) == 1 && mma.m == 128 && (mma.block == 16 || field(23, 1) == 1));
    require(field(0, 2) == 0 && field(3, 1) == 0 && field(6, 1) == 0 && field(15, 2) == 0 &&
            field(31, 1) == 0);
    for (const int byte : mma.scale_bytes) require(byte % (mma.k / mma.block) == 0);
  }
  require(mma.n >= 8 && mma.n <= 256);
  if (field(2, 1) != 0) refuse("a sparse mma");
  return mma;
}

/// As [k][row].
std::vector<float> read_elements(const Multiply& mma, uint64_t descriptor, int rows) {
  const SharedOperand operand(descriptor, 2 * kChunkBytes);
  const int element_bits = 2 * kChunkBytes * 8 / mma.k;
  std::vector<float> values(static_cast<size_t>(mma.k) * rows);
  for (int row = 0; row < rows; ++row) {
    const auto words =
        std::bit_cast<std::array<uint32_t, 8>>(std::array{operand.read(row, 0), operand.read(row, 1)});
    for (int k = 0; k < mma.k; ++k) {
      values[k * rows + row] =
          mma.element(bits_of(words[k * element_bits / 32], k * element_bits % 32, element_bits));
    }
  }
  return values;
}

/// As [block][row]. Side 0 is A.
std::vector<float> read_scales(const Multiply& mma, const MmaOperands& operands, int side, int rows) {
  std::vector<float> scales(static_cast<size_t>(mma.k / mma.block) * rows, 1);
  if (mma.scale == nullptr) return scales;
  const auto address = static_cast<uint32_t>(operands.extra[side]);
  const int byte = mma.scale_bytes[side];
  // The top two bits may repeat the byte that the descriptor names.
  if (lane_of(address) != 0 && lane_of(address) != byte << 14)
    fault(text("{:#x} is no address of scales", address));
  if (column_of(address) % (side == 0 ? 4 : 2) != 0)
    fault(text("misaligned access: scales from column {}", column_of(address)));
  TensorMemory& memory = TensorMemory::get();
  memory.begin(Work::kMma, {0, kLanes, column_of(address), ceil_div(rows, kWarpSize)}, false);
  for (int row = 0; row < rows; ++row) {
    const int column = column_of(address) + row / kWarpSize;
    const uint32_t word = memory.cell(row % kWarpSize, column);
    for (int lane = row % kWarpSize; lane < kLanes; lane += kWarpSize) {
      if (memory.cell(lane, column) != word) fault("the four quarters of the lanes hold different scales");
    }
    for (int block = 0; block < mma.k / mma.block; ++block)
      scales[block * rows + row] = mma.scale(bits_of(word, (byte + block) * 8, 8));
  }
  return scales;
}

void copy_to_every_quarter(uint32_t to, uint64_t from) {
  const SharedOperand source(from, kChunkBytes);
  if (column_of(to) % 4 != 0) fault(text("misaligned access: cp to column {}", column_of(to)));
  TensorMemory& memory = TensorMemory::get();
  memory.begin(Work::kCp, {lane_of(to), kLanes, column_of(to), 4}, true);
  for (int row = 0; row < kWarpSize; ++row) {
    const TensorMemory::SharedChunk chunk = source.read(row, 0);
    for (int lane = row; lane < kLanes; lane += kWarpSize)
      std::memcpy(&memory.cell(lane, column_of(to)), chunk.data(), kChunkBytes);
  }
}

void commit(uint32_t barrier, uint64_t ranks) {
  cluster.late.emplace_back([=, finish = TensorMemory::get().commit()] {
    finish();
    for (int rank = 0; ranks >> rank != 0; ++rank) {
      if (bits_of(ranks, rank, 1) == 1) arrive_on(barrier, rank);
    }
  });
}

/// One lane's part in an instruction that is `.sync.aligned`.
struct Share {
  std::string_view name;
  uint32_t address;
  uint64_t operand;
  std::span<uint32_t> registers;
  void (*run)(std::span<void* const> lanes);
};

const Share& share_of(std::span<void* const> lanes, int lane) { return *static_cast<Share*>(lanes[lane]); }

void as_a_warp(Share mine) {
  together(&mine, [](std::span<void* const> lanes) {
    if (lanes.size() != kWarpSize) fault("tcgen05 needs whole warps of 32");
    const Share& first = share_of(lanes, 0);
    for (int lane = 1; lane < kWarpSize; ++lane) {
      const Share& other = share_of(lanes, lane);
      if (other.name != first.name || other.address != first.address || other.operand != first.operand)
        fault(text("a warp's lanes differ in their operands to {}", first.name));
    }
    first.run(lanes);
  });
}

void manage_memory(std::span<void* const> lanes) {
  const auto& [name, address, operand, registers, run] = share_of(lanes, 0);
  TensorMemory& memory = TensorMemory::get();
  if (name == "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32") {
    if (address % 4 != 0) fault("misaligned access by alloc");
    const uint32_t allocated = memory.allocate(static_cast<int>(operand));
    std::memcpy(checked_shared(*current->block, address & ~15U, address % 16 + 4) + address % 16, &allocated,
                4);
  } else if (name == "tcgen05.dealloc.cta_group::1.sync.aligned.b32") {
    memory.deallocate(address, static_cast<int>(operand));
  } else if (name == "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned") {
    memory.relinquish();
  } else if (name == "tcgen05.wait::ld.sync.aligned") {
    memory.wait(Work::kLd);
  } else if (name == "tcgen05.wait::st.sync.aligned") {
    memory.wait(Work::kSt);
  } else {
    refuse(name);
  }
}

/// Both shapes that are modelled give a register to each cell of a rectangle.
void transfer(std::span<void* const> lanes) {
  const Share& first = share_of(lanes, 0);
  std::string_view rest = first.name;
  const bool loads = take(rest, "tcgen05.ld.sync.aligned.");
  if (!loads) take(rest, "tcgen05.st.sync.aligned.");
  const int count = static_cast<int>(first.registers.size());
  const bool by_rows = rest == text("32x32b.x{}.b32", count);
  if (!by_rows && rest != text("16x256b.x{}.b32", count / 4)) refuse(first.name);

  const Region region{lane_of(first.address), by_rows ? 32 : 16, column_of(first.address),
                      by_rows ? count : 2 * count};
  const int quarter = static_cast<int>(current->index / kWarpSize % 4);
  if (region.first_lane / kWarpSize != quarter || region.first_lane % region.lanes != 0)
    fault(text("{} lanes from lane {} are outside the warp's quarter, or misaligned in it", region.lanes,
               region.first_lane));
  TensorMemory& memory = TensorMemory::get();
  memory.begin(loads ? Work::kLd : Work::kSt, region, !loads);
  for (int row = 0; row < region.lanes; ++row) {
    for (int col = 0; col < region.columns; ++col) {
      // 16x256b is the layout of mma.sync's sums.
      uint32_t& held =
          by_rows ? share_of(lanes, row).registers[col]
                  : share_of(lanes, row % 8 * 4 + col % 8 / 2).registers[col / 8 * 4 + row / 8 * 2 + col % 2];
      uint32_t& cell = memory.cell(region.first_lane + row, region.first_column + col);
      loads ? held = cell : cell = held;
    }
  }
}

}  // namespace

void execute(std::string_view name, uint32_t address, uint64_t operand) {
  if (name == "tcgen05.fence::before_thread_sync") {
    TensorMemory::get().fence_before_sync();
  } else if (name == "tcgen05.fence::after_thread_sync") {
    TensorMemory::get().fence_after_sync();
  } else if (name == "fence.proxy.async.shared::cta") {
    // Stores leave no trace of their thread, so any thread's fence shows them all.
    std::copy_n(current->block->shared, cluster.grid.shared_bytes, current->block->asynchronous_view());
  } else if (name == "tcgen05.cp.cta_group::1.32x128b.warpx4") {
    copy_to_every_quarter(address, operand);
  } else if (name == "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64") {
    commit(address, 1U << current->block->rank);
  } else if (name ==
             "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64") {
    commit(address, operand);
  } else if (name.find(".sync.aligned") != std::string_view::npos) {
    as_a_warp({name, address, operand, {}, manage_memory});
  } else {
    refuse(name);
  }
}

void execute_transfer(std::string_view name, std::span<uint32_t> registers, uint32_t address, int split) {
  as_a_warp({name, address, static_cast<uint64_t>(split), registers, transfer});
}

void execute_mma(std::string_view name, const MmaOperands& operands) {
  const Multiply mma = decode(name, operands.descriptor);
  if (operands.a_is_address || operands.scales_d || operands.extra.size() != (mma.scale == nullptr ? 0 : 2))
    refuse("an mma with A in tensor memory, a mask or a scaled D");
  if (mma.m == 64 && lane_of(operands.d) == 16) refuse("an mma into the upper half of each quarter");
  const std::vector<float> a = read_elements(mma, operands.a, mma.m);
  const std::vector<float> b = read_elements(mma, operands.b, mma.n);
  const std::vector<float> a_scales = read_scales(mma, operands, 0, mma.m);
  const std::vector<float> b_scales = read_scales(mma, operands, 1, mma.n);
  TensorMemory& memory = TensorMemory::get();
  memory.begin(Work::kMma, {lane_of(operands.d), kLanes, column_of(operands.d), mma.n}, true);

  const int rows_in_quarter = mma.m / 4;
  for (int row = 0; row < mma.m; ++row) {
    uint32_t* cells =
        &memory.cell(row / rows_in_quarter * kWarpSize + row % rows_in_quarter, column_of(operands.d));
    std::array<double, 256> sums;
    for (int col = 0; col < mma.n; ++col)
      sums[col] = operands.accumulate ? std::bit_cast<float>(cells[col]) : 0;
    for (int block = 0; block < mma.k / mma.block; ++block) {
      std::array<float, 256> products;
      std::fill_n(products.begin(), mma.n, 0.0F);
      for (int k = block * mma.block; k < (block + 1) * mma.block; ++k) {
        const float left = a[k * mma.m + row];
        for (int col = 0; col < mma.n; ++col) products[col] += left * b[k * mma.n + col];
      }
      const double scale = (mma.negates ? -1.0 : 1.0) * a_scales[block * mma.m + row];
      for (int col = 0; col < mma.n; ++col)
        sums[col] += scale * b_scales[block * mma.n + col] * products[col];
    }
    std::transform(sums.begin(), sums.begin() + mma.n, cells,
                   [](double sum) { return std::bit_cast<uint32_t>(truncated(sum)); });
  }
}

}  // namespace nybble::sim
