#include "gpu/selection.hpp"

#include <cmath>
#include <cstdlib>
#include <utility>

#include "core/fail.hpp"

namespace nybble::gpu {
namespace {

int knob(const char* name, int fallback) {  // TUNING
  const char* value = std::getenv(name);
  return value != nullptr ? std::atoi(value) : fallback;
}

// The model counts one multiprocessor's cycles. Rates are an H100's, and other GPUs are near enough in
// proportion for the choice to come out the same.
constexpr double kMemoryBytesPerCycle = 13;  // each multiprocessor's share
constexpr double kL2BytesPerCycle = 34;
constexpr double kWgmmaProductsPerCycle = 1900;
constexpr double kMmaProductsPerCycle = 1100;
constexpr double kDecodedPerCycle = 44;
constexpr double kClusterBytesPerCycle = 14;
constexpr double kItemCycles = 600;
constexpr double kSplitCycles = 700;
constexpr double kLaunchCycles = 4000;
constexpr int kReservedSharedBytes = 1024;  // for each resident block

class Chooser {
 public:
  Chooser(const Linear& problem, const TileLayout& layout, int table_bytes, const Gpu& gpu, int forced_split)
      : layout_(layout),
        gpu_(gpu),
        table_bytes_(table_bytes),
        forced_split_(forced_split),
        tokens_(problem.tokens),
        rows_(problem.w.encoded.rows),
        k_tiles_(ceil_div(problem.w.encoded.cols, kTileCols)),
        experts_(problem.offsets != nullptr ? problem.w.encoded.matrices : 0),
        groups_(experts_ > 0 ? lesser(experts_, tokens_) : 1),
        row_tile_bytes_(static_cast<double>(layout.code_tile_bytes + layout.scale_tile_bytes()) / kPanelRows) {}

  void consider(const Kernel& kernel) {
    if (kernel.wgmma) consider_wgmma(kernel, *kernel.wgmma);
    else if (kernel.mma) consider_mma(kernel, *kernel.mma);
    else consider_fma(kernel);
  }

  [[nodiscard]] const Choice& best() const { return best_; }

 private:
  /// Tokens that a tile should hold. Experts get room for the spread of an even router.
  [[nodiscard]] int64_t group_tokens() const {
    const double mean = static_cast<double>(tokens_) / static_cast<double>(groups_);
    return experts_ > 1 ? lesser(tokens_, static_cast<int64_t>(mean + 2 * std::sqrt(mean))) : tokens_;
  }

  [[nodiscard]] Schedule schedule(int tile_rows, int tile_tokens, int granule, int split) const {
    // Each expert, and the tokens that none has, can add one tile that is not full.
    const int64_t token_tiles = experts_ > 0 ? lesser(tokens_, tokens_ / tile_tokens + experts_ + 1) : ceil_div(tokens_, tile_tokens);
    const int64_t row_tiles = ceil_div(rows_, tile_rows);
    // A band's weights are about as many bytes as the activations that the GPU works on at once.
    const int64_t band = experts_ > 0 ? row_tiles : lesser<int64_t>(row_tiles, knob("BAND", 4096) / tile_rows);
    return {tile_rows, tile_tokens, granule, split, ceil_div(1 << 16, split), static_cast<uint32_t>(row_tiles),
            static_cast<uint32_t>(token_tiles), static_cast<uint32_t>(band)};
  }

  [[nodiscard]] int64_t likely_items(const Schedule& s) const {
    return s.row_tiles * groups_ * ceil_div(group_tokens(), s.tile_tokens);
  }

  /// Calls `body` with each split worth a look. Every part gets at least `least_tiles` of K.
  template <class Body>
  void for_each_split(int most, int least_tiles, Body&& body) const {
    if (forced_split_ > 0) return body(static_cast<int>(greater<int64_t>(lesser<int64_t>(lesser(forced_split_, most), k_tiles_), 1)));
    for (int split = 1; split == 1 || (split <= most && split * least_tiles <= k_tiles_); split += ceil_div(split, 8)) body(split);
  }

  /// For one tile of K in one block: the slowest of its limits, and a little of what should overlap with it.
  [[nodiscard]] double tile_cycles(int rows, int width, double products_per_cycle, double x_share) const {
    const double weights = rows * kTileCols;
    const double loaded = static_cast<double>(lesser<int64_t>(width, tokens_)) * kTileCols * 2 * x_share + rows * row_tile_bytes_;
    const double multiply = weights * width / products_per_cycle;
    const double decode = weights / kDecodedPerCycle;
    return greater(greater(multiply, decode) + 0.15 * lesser(multiply, decode), loaded / kL2BytesPerCycle);
  }

  [[nodiscard]] double memory_cycles() const {
    return static_cast<double>(groups_ * rows_ * k_tiles_) * row_tile_bytes_ / (kMemoryBytesPerCycle * gpu_.multiprocessors);
  }

  /// Of a split that goes through memory and a second kernel.
  [[nodiscard]] double summing_cycles(int split) const {
    if (split == 1) return 0;
    return kLaunchCycles + static_cast<double>(tokens_ * rows_ * split) * 8 / (kMemoryBytesPerCycle * gpu_.multiprocessors);
  }

  void offer(Choice choice, double working_cycles, double other_cycles) {
    if (choice.schedule.items() * choice.schedule.split > std::numeric_limits<int>::max()) return;
    // Between choices that memory bounds alike, the one with more to spare catches up sooner.
    choice.cycles = greater(working_cycles, memory_cycles()) + 0.1 * working_cycles + other_cycles;
    if (best_.kernel == nullptr || choice.cycles < best_.cycles) best_ = choice;
  }

  /// Enough to keep memory busy between one kernel's last load and the next one's first.
  [[nodiscard]] int prefetch_tiles(int64_t blocks, int rows) const {
    if (experts_ > 0 || !gpu_.overlaps_launches) return 0;
    const double bytes = 1024.0 * knob("PREFETCH", 64) * gpu_.multiprocessors;
    return static_cast<int>(bytes / (static_cast<double>(blocks * rows) * row_tile_bytes_));
  }

  void consider_wgmma(const Kernel& kernel, WgmmaShape shape) {
    const int fewest_tiles = static_cast<int>(ceil_div(group_tokens(), shape.tokens));
    int previous = 0;
    // More and narrower tiles can fill the GPU where the fewest do not.
    for (int64_t tiles = fewest_tiles; tiles <= fewest_tiles + 3; ++tiles) {
      const int width = knob("WIDTH", static_cast<int>(round_up(ceil_div(group_tokens(), tiles), shape.granule)));
      if (std::exchange(previous, width) == width) continue;
      for_each_split(kMaxClusterSize, 4, [&](int split) {
        const int forced = knob("MULTICAST", 0);
        const bool may = split == 1 && shape.tokens > 128 && rows_ > shape.rows();
        if (forced != 2 || !may) consider_wgmma(kernel, shape, width, split, 1);
        if (may && forced != 1) consider_wgmma(kernel, shape, width, split, 2);
      });
    }
  }

  void consider_wgmma(const Kernel& kernel, WgmmaShape shape, int width, int split, int multicast) {
    Choice choice{&kernel, schedule(shape.rows() * multicast, width, shape.granule, split)};
    const int fixed_bytes = shape.header_bytes() + table_bytes_;
    const int stage_bytes = shape.stage_bytes(layout_, width);
    const auto stages_for = [&](int blocks) {
      return lesser((gpu_.shared_per_multiprocessor / blocks - kReservedSharedBytes - fixed_bytes) / stage_bytes, kMaxWgmmaStages);
    };
    const int resident = knob("RESIDENT", stages_for(shape.blocks_per_multiprocessor) >= 3 ? shape.blocks_per_multiprocessor : 1);
    const int stages = lesser(stages_for(resident), knob("STAGES", 99));
    const int sums_bytes = split == 1 ? 0 : round_up(shape.groups * 4 * width / 8, split) * 512;
    const int clusters = gpu_.clusters.at(split * multicast);
    if (clusters == 0 || stages < 2) return;

    const int64_t items = likely_items(choice.schedule);
    const int64_t waves = ceil_div(items, clusters);
    int64_t launched = choice.schedule.items();
    if (split == 1) launched = experts_ > 0 ? lesser<int64_t>(launched, int64_t{clusters} * resident) : ceil_div(items, ceil_div(items, clusters * knob("DOUBLE", 1)));
    choice.launch = {.blocks = launched * split * multicast, .stages = stages, .multicast = multicast,
                     .shared_bytes = fixed_bytes + greater(stages * stage_bytes, sums_bytes)};
    choice.prefetch_tiles = prefetch_tiles(choice.launch.blocks, shape.rows());

    const double loop = static_cast<double>(ceil_div(k_tiles_, split)) * tile_cycles(shape.rows(), width, kWgmmaProductsPerCycle, 1.0 / multicast);
    const double ending = split == 1 ? width * 8.0 : kSplitCycles + sums_bytes / kClusterBytesPerCycle;
    offer(choice, static_cast<double>(waves) * loop, static_cast<double>(waves) * (kItemCycles + ending) + (resident == 1 ? 2000 : 0));
  }

  void consider_mma(const Kernel& kernel, MmaShape shape) {
    const int ring_bytes = shape.stages * shape.stage_bytes(layout_);
    for_each_split(32, 8, [&](int split) {
      Choice choice{&kernel, schedule(shape.rows(), shape.tokens, 8, split)};
      const int64_t blocks = likely_items(choice.schedule) * split;
      const int64_t part_tiles = ceil_div(k_tiles_, split);
      // Many blocks fill a multiprocessor by themselves; a few need all their teams.
      const int wanted = knob("TEAMS", blocks > 2 * gpu_.multiprocessors ? ceil_div(shape.max_teams, 2) : shape.max_teams);
      const int teams = static_cast<int>(lesser<int64_t>(lesser(wanted, (gpu_.shared_per_block - table_bytes_) / ring_bytes), part_tiles));
      if (teams == 0) return;
      choice.launch = {.blocks = choice.schedule.items() * split, .teams = teams, .shared_bytes = table_bytes_ + teams * ring_bytes};
      choice.prefetch_tiles = prefetch_tiles(blocks, shape.rows());
      const auto waves = static_cast<double>(ceil_div(blocks, gpu_.multiprocessors));
      offer(choice, waves * static_cast<double>(part_tiles) * 1.3 * tile_cycles(shape.rows(), shape.tokens, kMmaProductsPerCycle, 1),
            waves * kItemCycles + summing_cycles(split));
    });
  }

  void consider_fma(const Kernel& kernel) {
    constexpr int kResident = 4;
    constexpr double kTileCycles = 5000;
    for_each_split(32, 2, [&](int split) {
      Choice choice{&kernel, schedule(kPanelRows, kFmaTokens, 8, split)};
      choice.launch = {.blocks = choice.schedule.items() * split};
      const int64_t waves = ceil_div(likely_items(choice.schedule) * split, kResident * gpu_.multiprocessors);
      offer(choice, static_cast<double>(waves * ceil_div(k_tiles_, split)) * kTileCycles, summing_cycles(split));
    });
  }

  const TileLayout& layout_;
  const Gpu& gpu_;
  int table_bytes_;
  int forced_split_;
  int64_t tokens_;
  int64_t rows_;
  int64_t k_tiles_;
  int64_t experts_;  ///< 0 for a plain `linear`.
  int64_t groups_;   ///< Matrices that are likely to have tokens.
  double row_tile_bytes_;
  Choice best_;
};

}  // namespace

Choice choose(const Linear& problem, const TileLayout& layout, std::optional<Decoding> decoding, const Gpu& gpu,
              const detail::Overrides& overrides) {
  Chooser chooser(problem, layout, decoding ? table_bytes(*decoding) : 0, gpu, overrides.split_k);
  const Kernel& general = kernel_table().back();
  bool named = false;
  for (const Kernel& kernel : kernel_table()) {
    if (!kernel.runs_on(gpu) || !kernel.name.starts_with(overrides.kernel)) continue;
    named = true;
    const bool superseded = kernel.mma && gpu.has_wgmma && overrides.kernel.empty();
    if (decoding && &kernel != &general && !superseded) chooser.consider(kernel);
  }
  if (!named) fail("{} has no kernel named {:?}; `nybble info` lists its kernels", gpu.name, overrides.kernel);
  if (chooser.best().kernel == nullptr) chooser.consider(general);
  if (chooser.best().kernel == nullptr) fail("the result has too many tiles for one launch; multiply in pieces");
  if (knob("SHOW", 0)) {  // TUNING
    const Choice& c = chooser.best();
    fmt::print("{} w{} s{} c{} b{} st{} t{} pf{} {:.1f}us", c.kernel->name, c.schedule.tile_tokens, c.schedule.split, c.launch.multicast, c.launch.blocks, c.launch.stages, c.launch.teams, c.prefetch_tiles, c.cycles / 1750);
  }
  return chooser.best();
}

}  // namespace nybble::gpu
