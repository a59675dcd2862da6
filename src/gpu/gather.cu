// Puts the columns of each row in another order. Before every multiply by an act-order weight this runs on
// the activations, so it overlaps its neighbours in the stream as the multiplies do.

#include "gpu/operations.hpp"
#include "gpu/primitives.hpp"

namespace nybble::gpu {
namespace {

/// For aligned rows of 16-bit elements. A block copies its rows to shared memory, where scattered reads are
/// cheap, and each thread writes whole chunks. Two rows lie there column by column, so that one read serves
/// both. If rows are few, several blocks share them.
template <int kRows>
struct GatherStaged {
  static constexpr int kThreads = 512;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kChunkCols = 8;
  static constexpr int kLoadsAtOnce = 4;

  using Column = std::conditional_t<kRows == 1, uint16_t, uint32_t>;
  struct Entries {
    Chunk halves[2];
  };

  ColumnGather gather;
  uint32_t sharers;  ///< Blocks that have the same rows.

  NYBBLE_DEVICE void operator()() const {
    const auto chunks = static_cast<uint32_t>(gather.cols / kChunkCols);
    const int64_t row = int64_t{block_index() / sharers} * kRows;
    const int64_t last_row = lesser(row + kRows, gather.rows) - 1;
    const uint32_t first = block_index() % sharers * kThreads + thread_index();
    const uint32_t step = sharers * kThreads;
    release_successor();
    for (uint32_t chunk = first; gather.matrices == 1 && chunk < chunks; chunk += step)
      prefetch_line(gather.order + chunk * kChunkCols);
    wait_for_predecessor();

    // Each load of the order is under way while something else is waited for.
    const auto* order = &at<Entries>(gather.order_of(row));
    Entries next = order[lesser(first, chunks - 1)];
    stage(&at<Chunk>(gather.from, row * gather.from_stride),
          &at<Chunk>(gather.from, last_row * gather.from_stride), chunks);
    const auto* staged = &at<Column>(shared_memory());
    NYBBLE_NO_UNROLL
    for (uint32_t chunk = first; chunk < chunks; chunk += step) {
      const Entries entries = next;
      next = order[lesser(chunk + step, chunks - 1)];
      const auto column = [&](int i) -> uint32_t {
        return staged[gather.column(entries.halves[i / 4].word[i % 4])];
      };
      Chunk values[2];
      NYBBLE_UNROLL
      for (int i = 0; i < 8; ++i)
        values[i % 2].word[i / 2] = interleaved(column(i & ~1), column(i | 1), i % 2);
      (&at<Chunk>(gather.to))[row * chunks + chunk] = values[0];
      if (last_row > row) (&at<Chunk>(gather.to))[last_row * chunks + chunk] = values[1];
    }
  }

  /// The low halves of two words, or for `half` 1 their high ones.
  static NYBBLE_DEVICE uint32_t interleaved(uint32_t first, uint32_t second, int half) {
    return permute_bytes(first, second, half == 0 ? 0x5410 : 0x7632);
  }

  static NYBBLE_DEVICE void stage(const Chunk* row, const Chunk* last_row, uint32_t chunks) {
    auto* staged = &at<Chunk>(shared_memory());
    NYBBLE_NO_UNROLL
    for (uint32_t first = thread_index(); first < chunks; first += kLoadsAtOnce * kThreads) {
      Chunk loaded[kLoadsAtOnce][kRows]{};
      NYBBLE_UNROLL
      for (int i = 0; i < kLoadsAtOnce * kRows; ++i) {
        if (const uint32_t chunk = first + i / kRows * kThreads; chunk < chunks)
          loaded[i / kRows][i % kRows] = (i % kRows == 0 ? row : last_row)[chunk];
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const uint32_t chunk = first + i * kThreads;
        if (chunk >= chunks) break;
        NYBBLE_UNROLL
        for (int half = 0; half < kRows; ++half) {
          Chunk columns;
          NYBBLE_UNROLL
          for (int j = 0; j < 4; ++j) {
            const int word = (half * 4 + j) / kRows;
            columns.word[j] =
                kRows == 1 ? loaded[i][0].word[word]
                           : interleaved(loaded[i][0].word[word], loaded[i][kRows - 1].word[word], j % 2);
          }
          staged[chunk * kRows + half] = columns;
        }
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

template <int kRows>
void launch_staged(const ColumnGather& gather, const Stream& stream) {
  using Kernel = GatherStaged<kRows>;
  const Gpu& gpu = stream.gpu();
  const int64_t groups = ceil_div(gather.rows, kRows);
  const int64_t most = ceil_div(gather.cols, Kernel::kThreads * Kernel::kChunkCols);
  const int64_t sharers = lesser(most, greater<int64_t>(gpu.multiprocessors / groups, 1));
  // Overlapped blocks crowd onto the first multiprocessors to fall idle, unless there is room for only their
  // share.
  const int64_t share = ceil_div(groups * sharers, gpu.multiprocessors);
  const int64_t room = gpu.overlaps_launches ? gpu.shared_per_multiprocessor / (share + 1) : 0;
  launch(Kernel{gather, static_cast<uint32_t>(sharers)},
         {.blocks = groups * sharers,
          .shared_bytes = static_cast<int>(greater(gather.row_bytes() * kRows, room)),
          .overlaps = true},
         stream);
}

}  // namespace

void gather_columns(const ColumnGather& gather, const Stream& stream) {
  const Gpu& gpu = stream.gpu();
  if (can_stage(gather, gpu)) {
    const bool pairs = gather.matrices == 1 && gather.rows > gpu.multiprocessors &&
                       2 * gather.row_bytes() <= gpu.shared_per_block;
    return pairs ? launch_staged<2>(gather, stream) : launch_staged<1>(gather, stream);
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
