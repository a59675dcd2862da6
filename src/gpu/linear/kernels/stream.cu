// The two multiplies of a block of experts, for so few tokens that sorting them would not pay. On mma.sync.
// The first *spreads*: each visit multiplies its token by its expert. The second *mixes*: each token adds up
// its visits' products under the router's weights.
//
// Block    One row of `y`, a few strips of 16 weight rows, and all of K.
// Workers  Each of these waves streams one part of K of one strip through a ring of its own, and waits for no
//          other until the sums meet. It has its own pointers too, so workers may read a gate and its up, or
//          the experts of one token.
//
//                          part 0    part 1    part 2
//                strip 0 | wave 0  | wave 2  | wave 4  |     When mixing, there are as many
//                strip 1 | wave 1  | wave 3  | wave 5  |     waves again for each visit.
//
// Helpers  A few more waves fetch the activations, and prepare the ending while the workers multiply.
//          A worker may have only a dozen tiles, and that work would take it as long again.
// Memory   The decoder's tables, the rings, the block's activations, then what the ending needs.
// Needs    Activations padded with zeros to whole tiles, and code-book blocks of whole tiles.
// Keeps    Sums are float32, and workers are added in order, so reruns match bit for bit. When mixing,
//          weights and the routing are read before the previous kernel ends. That kernel is the one that
//          spread, which releases this one only once the router has ended.

#include "gpu/linear/decoders/own_chunks.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/linear/kernels/stream_plan.hpp"

namespace nybble::gpu {
namespace {

template <Decoding kDecoding, class T>
struct StreamLinear {
  using Decode = Decoder<kDecoding, T>;
  static_assert(WeightDecoder<Decode>);

  static constexpr int kThreads = StreamLayout::kMaxWaves * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kStageCodeBytes = StreamLayout::kStageCodeBytes;
  static constexpr int kStripCodeBytes = Decode::kChunks * kStripBytes;
  static constexpr int kStageTiles = kStageCodeBytes / kStripCodeBytes;
  static constexpr int kTileChunks = kTileCols / 8;  ///< Of a row of `x`.

  /// What a worker multiplies.
  struct Task {
    int strip;  ///< In the block.
    int share;  ///< Among the workers of its strip.
    int visit;
    int matrix;
    int first_row;         ///< In the matrix.
    TileRange<int> tiles;  ///< Empty if there are no such rows, or no such expert.
  };

  /// A worker's ring, and the lane's chunks of the next tile to copy.
  struct Feed {
    int ring_at;
    int k_tile;
    TileAddress source;
  };

  Problem p;
  StreamLayout layout;
  bool mixes = p.fusion->visiting == Visiting::kMixes;
  Routing routing = p.fusion->routing;
  typename Decode::Constants constants = Decode::constants_for(p);
  Joint joint = joint_of(p);

  static constexpr bool suits(device::Target code) { return has_async_copies(code); }

  NYBBLE_DEVICE void operator()() const {
    const int wave = shuffle(static_cast<int>(thread_index() / kWaveSize), 0);
    const bool is_worker = wave < layout.workers;
    if (!mixes) wait_for_predecessor();
    release_successor();
    Decode decoder{{p, constants, shared_memory()}};
    Task task{};
    Feed feed{};
    typename Decode::RowState rows{};
    if (is_worker) {
      decoder.rescaling = *in_global(p.rescaling);
      task = task_of(wave);
      feed = feed_of(task, wave);
      NYBBLE_NO_UNROLL
      for (int stage = 0; stage < layout.stages; ++stage) copy_stage(feed, task, stage);
      decoder.prepare(&p, 1, layout.workers * kWaveSize);
      rows = decoder.rows(p, {.matrix = task.matrix, .multiplies = task.tiles.begin < task.tiles.end},
                          task.first_row + chunk_row(), task.tiles.begin);
    } else {
      fetch_input();
    }
    sync_block();

    float sums[1][4] = {};
    if (is_worker)
      multiply(decoder, task, feed, rows, sums);
    else
      prepare_ending();
    sync_block();
    if (is_worker && chunk_step() == 0) hand_in(task, sums[0]);
    sync_block();
    if (const auto output = static_cast<int>(thread_index()); output < layout.outputs) finish(output);
  }

  // The block.

  [[nodiscard]] NYBBLE_DEVICE int row_tile() const {
    return layout.by_y_rows.quotient(static_cast<int>(block_index()));
  }

  [[nodiscard]] NYBBLE_DEVICE int y_row() const {
    return static_cast<int>(block_index()) - row_tile() * layout.y_rows;
  }

  /// Among joint rows.
  [[nodiscard]] NYBBLE_DEVICE int first_row() const { return row_tile() * p.schedule.tile_rows; }

  /// Where one of the block's rows lies in its matrix. It may be past the end.
  [[nodiscard]] NYBBLE_DEVICE int matrix_row(int row) const {
    return joint.locate<kStripRows>(first_row() + row).row;
  }

  [[nodiscard]] NYBBLE_DEVICE Visit visit_of(int visit) const {
    const int index = y_row() * layout.visits + visit;
    const int expert = routing.expert_of(index);
    return {expert < routing.experts, expert < routing.experts ? expert : 0, staged_x(visit), 1,
            mixes ? routing.weight_of(index) : 1};
  }

  [[nodiscard]] NYBBLE_DEVICE Chunk* staged_x(int visit) const {
    return &at<Chunk>(shared_memory(), layout.x_at) + visit * layout.x_chunks;
  }

  [[nodiscard]] NYBBLE_DEVICE Destination* destinations() const {
    return &at<Destination>(shared_memory(), layout.destinations_at);
  }

  /// As [visit][row].
  [[nodiscard]] NYBBLE_DEVICE RowTerms* terms() const {
    return &at<RowTerms>(shared_memory(), layout.terms_at);
  }

  [[nodiscard]] NYBBLE_DEVICE float* shares_of(int row) const {
    return &at<float>(shared_memory(), layout.sums_at) + row * layout.sums_stride();
  }

  // Helpers.

  /// Deals the numbers below `count` to the helpers' threads.
  template <class Body>
  NYBBLE_DEVICE void share_out(int count, Body&& body) const {
    NYBBLE_NO_UNROLL
    for (int i = static_cast<int>(thread_index()) - layout.workers * kWaveSize; i < count;
         i += layout.helpers * kWaveSize)
      body(i);
  }

  /// Deals each of the block's rows in each visit: its place in `terms`, the visit, and its row of the
  /// matrix.
  template <class Body>
  NYBBLE_DEVICE void share_out_rows(Body&& body) const {
    share_out(layout.visits * p.schedule.tile_rows, [&](int i) {
      const int visit = layout.by_strips.quotient(i / kStripRows);
      body(i, visit_of(visit), matrix_row(i - visit * p.schedule.tile_rows));
    });
  }

  NYBBLE_DEVICE void fetch_input() const {
    share_out_rows([&](int /*place*/, const Visit& visit, int row) { prefetch_terms(p, visit.matrix, row); });
    const int first = mixes ? y_row() * layout.visits : y_row() / routing.top_k;
    wait_for_predecessor();
    NYBBLE_NO_UNROLL
    for (int visit = 0; visit < layout.visits; ++visit) {
      const auto* from = &at<Chunk>(p.x.values.data, (first + visit) * p.x.values.stride * 2);
      share_out(layout.x_chunks, [&](int i) { copy_async(staged_x(visit) + i, from + i); });
    }
    commit_copies();
    wait_for_copies<0>();
  }

  NYBBLE_DEVICE void prepare_ending() const {
    share_out(layout.outputs, [&](int i) { destinations()[i] = output_of(i).destination(y_row()); });
    share_out_rows([&](int place, const Visit& visit, int row) {
      RowTerms own{0, 0};
      if (visit.exists) {
        own = {RowTerms::global_of(p, visit.matrix, row) * visit.weight * in_global(p.rescaling)->restore,
               RowTerms::bias_of(p, visit.matrix, row) * visit.weight};
      }
      terms()[place] = own;
    });
  }

  // Workers.

  [[nodiscard]] NYBBLE_DEVICE Task task_of(int wave) const {
    Task task{.share = layout.by_strips.quotient(wave)};
    task.strip = wave - task.share * layout.strips;
    task.visit = layout.by_parts.quotient(task.share);
    task.first_row = matrix_row(task.strip * kStripRows);
    const Visit visit = visit_of(task.visit);
    task.matrix = visit.matrix;
    if (visit.exists && task.first_row < p.w.quantized.rows) {
      const int part = task.share - task.visit * layout.parts;
      const auto start_of = [&](int i) {
        return layout.by_parts.quotient(i * layout.k_stages) * kStageTiles;
      };
      task.tiles = {start_of(part), lesser(start_of(part + 1), p.layout.k_tiles)};
    }
    return task;
  }

  [[nodiscard]] NYBBLE_DEVICE int scale_strip_bytes() const {
    return Decode::scale_tile_bytes(p) / (kPanelRows / kStripRows);
  }

  [[nodiscard]] NYBBLE_DEVICE int stage_bytes() const {
    return kStageCodeBytes + kStageTiles * scale_strip_bytes();
  }

  /// How many scale tiles lie from that of tile `first` to that of the one `tiles` later.
  [[nodiscard]] NYBBLE_DEVICE int runs(int first, int tiles) const {
    return Decode::scale_tile(p, first + tiles) - Decode::scale_tile(p, first);
  }

  /// A stage's scales are a run from each of a few scale tiles, and each lane copies one chunk of all those.
  [[nodiscard]] NYBBLE_DEVICE Feed feed_of(const Task& task, int wave) const {
    const TileAddress first = at_tile<Decode>(p, p.strip_at(task.matrix, task.first_row), task.tiles.begin);
    const int at_byte = lane_index() * int{sizeof(Chunk)};
    const int run = Decode::kScalesSums ? 0 : at_byte / scale_strip_bytes();
    return {Decode::kTableBytes + wave * layout.stages * stage_bytes(),
            task.tiles.begin,
            {first.codes + at_byte,
             first.scales + (at_byte + run * (Decode::scale_tile_bytes(p) - scale_strip_bytes()))}};
  }

  /// Closes a group of copies, even if nothing is left to copy.
  NYBBLE_DEVICE void copy_stage(Feed& feed, const Task& task, int stage) const {
    const int at_byte = lane_index() * int{sizeof(Chunk)};
    uint8_t* to = shared_memory() + feed.ring_at + stage * stage_bytes() + at_byte;
    if (const int tiles = lesser(task.tiles.end - feed.k_tile, kStageTiles); tiles > 0) {
      NYBBLE_UNROLL
      for (int i = 0; i < kStageTiles * Decode::kChunks; ++i) {
        if (i / Decode::kChunks < tiles)
          copy_weights_async(to + i * kStripBytes, feed.source.codes + i * kChunkPlaneBytes);
      }
      if (at_byte < (runs(feed.k_tile, tiles - 1) + 1) * scale_strip_bytes())
        copy_weights_async(to + kStageCodeBytes, feed.source.scales);
    }
    commit_copies();
    feed.source.codes += kStageTiles * Decode::kChunks * kChunkPlaneBytes;
    feed.source.scales += runs(feed.k_tile, kStageTiles) * Decode::scale_tile_bytes(p);
    feed.k_tile += kStageTiles;
  }

  NYBBLE_DEVICE void wait_for_oldest_stage() const {
    static_assert(StreamLayout::kLeastStages == 2 && StreamLayout::kMostStages == 4);
    wait_for_copies<3>();
    if (layout.stages < 4) wait_for_copies<2>();
    if (layout.stages < 3) wait_for_copies<1>();
    sync_wave();
  }

  /// Of a stage that begins at tile `first`.
  [[nodiscard]] NYBBLE_DEVICE OwnChunks<Decode, T> read_tile(const Decode& decoder, const uint8_t* stage,
                                                             int first, int tile) const {
    OwnChunks<Decode, T> chunks;
    NYBBLE_UNROLL
    for (int c = 0; c < Decode::kChunks; ++c) {
      chunks.codes[c] = at<Chunk>(
          stage, tile * kStripCodeBytes + c * kStripBytes + chunk_offset(chunk_row(), chunk_step()));
    }
    chunks.scales = decoder.read_step(stage + kStageCodeBytes + runs(first, tile) * scale_strip_bytes() +
                                          Decode::scale_offset(p, chunk_row(), chunk_step()),
                                      chunk_row(), chunk_step());
    return chunks;
  }

  NYBBLE_DEVICE void multiply(const Decode& decoder, const Task& task, Feed& feed,
                              typename Decode::RowState& rows, float (&sums)[1][4]) const {
    // The other lanes would hold mma's other seven tokens, so they spare shared memory their reads.
    const bool has_token = lane_index() < kTileSteps;
    const Chunk* x = staged_x(task.visit) + task.tiles.begin * kTileChunks + chunk_step() * 2;
    Chunk values[1][2] = {};
    int stage = 0;
    NYBBLE_NO_UNROLL
    for (int first = task.tiles.begin; first < task.tiles.end; first += kStageTiles) {
      const uint8_t* staged = shared_memory() + feed.ring_at + stage * stage_bytes();
      const auto multiply_tile = [&](int tile) {
        if (has_token) {
          values[0][0] = x[tile * kTileChunks];
          values[0][1] = x[tile * kTileChunks + 1];
        }
        if constexpr (Decode::kScalesSums) {
          if (float ratio[2]; decoder.advance(rows, first + tile, ratio)) scale_sums<4>(sums[0], ratio);
        }
        read_tile(decoder, staged, first, tile).multiply(decoder, rows, first + tile, values, sums);
      };
      wait_for_oldest_stage();
      if (first + kStageTiles > task.tiles.end) [[unlikely]] {
        NYBBLE_NO_UNROLL
        for (int tile = 0; first + tile < task.tiles.end; ++tile) multiply_tile(tile);
        break;
      }
      NYBBLE_UNROLL
      for (int tile = 0; tile < kStageTiles; ++tile) multiply_tile(tile);
      sync_wave();
      copy_stage(feed, task, stage);
      stage = stage + 1 == layout.stages ? 0 : stage + 1;
      x += kStageTiles * kTileChunks;
    }
    if constexpr (Decode::kScalesSums) scale_sums<4>(sums[0], rows.scale);
  }

  /// Each worker applies its own expert's scales, and the first of each expert adds the bias. What is left is
  /// to add the workers up.
  NYBBLE_DEVICE void hand_in(const Task& task, const float* sums) const {
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int row = task.strip * kStripRows + chunk_row() + side;
      RowTerms own = terms()[task.visit * p.schedule.tile_rows + row];
      if (task.share != task.visit * layout.parts) own.bias = 0;
      shares_of(row)[task.share] = own.finish(sums[side * 2]);
    }
  }

  // The ending.

  [[nodiscard]] NYBBLE_DEVICE JointOutput<kStripRows> output_of(int output) const {
    return {p, joint, first_row(), output};
  }

  NYBBLE_DEVICE void finish(int output) const {
    const bool is_finite = destinations()[output].template store<kStripRows>(p, joint, [&](int row) {
      float sum = 0;
      NYBBLE_UNROLL
      for (int share = 0; share < StreamLayout::kMaxWorkers; ++share)
        sum += share < layout.shares ? shares_of(row)[share] : 0;
      return sum;
    });
    if (is_finite) [[likely]]
      return;
    output_of(output).template mend<typename Decode::Tiled>(y_row(), layout.visits,
                                                            [&](int visit) { return visit_of(visit); });
  }
};

template <Decoding kDecoding>
void launch_stream(const Problem& p, const Plan& plan, const Stream& stream) {
  const StreamLayout layout(p, kTableBytes<kDecoding>, plan.schedule.tile_rows / kStripRows, plan.parts,
                            plan.stages);
  const Grid grid{
      .blocks = plan.blocks, .shared_bytes = plan.shared_bytes, .threads = plan.threads, .overlaps = true};
  with_activation_type(p, [&]<class T>(T) { launch(StreamLinear<kDecoding, T>{p, layout}, grid, stream); });
}

}  // namespace

template <Decoding kDecoding>
Kernel stream_kernel() {
  return {.name = "stream",
          .reads = Reads::kPaddedValues,
          .runs_on = [](const Gpu& gpu) { return has_async_copies(gpu.code); },
          .plan = plan_stream<kDecoding>,
          .launch = launch_stream<kDecoding>};
}

NYBBLE_FAMILY(Kernel, stream_kernel);

}  // namespace nybble::gpu
