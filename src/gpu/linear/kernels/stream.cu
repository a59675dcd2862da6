// y[M, N] = x[M, K] * w[N, K]^T for up to eight tokens, on mma.sync. A block fills its rings with weights
// before the previous kernel has ended. It is what lets a few tokens visit their experts without a sort.
//
// Item     A few strips of 16 weight rows, and all of K. Blocks loop over items.
// Waves    Each streams one part of K of one strip through a ring of its own, and waits for no other until
//          the item's sums meet. It has its own pointers too, so waves may read different weights: joined
//          ones, a gate and its up, or the experts of one token.
//
//                          part 0    part 1    part 2
//                strip 0 | wave 0  | wave 2  | wave 4  |     With experts to mix, there are
//                strip 1 | wave 1  | wave 3  | wave 5  |     as many waves again for each.
//
// Room     A block asks for over half of the shared memory. If two fitted together, they would double up on
// the
//          first multiprocessors to fall idle, and take twice as long.
// Memory   The decoder's tables, the rings, all activations, then two items' partial sums.
// Needs    Activations padded with zeros to whole tiles, and code-book blocks of whole tiles.
// Keeps    Sums are float32, and waves are added in order, so reruns match bit for bit. Only weights are read
//          before the previous kernel ends. When mixing, so is the routing: the previous kernel is then the
//          one that spread, which releases this one only once the router has ended.

#include "gpu/linear/decoders/decoders.hpp"
#include "gpu/linear/decoders/own_chunks.hpp"
#include "gpu/linear/joint_ending.hpp"
#include "gpu/linear/kernel.hpp"
#include "gpu/linear/staged_input.hpp"

namespace nybble::gpu {
namespace {

constexpr int kStreamTokens = 8;

struct StreamShape {
  int waves;        ///< At most.
  int stage_bytes;  ///< Of codes.
  int stages;

  [[nodiscard]] constexpr int stage_tiles(const TileLayout& layout) const {
    return stage_bytes * (kPanelRows / kStripRows) / layout.code_tile_bytes;
  }
};

/// How a launch deals its work and its shared memory.
struct StreamLayout {
  int strips;  ///< Of an item.
  int parts;   ///< Of K.
  int visits;  ///< That are added into each output.
  int tokens;  ///< That an item multiplies at once.
  int groups;  ///< Rows of `y` over `tokens`. Each has items of its own.
  InputStaging input;
  uint32_t items;
  int x_at = 0;
  int sums_at = 0;
  int shared_bytes = 0;

  /// `fuses`: whether it does what the problem's Fusion asks, or is only being priced.
  StreamLayout(const Problem& p, bool fuses, StreamShape shape, int table_bytes, int strips, int parts)
      : strips(strips),
        parts(parts),
        visits(p.fusion->visits_per_output()),
        tokens(p.fusion->visiting == Visiting::kNo ? static_cast<int>(p.tokens) : 1),
        groups(static_cast<int>(p.fusion->visiting == Visiting::kNo      ? 1
                                : p.fusion->visiting == Visiting::kMixes ? p.fusion->routing.tokens
                                                                         : p.fusion->routing.visits())),
        input(p, fuses && p.fusion->norm.exists()),
        items(static_cast<uint32_t>(p.schedule.items())) {
    const int stage_bytes = shape.stage_bytes + shape.stage_tiles(p.layout) * p.layout.scale_strip_bytes;
    x_at = table_bytes + waves() * shape.stages * stage_bytes;
    sums_at = x_at + input.bytes();
    shared_bytes = sums_at + 2 * item_sums() * int{sizeof(float)};
  }

  [[nodiscard]] constexpr int waves() const { return strips * parts * visits; }
  /// As [visit][part][token][row].
  [[nodiscard]] constexpr int item_sums() const { return waves() * tokens * kStripRows; }
};

template <Decoding kDecoding, class T, StreamShape kShape>
struct StreamLinear {
  using Decode = Decoder<kDecoding, T>;
  static_assert(WeightDecoder<Decode>);

  static constexpr int kThreads = kShape.waves * kWaveSize;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kStripCodeBytes = Decode::kChunks * kStripBytes;
  static constexpr int kStageTiles = kShape.stage_bytes / kStripCodeBytes;

  /// A wave's place in every item.
  struct Seat {
    int strip;
    int visit;
    int share;  ///< Among the waves of its strip.
    TileRange<int> tiles;
  };

  /// What a wave multiplies in one item.
  struct Task {
    int group;
    int first_row;  ///< The item's, among joint rows.
    Spot spot;
    int matrix;
    bool exists;
  };

  /// The next stage that a wave will copy. The pointers are the lane's.
  struct Cursor {
    uint32_t item;
    int k_tile;  ///< From the end of the wave's part on, nothing is left.
    TileAddress first;
  };

  /// What a wave must know of a task's weights before it can decode them.
  struct Setting {
    Rescaling rescaling;
    typename Decode::RowState rows;
    float factors[2];
  };

  Problem p;
  StreamLayout layout;
  Visiting visiting = p.fusion->visiting;
  Routing routing = p.fusion->routing;
  typename Decode::Constants constants = Decode::constants_for(p);
  Joint joint = joint_of(p);

  NYBBLE_DEVICE void operator()() const {
    Decode decoder{{p, constants, shared_memory()}};
    const int wave = shuffle(static_cast<int>(thread_index()) / kWaveSize, 0);
    const Seat seat = seat_of(wave);
    uint8_t* ring = shared_memory() + Decode::kTableBytes + wave * kShape.stages * stage_bytes();
    if (visiting == Visiting::kSpreads) wait_for_predecessor();

    Cursor ahead = seek(block_index(), seat);
    NYBBLE_NO_UNROLL
    for (int stage = 0; stage < kShape.stages; ++stage) copy_stage(ahead, seat, ring + stage * stage_bytes());
    Task task = task_of(block_index(), seat);
    Setting setting = setting_of(decoder, task, seat);
    decoder.prepare(joint.pieces.data(), joint.count, static_cast<int>(block_threads()));
    if (wave == 0 && layout.input.norm.exists())
      wave_prefetch(layout.input.norm.weight.data, layout.input.chunks * int{sizeof(Chunk)});
    auto* partials = &at<float>(shared_memory(), layout.sums_at);
    layout.input.template stage<T>(p.x.values, shared_memory() + layout.x_at, partials);

    // The other lanes' sums go nowhere, so they spare shared memory their reads.
    const bool has_token = lane_index() / 4 < layout.tokens;
    Chunk values[1][2] = {};
    int stage = 0;
    int turn = 0;
    for (uint32_t item = block_index();; turn ^= 1) {
      decoder.rescaling = setting.rescaling;
      const uint8_t* x =
          staged_row(task.group, seat.visit, has_token ? lane_index() / 4 : 0) + chunk_step() * 32;
      float sums[1][4] = {};
      NYBBLE_NO_UNROLL
      for (int k_tile = seat.tiles.begin; task.exists && k_tile < seat.tiles.end; k_tile += kStageTiles) {
        uint8_t* staged = ring + stage * stage_bytes();
        OwnChunks<Decode, T> tiles[kStageTiles];
        wait_for_copies<kShape.stages - 1>();
        sync_wave();
        read_stage(decoder, staged, k_tile, tiles);
        sync_wave();
        copy_stage(ahead, seat, staged);
        stage = stage + 1 == kShape.stages ? 0 : stage + 1;
        NYBBLE_UNROLL
        for (int tile = 0; tile < kStageTiles; ++tile) {
          if (tile > 0 && k_tile + tile >= seat.tiles.end) break;
          const Chunk* chunks = &at<Chunk>(x, (k_tile + tile) * kTileCols * 2);
          if (has_token) {
            values[0][0] = chunks[0];
            values[0][1] = chunks[1];
          }
          tiles[tile].multiply(decoder, setting.rows, k_tile + tile, values, sums);
        }
      }
      if constexpr (Decode::kScalesSums) scale_sums<4>(sums[0], setting.rows.scale);

      // Items take turns with the partial sums, so that one barrier for each is enough.
      float* partial = partials + turn * layout.item_sums();
      hand_in(task, seat, setting, sums[0], partial);
      sync_block();
      finish(task, partial);
      item += grid_blocks();
      if (item >= layout.items) return;
      task = task_of(item, seat);
      setting = setting_of(decoder, task, seat);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Seat seat_of(int wave) const {
    const int share = wave / layout.strips;
    return {wave % layout.strips, share / layout.parts, share,
            TileRange<int>::of({}, p.layout.k_tiles, share % layout.parts, layout.parts)};
  }

  /// The expert of a group's visit. It is `routing.experts` if there is none.
  [[nodiscard]] NYBBLE_DEVICE int matrix_of(int group, int visit) const {
    return visiting == Visiting::kNo ? 0 : routing.expert_of(group * layout.visits + visit);
  }

  [[nodiscard]] NYBBLE_DEVICE float weight_of(int group, int visit) const {
    return visiting == Visiting::kMixes ? routing.weight_of(group * layout.visits + visit) : 1;
  }

  [[nodiscard]] NYBBLE_DEVICE const uint8_t* staged_row(int group, int visit, int token) const {
    const int row =
        visiting == Visiting::kSpreads ? group / routing.top_k : group * layout.visits + visit + token;
    return shared_memory() + layout.x_at + row * layout.input.row_bytes();
  }

  [[nodiscard]] NYBBLE_DEVICE Task task_of(uint32_t item, const Seat& seat) const {
    const uint32_t group = layout.groups == 1 ? 0 : item / p.schedule.row_tiles;
    Task task{static_cast<int>(group),
              static_cast<int>(item - group * p.schedule.row_tiles) * p.schedule.tile_rows};
    task.spot = joint.locate<kStripRows>(task.first_row + seat.strip * kStripRows);
    task.matrix = matrix_of(task.group, seat.visit);
    task.exists = task.spot.row < joint.pieces[task.spot.piece].w.quantized.rows &&
                  task.matrix < p.w.quantized.matrices;
    return task;
  }

  [[nodiscard]] NYBBLE_DEVICE Setting setting_of(const Decode& decoder, const Task& task,
                                                 const Seat& seat) const {
    if (!task.exists) return {};
    const Piece& piece = joint.pieces[task.spot.piece];
    const int row = task.spot.row + chunk_row();
    const float weight = weight_of(task.group, seat.visit);
    return {*piece.rescaling,
            decoder.rows(piece, {.matrix = task.matrix}, row, seat.tiles.begin),
            {RowTerms::global_of(piece, task.matrix, row) * weight,
             RowTerms::global_of(piece, task.matrix, row + 1) * weight}};
  }

  [[nodiscard]] NYBBLE_DEVICE int scale_strip_bytes() const {
    return Decode::scale_tile_bytes(p) / (kPanelRows / kStripRows);
  }

  /// To the start of the wave's first task from `item` on. If there is none, all of its weights are on their
  /// way, and the next kernel's may follow.
  [[nodiscard]] NYBBLE_DEVICE Cursor seek(uint32_t item, const Seat& seat) const {
    NYBBLE_NO_UNROLL
    for (; item < layout.items; item += grid_blocks()) {
      const Task task = task_of(item, seat);
      if (!task.exists) continue;
      const TileAddress strip = joint.pieces[task.spot.piece].strip_at(task.matrix, task.spot.row);
      // A stage's scales are a run from each of a few scale tiles, and each lane copies a chunk of those.
      const int at_byte = lane_index() * int{sizeof(Chunk)};
      const int run = Decode::kScalesSums ? 0 : at_byte / scale_strip_bytes();
      return {item,
              seat.tiles.begin,
              {strip.codes + at_byte,
               strip.scales + at_byte + run * (Decode::scale_tile_bytes(p) - scale_strip_bytes())}};
    }
    release_successor();
    return {item, seat.tiles.end};
  }

  /// Closes a group of copies, even if nothing is left to copy.
  NYBBLE_DEVICE void copy_stage(Cursor& from, const Seat& seat, uint8_t* stage) const {
    const int count = lesser(kStageTiles, seat.tiles.end - from.k_tile);
    const int at_byte = lane_index() * int{sizeof(Chunk)};
    const TileAddress tile = at_tile<Decode>(p, from.first, from.k_tile);
    NYBBLE_UNROLL
    for (int i = 0; i < kStageTiles * Decode::kChunks; ++i) {
      if (i / Decode::kChunks < count)
        copy_weights_async(stage + i * kStripBytes + at_byte, tile.codes + i * kChunkPlaneBytes);
    }
    const int runs = Decode::scale_tile(p, from.k_tile + count - 1) - Decode::scale_tile(p, from.k_tile) + 1;
    if (count > 0 && at_byte < runs * scale_strip_bytes())
      copy_weights_async(stage + kShape.stage_bytes + at_byte, tile.scales);
    commit_copies();
    from.k_tile += count;
    if (count > 0 && from.k_tile == seat.tiles.end) [[unlikely]]
      from = seek(from.item + grid_blocks(), seat);
  }

  [[nodiscard]] NYBBLE_DEVICE int stage_bytes() const {
    return kShape.stage_bytes + kStageTiles * scale_strip_bytes();
  }

  /// Tiles past the end of the wave's part hold anything.
  NYBBLE_DEVICE void read_stage(const Decode& decoder, const uint8_t* stage, int k_tile,
                                OwnChunks<Decode, T> (&tiles)[kStageTiles]) const {
    NYBBLE_UNROLL
    for (int tile = 0; tile < kStageTiles; ++tile) {
      NYBBLE_UNROLL
      for (int c = 0; c < Decode::kChunks; ++c) {
        tiles[tile].codes[c] = at<Chunk>(
            stage, tile * kStripCodeBytes + c * kStripBytes + chunk_offset(chunk_row(), chunk_step()));
      }
      const int run = Decode::scale_tile(p, k_tile + tile) - Decode::scale_tile(p, k_tile);
      tiles[tile].scales = decoder.read_step(stage + kShape.stage_bytes + run * scale_strip_bytes() +
                                                 Decode::scale_offset(p, chunk_row(), chunk_step()),
                                             chunk_row(), chunk_step());
    }
  }

  /// Each wave applies its own weight's scales, and the first of each weight adds the bias. What is left is
  /// to add the waves up.
  NYBBLE_DEVICE void hand_in(const Task& task, const Seat& seat, const Setting& setting, const float* sums,
                             float* partial) const {
    const Piece& piece = joint.pieces[task.spot.piece];
    const bool adds_bias = task.exists && seat.tiles.begin == 0 && piece.ending.bias != nullptr;
    NYBBLE_UNROLL
    for (int side = 0; side < 2; ++side) {
      const int row = chunk_row() + side;
      RowTerms terms{task.exists ? setting.factors[side] * setting.rescaling.restore : 0, 0};
      if (adds_bias)
        terms.bias =
            RowTerms::bias_of(piece, task.matrix, task.spot.row + row) * weight_of(task.group, seat.visit);
      NYBBLE_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (const int token = chunk_step() * 2 + i; token < layout.tokens)
          partial[((seat.share * layout.tokens + token) * layout.strips + seat.strip) * kStripRows + row] =
              terms.finish(sums[side * 2 + i]);
      }
    }
  }

  NYBBLE_DEVICE void finish(const Task& task, const float* partial) const {
    const int rows = p.schedule.tile_rows;
    const int outputs = joint.is_gated() ? rows / 2 : rows;
    NYBBLE_NO_UNROLL
    for (int i = static_cast<int>(thread_index()); i < outputs * layout.tokens;
         i += layout.waves() * kWaveSize) {
      const int token = layout.tokens == 1 ? 0 : i / outputs;
      const JointOutput<kStripRows> output(p, joint, task.first_row, i - token * outputs);
      if (!output.exists()) continue;
      const bool is_finite = output.store(task.group + token, [&](int row) {
        float sum = 0;
        NYBBLE_UNROLL
        for (int share = 0; share < kShape.waves; ++share)
          sum += share < layout.parts * layout.visits ? partial[(share * layout.tokens + token) * rows + row]
                                                      : 0;
        return sum;
      });
      if (is_finite) [[likely]]
        continue;
      output.template mend<typename Decode::Tiled>(task.group + token, layout.visits, [&](int visit) {
        const int matrix = matrix_of(task.group, visit);
        return Visit{matrix < p.w.quantized.matrices, matrix, staged_row(task.group, visit, token), 1,
                     weight_of(task.group, visit)};
      });
    }
  }
};

bool stream_fuses(const Problem& p) {
  return p.fusion->joint.up_row % kStripRows == 0 &&
         (!p.fusion->norm.exists() || InputStaging::takes_norm(p));
}

template <Decoding kDecoding, StreamShape kShape>
std::optional<Plan> plan_stream(const Request& request) {
  constexpr double kChunkCycles = 28;  // of a multiprocessor, to decode and multiply a chunk for each lane...
  constexpr double kLoneCycles = 150;  // ...and of a wave that has it to itself
  constexpr double kItemCycles = 500;
  constexpr double kInputBytesPerCycle = 40;
  constexpr int kTables = kTableBytes<kDecoding>;

  const Problem& p = request.problem;
  const Gpu& gpu = request.gpu;
  const bool visits = p.fusion->visiting != Visiting::kNo;
  // For one matrix, the skinny kernels are quicker.
  if (!visits && !request.is_forced()) return {};
  if (!request.suits_tensor_cores() || p.groups.exist() || p.x.scale.data != nullptr ||
      (kTables > 0 && p.layout.blocks_per_tile > 1) || (!visits && p.tokens > kStreamTokens) ||
      (p.tokens + 1) * request.k_tiles * kTileCols * 2 > 2 * gpu.shared_per_block ||
      kShape.stage_tiles(p.layout) * p.layout.scale_strip_bytes > kMinWaveSize * int{sizeof(Chunk)})
    return {};

  const double chunks = p.layout.code_tile_bytes / double{kChunkPlaneBytes};
  const int side_by_side = p.fusion->joint.pairing == Pairing::kHalves ? 2 : 1;
  const int mixed = p.fusion->visits_per_output();
  // Some GPUs have no room for all of the rings beside the tables.
  const int waves = gpu.shared_per_block < 128 << 10 ? kShape.waves / 2 : kShape.waves;
  std::optional<Plan> best;
  request.for_each_split(waves / (side_by_side * mixed), 1, [&](int parts) {
    const int strips = waves / (parts * mixed * side_by_side) * side_by_side;
    if (strips == 0) return;
    const StreamLayout layout(p, stream_fuses(p), kShape, kTables, strips, parts);
    if (layout.shared_bytes > gpu.shared_per_block) return;
    const int64_t row_tiles = ceil_div(request.rows, strips * kStripRows);
    const int64_t items = row_tiles * layout.groups;
    const int64_t rounds = ceil_div(items, gpu.multiprocessors);
    const double item = real(ceil_div(request.k_tiles, parts)) * chunks *
                            greater(kLoneCycles, layout.waves() * kChunkCycles) +
                        kItemCycles;
    keep_cheaper(best,
                 {.schedule = {.tile_rows = strips * kStripRows,
                               .tile_tokens = kStreamTokens,
                               .row_tiles = static_cast<uint32_t>(row_tiles),
                               .token_tiles = static_cast<uint32_t>(layout.groups)},
                  .blocks = ceil_div(items, rounds),
                  .threads = layout.waves() * kMinWaveSize,
                  .shared_bytes = greater(layout.shared_bytes, gpu.shared_per_multiprocessor / 2),
                  .cycles = overlapped(real(rounds) * item, request.memory_cycles() * layout.groups * mixed) +
                            layout.input.bytes() / kInputBytesPerCycle + 2 * kBlockCycles});
  });
  return best;
}

template <Decoding kDecoding, StreamShape kShape>
void launch_stream(const Problem& p, const Plan& plan, const Stream& stream) {
  const int strips = plan.schedule.tile_rows / kStripRows;
  const int mixed = p.fusion->visits_per_output();
  const StreamLayout layout(p, true, kShape, kTableBytes<kDecoding>, strips,
                            plan.threads / kMinWaveSize / strips / mixed);
  const Grid grid{
      .blocks = plan.blocks, .shared_bytes = plan.shared_bytes, .threads = plan.threads, .overlaps = true};
  with_activation_type(
      p, [&]<class T>(T) { launch(StreamLinear<kDecoding, T, kShape>{p, layout}, grid, stream); });
}

}  // namespace

template <Decoding kDecoding>
Kernels stream_kernels() {
  constexpr StreamShape kShape{.waves = 16, .stage_bytes = 1024, .stages = 4};
  return {Kernel{.name = "stream",
                 .reads = Reads::kPaddedValues,
                 .fuses = stream_fuses,
                 .plan = plan_stream<kDecoding, kShape>,
                 .launch = launch_stream<kDecoding, kShape>}};
}

template Kernels stream_kernels<Decoding::NYBBLE_DECODING>();

}  // namespace nybble::gpu
