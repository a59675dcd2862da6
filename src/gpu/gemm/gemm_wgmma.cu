// gemm on wgmma, which reads the right operand from its stage in either layout.
//
// Tile     128 left lines x kRight right lines x 64 of K. Blocks loop over tiles.
// Roles    One lane copies boxes into a ring of stages, and runs ahead into the next tile. Each of eight
// warps
//          reads a strip of 16 left lines into registers, widens it if it has 8 bits, and multiplies.
// Layout   A stage holds the left operand as stage.hpp describes, and then the right one.
// Keeps    A stage is released only after the last wgmma that reads it has finished.

#include "gpu/gemm/block.hpp"
#include "gpu/hopper/async.hpp"
#include "gpu/hopper/ring.hpp"
#include "gpu/hopper/wgmma.hpp"

namespace nybble::gpu {
namespace {

constexpr int kLeft = 128;
constexpr int kDepth = 64;
constexpr int kMostStages = 12;

/// One operand's part of a stage, as the copy engine sees it. Across lines, it is panels of 128 bytes.
template <int kElementBytes, int kLines, bool kAlongK>
struct Boxes {
  static constexpr int kBytes = kLines * kDepth * kElementBytes;
  static constexpr int kPanelLines = kAlongK ? kLines : 128 / kElementBytes;

  static CUtensorMap map_of(const Operand& operand, int64_t depth) {
    const Rows rows{const_cast<void*>(operand.data), operand.dtype, operand.stride};
    return kAlongK ? swizzled_tensor_map(rows, operand.lines, depth, kLines, kDepth * kElementBytes)
                   : swizzled_tensor_map(rows, depth, operand.lines, kDepth);
  }

  static NYBBLE_DEVICE void copy(uint8_t* to, const CUtensorMap& map, int first_line, int k, Barrier& done) {
    NYBBLE_UNROLL
    for (int line = 0; line < kLines; line += kPanelLines) {
      copy_box(to + line * kDepth * kElementBytes, map, kAlongK ? first_line : k,
               kAlongK ? k : first_line + line, done);
    }
  }
};

template <class T, OperandForms kForms, int kRight>
struct WgmmaGemm {
  static constexpr int kLeftBytes = kForms.left_is_narrow ? 1 : 2;
  using Left = GemmStage<StageLayout{kLeftBytes, kLeft, kDepth, kForms.left_along_k, false}>;
  using LeftBoxes = Boxes<kLeftBytes, kLeft, kForms.left_along_k>;
  using RightBoxes = Boxes<2, kRight, kForms.right_along_k>;

  static constexpr int kWarps = kGemmThreads / kWaveSize;  // that multiply
  // Registers move only between whole warpgroups, so a kernel that needs more pads the copying warp to one.
  static constexpr bool kMovesRegisters = kRight > 128;
  static constexpr int kThreads = (kWarps + (kMovesRegisters ? 4 : 1)) * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kSums = kRight / 2;
  static constexpr int kStageBytes = LeftBoxes::kBytes + RightBoxes::kBytes;
  static constexpr int kStages = lesser((224 << 10) / kStageBytes, kMostStages);

  struct Shared {
    uint8_t stages[kStages][kStageBytes];
    Barrier full[kStages];
    Barrier empty[kStages];
  };

  CUtensorMap left_map;
  CUtensorMap right_map;
  TensorGemm p;
  uint32_t items;
  bool stores_pairs;  ///< The result's columns come in aligned pairs.

  static constexpr GemmShape shape(bool is_transposed) {
    return {is_transposed ? kRight : kLeft, is_transposed ? kLeft : kRight, kDepth, 1};
  }

  static NYBBLE_DEVICE Shared& shared() { return at<Shared>(shared_memory()); }

  NYBBLE_DEVICE void operator()() const {
    const int warp = shuffle(static_cast<int>(thread_index()) / kWaveSize, 0);
    release_successor();
    if (thread_index() < kStages) {
      shared().full[thread_index()].init(1);
      shared().empty[thread_index()].init(kGemmThreads);
      Barrier::publish();
    }
    sync_block();
    wait_for_predecessor();
    if (warp < kWarps) {
      if constexpr (kMovesRegisters) grow_registers<232>();
      Ring ring;
      for (uint32_t item = block_index(); item < items; item += grid_blocks()) {
        const GemmTile tile = p.grid.tile(shape(p.is_transposed), item);
        float sums[kSums] = {};
        multiply(tile, warp, ring, sums);
        finish(tile, warp, sums);
      }
    } else {
      if constexpr (kMovesRegisters) shrink_registers<40>();
      if (warp == kWarps && elect_one()) copy();
    }
  }

  NYBBLE_DEVICE void copy() const {
    Ring ring;
    for (uint32_t item = block_index(); item < items; item += grid_blocks()) {
      const GemmTile tile = p.grid.tile(shape(p.is_transposed), item);
      const auto left = static_cast<int>(p.is_transposed ? tile.first_col : tile.first_row);
      const auto right = static_cast<int>(p.is_transposed ? tile.first_row : tile.first_col);
      NYBBLE_NO_UNROLL
      for (auto k = static_cast<int>(tile.first_k); k < tile.end_k; k += kDepth, ring.advance(kStages)) {
        Barrier& landed = shared().full[ring.index];
        shared().empty[ring.index].wait(ring.parity ^ 1);
        landed.arrive_expecting(kStageBytes);
        LeftBoxes::copy(shared().stages[ring.index], left_map, left, k, landed);
        RightBoxes::copy(shared().stages[ring.index] + LeftBoxes::kBytes, right_map, right, k, landed);
      }
    }
  }

  /// One slab is read while the one before is multiplied.
  NYBBLE_DEVICE void multiply(const GemmTile& tile, int warp, Ring& ring, float* sums) const {
    constexpr int kStep = kForms.right_along_k ? kWgmmaStep : kWgmmaTransposedStep;
    LeftStrip<T, Left> strip;
    int previous_stage = -1;
    pin<kSums>(sums);
    NYBBLE_NO_UNROLL
    for (auto left = static_cast<int>(tile.end_k - tile.first_k); left > 0; left -= kDepth) {
      const uint8_t* stage = shared().stages[ring.index];
      const uint32_t right = wgmma_start(stage + LeftBoxes::kBytes);
      shared().full[ring.index].wait(ring.parity);
      NYBBLE_UNROLL
      for (int k = 0; k < kDepth; k += kSlab) {
        const std::array<Chunk, 2> steps = strip.read(stage, warp * 16, k, p.widening);
        wgmma_fence();
        NYBBLE_UNROLL
        for (int step = 0; step < 2; ++step)
          wgmma<T, kRight, !kForms.right_along_k>(sums, steps[step], right + (k / 16 + step) * kStep);
        wgmma_commit();
        wgmma_wait<1>();
        if (k == 0 && previous_stage >= 0) shared().empty[previous_stage].arrive();
      }
      previous_stage = ring.index;
      ring.advance(kStages);
    }
    finish_wgmmas<kSums>(sums);
    shared().empty[previous_stage].arrive();
    strip.template spoil<kSums>(sums);
  }

  /// Where a thread's sums go, once each four of them are two pairs of neighbours in a row of the result.
  struct Pairs {
    int rows[2];  ///< Of the first four, as is the next.
    int col;
    int row_step;  ///< From one four to the next. One of the two steps is 8, and the other 0.
    int col_step;
  };

  /// A thread holds two left lines, and of every eight right lines two neighbours.
  NYBBLE_DEVICE Pairs pair_up(const GemmTile& tile, int warp, float* sums) const {
    const auto row = static_cast<int>(tile.first_row);
    const auto col = static_cast<int>(tile.first_col);
    const int upper = warp * 16 + Left::line_of_row(0);
    const int lower = warp * 16 + Left::line_of_row(1);
    const int right = lane_index() % 4 * 2;
    if (!p.is_transposed) return {{row + upper, row + lower}, col + right, 0, 8};
    // Unless a thread's left lines are neighbours, it trades one with the thread that has the next line.
    const bool is_odd = upper % 2 == 1;
    NYBBLE_UNROLL
    for (int i = 0; i < kSums; i += 4) {
      float* four = sums + i;
      NYBBLE_UNROLL
      for (int j = 0; j < 2 && !Left::kRowsAreNeighbours; ++j) {
        const float received = shuffle_xor(is_odd ? four[j] : four[j + 2], 4);
        four[j] = is_odd ? received : four[j];
        four[j + 2] = is_odd ? four[j + 2] : received;
      }
      std::swap(four[1], four[2]);
    }
    return {{row + right, row + right + 1}, col + (is_odd ? lower - 1 : upper), 8, 0};
  }

  NYBBLE_DEVICE void finish(const GemmTile& tile, int warp, float* sums) const {
    const GemmGrid& grid = p.grid;
    const Pairs pairs = pair_up(tile, warp, sums);
    // A thread has few left lines, so their scales cost little.
    if (!stores_pairs || p.right().scales != nullptr) [[unlikely]]
      return finish_any(tile, pairs, sums);
    const auto rows = static_cast<int>(grid.a.lines);
    const auto cols = static_cast<int>(grid.b.lines);
    const int size = grid.c.dtype == DType::kFloat32 ? 4 : 2;
    const int64_t step = (pairs.row_step * grid.c.stride + pairs.col_step) * size;
    NYBBLE_UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      const int row = pairs.rows[pair];
      if (row >= rows || pairs.col >= cols) continue;
      const int room = p.is_transposed ? rows - row : cols - pairs.col;
      const float scales[2] = {p.left().scale(p.is_transposed ? pairs.col : row),
                               p.left().scale(p.is_transposed ? pairs.col + 1 : row)};
      uint8_t* to = &at<uint8_t>(grid.c.data, ((tile.part * rows + row) * grid.c.stride + pairs.col) * size);
      NYBBLE_UNROLL
      for (int i = pair * 2; i < kSums; i += 4, to += step) {
        const FloatPair values{sums[i] * scales[0], sums[i + 1] * scales[1]};
        const uint32_t rounded = round_pair_to(grid.c.dtype, values.first, values.second);
        if (i / 4 * 8 < room && size == 4) at<FloatPair>(to) = values;
        if (i / 4 * 8 < room && size == 2) at<uint32_t>(to) = rounded;
      }
    }
  }

  struct alignas(8) FloatPair {
    float first, second;
  };

  /// Through local memory, so that a few copies of the store serve all sums.
  NYBBLE_DEVICE void finish_any(const GemmTile& tile, const Pairs& pairs, const float* sums) const {
    FloatPair spilled[kSums / 2];
    NYBBLE_UNROLL
    for (int i = 0; i < kSums / 2; ++i) spilled[i] = {sums[2 * i], sums[2 * i + 1]};
    NYBBLE_NO_UNROLL
    for (int four = 0; four < kSums / 4; ++four) {
      NYBBLE_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        const FloatPair values = spilled[four * 2 + pair];
        p.grid.store(tile.part, pairs.rows[pair] + four * pairs.row_step, pairs.col + four * pairs.col_step,
                     values.first, values.second);
      }
    }
  }
};

template <class Kernel>
void launch_gemm(const TensorGemm& p, const Stream& stream) {
  run_gemm(p.grid, Kernel::shape(p.is_transposed), stream, [&](const GemmGrid& grid, int64_t items) {
    const Rows& c = grid.c;
    const int64_t rounds = ceil_div(items, stream.gpu().multiprocessors);
    launch(Kernel{Kernel::LeftBoxes::map_of(p.left(), grid.depth),
                  Kernel::RightBoxes::map_of(p.right(), grid.depth),
                  {grid, p.is_transposed, p.widening},
                  static_cast<uint32_t>(items),
                  grid.b.lines % 2 == 0 && c.stride % 2 == 0 && is_aligned(c.data, 2 * size_of(c.dtype))},
           {.blocks = ceil_div(items, rounds),
            .shared_bytes = sizeof(typename Kernel::Shared),
            .overlaps = true},
           stream);
  });
}

}  // namespace

bool suits_wgmma(const TensorGemm& p) {
  const auto has_map = [&](const Operand& operand) {
    return operand.lines < 1 << 30 &&
           operand.stride >= (operand.k_is_adjacent ? p.grid.depth : operand.lines);
  };
  return has_map(p.grid.a) && has_map(p.grid.b);
}

void gemm_wgmma(const TensorGemm& p, const Stream& stream) {
  visit_forms(p, [&]<class T, OperandForms kForms>() {
    // Narrow tiles each read all of the left operand, but find it in the cache.
    if (p.right().lines <= 128)
      launch_gemm<WgmmaGemm<T, kForms, 64>>(p, stream);
    else
      launch_gemm<WgmmaGemm<T, kForms, 256>>(p, stream);
  });
}

}  // namespace nybble::gpu
