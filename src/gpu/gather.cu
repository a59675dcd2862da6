// Puts the columns of each row in another order. Before every multiply by an act-order weight this runs on
// the activations, so it overlaps its neighbours in the stream as the multiplies do.

#include "gpu/operations.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {
namespace {

/// For aligned rows of 16-bit elements. A block copies its row to shared memory, where scattered reads are
/// cheap, and each thread writes whole chunks. If rows are few, several blocks share each.
struct GatherStaged {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kChunkCols = 8;
  static constexpr int kLoadsAtOnce = 4;

  struct Entries {
    Chunk halves[2];
  };

  ColumnGather gather;
  uint32_t blocks_per_row;

  NYBBLE_DEVICE void operator()() const {
    const auto chunks = static_cast<uint32_t>(gather.cols / kChunkCols);
    const int64_t row = block_index() / blocks_per_row;
    const uint32_t first = block_index() % blocks_per_row * kThreads + thread_index();
    release_successor();
    if (const uint32_t of_wave = first - lane_index(); gather.matrices == 1 && of_wave < chunks) {
      wave_prefetch(gather.order + of_wave * kChunkCols,
                    static_cast<int>(lesser<uint32_t>(chunks - of_wave, kWaveSize) * sizeof(Entries)));
    }
    wait_for_predecessor();

    // Each load of the order is under way while something else is waited for.
    const auto* order = &at<Entries>(gather.order_of(row));
    Entries next = order[lesser(first, chunks - 1)];
    stage(&at<Chunk>(gather.from, row * gather.from_stride), chunks);
    const auto* staged = &at<uint16_t>(shared_memory());
    NYBBLE_NO_UNROLL
    for (uint32_t chunk = first; chunk < chunks; chunk += blocks_per_row * kThreads) {
      const Entries entries = next;
      next = order[lesser(chunk + blocks_per_row * kThreads, chunks - 1)];
      Chunk values{};
      NYBBLE_UNROLL
      for (int i = 0; i < kChunkCols; ++i)
        values.word[i / 2] |= uint32_t{staged[gather.column(entries.halves[i / 4].word[i % 4])]}
                              << i % 2 * 16;
      at<Chunk>(gather.to, (row * chunks + chunk) * int64_t{sizeof(Chunk)}) = values;
    }
  }

  static NYBBLE_DEVICE void stage(const Chunk* row, uint32_t chunks) {
    NYBBLE_NO_UNROLL
    for (uint32_t first = thread_index(); first < chunks; first += kLoadsAtOnce * kThreads) {
      Chunk loaded[kLoadsAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoadsAtOnce; ++i)
        loaded[i] = row[lesser<uint32_t>(first + i * kThreads, chunks - 1)];
      NYBBLE_UNROLL
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (first + i * kThreads < chunks) (&at<Chunk>(shared_memory()))[first + i * kThreads] = loaded[i];
      }
    }
    sync_block();
  }
};

/// For everything else: a thread for each element, or for each two nibbles.
struct GatherAny {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  ColumnGather gather;
  int64_t items_per_row;

  NYBBLE_DEVICE void operator()() const {
    release_successor();
    wait_for_predecessor();
    NYBBLE_NO_UNROLL
    for (int64_t i = grid_thread_index(); i < gather.rows * items_per_row; i += grid_threads()) {
      const int64_t row = i / items_per_row;
      const int64_t item = i - row * items_per_row;
      const uint8_t* from = &at<uint8_t>(gather.from, row * gather.from_stride);
      const int32_t* order = gather.order_of(row);
      const auto move = [&]<class T>(T) {
        (&at<T>(gather.to))[i] = (&at<T>(from))[gather.column(order[item])];
      };
      if (gather.bits == 4) at<uint8_t>(gather.to, i) = gather.nibble_pair(from, order, item);
      if (gather.bits == 8) move(uint8_t{});
      if (gather.bits == 16) move(uint16_t{});
      if (gather.bits == 32) move(uint32_t{});
    }
  }
};

struct InvertOrder {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 1;

  OrderInverse inverse;

  NYBBLE_DEVICE void operator()() const {
    NYBBLE_NO_UNROLL
    for (int64_t entry = grid_thread_index(); entry < inverse.entries(); entry += grid_threads())
      inverse.place(entry);
  }
};

bool can_stage(const ColumnGather& gather, const Gpu& gpu) {
  constexpr int64_t kChunk = sizeof(Chunk);
  return gather.bits == 16 && gather.row_bytes() % kChunk == 0 &&
         gather.row_bytes() <= gpu.shared_per_block && gather.from_stride % kChunk == 0 &&
         is_aligned(gather.from, kChunk) && is_aligned(gather.to, kChunk) &&
         is_aligned(gather.order, kChunk) && gather.rows < int64_t{1} << 23;
}

}  // namespace

void gather_columns(const ColumnGather& gather, const Stream& stream) {
  const Gpu& gpu = stream.gpu();
  if (can_stage(gather, gpu)) {
    const int64_t most = ceil_div(gather.cols, GatherStaged::kThreads * GatherStaged::kChunkCols);
    const int64_t blocks_per_row = lesser(most, ceil_div(gpu.multiprocessors, gather.rows));
    return launch(GatherStaged{gather, static_cast<uint32_t>(blocks_per_row)},
                  {.blocks = gather.rows * blocks_per_row,
                   .shared_bytes = static_cast<int>(gather.row_bytes()),
                   .overlaps = true},
                  stream);
  }
  const int64_t items = gather.bits == 4 ? gather.row_bytes() : gather.cols;
  launch(GatherAny{gather, items},
         {.blocks = blocks_to_stride(gpu, gather.rows * items, GatherAny::kThreads), .overlaps = true},
         stream);
}

void invert_order(const OrderInverse& inverse, const Stream& stream) {
  launch(InvertOrder{inverse}, {blocks_to_stride(stream.gpu(), inverse.entries(), InvertOrder::kThreads)},
         stream);
}

}  // namespace nybble::gpu
