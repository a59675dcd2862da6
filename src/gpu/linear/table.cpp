#include "gpu/linear/kernel.hpp"

#include <cmath>

#include "core/fail.hpp"

namespace nybble::gpu {
namespace {

// The model counts one multiprocessor's cycles. Its rates were measured on an H100; other GPUs are taken to
// be near enough in proportion.
constexpr double kMemoryBytesPerCycle = 13;  // each multiprocessor's share
constexpr double kLoadCycles = 1000;         // a load's latency while memory is busy
constexpr double kLaunchCycles = 4000;
constexpr double kFindExpertCycles = 3800;
constexpr int kReservedSharedBytes = 1024;  // for each resident block

constexpr double real(int64_t n) { return static_cast<double>(n); }

/// Two limits that overlap, though not perfectly.
double overlapped(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

class Chooser {
 public:
  Chooser(const Linear& problem, const TileLayout& layout, int table_bytes, const Gpu& gpu, int forced_split)
      : layout_(layout),
        gpu_(gpu),
        table_bytes_(table_bytes),
        forced_split_(forced_split),
        tokens_(problem.tokens),
        rows_(problem.w.quantized.rows),
        k_tiles_(ceil_div(problem.w.quantized.cols, kTileCols)),
        experts_(problem.offsets != nullptr ? problem.w.quantized.matrices : 0),
        groups_(experts_ > 0 ? lesser(experts_, tokens_) : 1),
        row_tile_bytes_(static_cast<double>(layout.code_tile_bytes + layout.scale_tile_bytes()) /
                        kPanelRows) {}

  /// Rules out most of the table at a glance, which keeps selection cheap.
  [[nodiscard]] bool is_plausible(const Kernel& kernel) const {
    const int64_t tokens = group_tokens();
    if (kernel.skinny)
      return tokens <= (kernel.skinny->tokens == 8 ? 8 : 48) && (kernel.skinny->tokens == 8 || tokens > 8);
    if (kernel.wgmma)
      return kernel.wgmma->tokens < 2 * greater<int64_t>(tokens, 16) &&
             kernel.wgmma->tokens * 8 >= lesser<int64_t>(tokens, 1024);
    return !gpu_.has_wgmma;
  }

  void consider(const Kernel& kernel) {
    if (kernel.wgmma)
      consider_wgmma(kernel, *kernel.wgmma);
    else if (kernel.skinny)
      consider_skinny(kernel, *kernel.skinny);
    else if (kernel.mma)
      consider_mma(kernel, *kernel.mma);
    else if (kernel.matrix)
      consider_matrix(kernel, *kernel.matrix);
    else
      consider_fma(kernel);
  }

  [[nodiscard]] const Choice& best() const { return best_; }

 private:
  /// Tokens that a tile should hold. Experts get room for the spread of an even router.
  [[nodiscard]] int64_t group_tokens() const {
    const double mean = static_cast<double>(tokens_) / static_cast<double>(groups_);
    return experts_ > 1 ? lesser(tokens_, static_cast<int64_t>(mean + 1.5 * std::sqrt(mean - 1))) : tokens_;
  }

  [[nodiscard]] Schedule schedule(int tile_rows, int tile_tokens, int split) const {
    // Each expert, and the tokens that none has, can add one tile that is not full.
    const int64_t token_tiles =
        experts_ > 0 ? lesser(tokens_, tokens_ / tile_tokens + experts_ + 1) : ceil_div(tokens_, tile_tokens);
    const int64_t row_tiles = ceil_div(rows_, tile_rows);
    // A band's weights are about as many bytes as the activations that the GPU works on at once.
    const int64_t band = experts_ > 0 ? row_tiles : lesser<int64_t>(row_tiles, 4096 / tile_rows);
    return {tile_rows,
            tile_tokens,
            split,
            ceil_div(1 << 16, split),
            static_cast<uint32_t>(row_tiles),
            static_cast<uint32_t>(token_tiles),
            static_cast<uint32_t>(band)};
  }

  [[nodiscard]] int64_t likely_items(const Schedule& s) const {
    return s.row_tiles * groups_ * ceil_div(group_tokens(), s.tile_tokens);
  }

  /// Calls `body` with each split worth a look. Every part gets at least `least_tiles` of K.
  template <class Body>
  void for_each_split(int most, int least_tiles, Body&& body) const {
    if (forced_split_ > 0)
      return body(
          static_cast<int>(greater<int64_t>(lesser<int64_t>(lesser(forced_split_, most), k_tiles_), 1)));
    for (int split = 1; split == 1 || (split <= most && split * least_tiles <= k_tiles_);
         split += ceil_div(split, 8))
      body(split);
  }

  /// To read the weights once.
  [[nodiscard]] double memory_cycles() const {
    return real(groups_ * rows_ * k_tiles_) * row_tile_bytes_ / (kMemoryBytesPerCycle * gpu_.multiprocessors);
  }

  /// Of a split that goes through memory and a second kernel.
  [[nodiscard]] double summing_cycles(int split) const {
    if (split == 1) return 0;
    return kLaunchCycles + real(tokens_ * rows_ * split) * 8 / (kMemoryBytesPerCycle * gpu_.multiprocessors);
  }

  void offer(const Kernel& kernel, const Schedule& s, const Launch& launch, double cycles) {
    if (s.items() * s.split > std::numeric_limits<int>::max()) return;
    if (best_.kernel == nullptr || cycles < best_.cycles) best_ = {&kernel, s, launch, cycles};
  }

  void consider_wgmma(const Kernel& kernel, WgmmaShape shape) {
    for_each_split(kMaxClusterSize, 4, [&](int split) {
      for (int resident = 1; resident <= shape.most_resident(); ++resident)
        consider_wgmma(kernel, shape, split, resident);
    });
  }

  void consider_wgmma(const Kernel& kernel, WgmmaShape shape, int split, int resident) {
    const Schedule s = schedule(shape.rows(), shape.tokens, split);
    const int64_t items = likely_items(s);
    const int clusters = gpu_.clusters.at(split);
    // A lone block takes all of shared memory: given room, the GPU doubles blocks up and leaves others idle.
    if (resident > 1 && (items * split * 4 < gpu_.multiprocessors * 5 || (split > 1 && split % 2 == 1)))
      return;
    const int fixed_bytes = shape.header_bytes() + table_bytes_;
    const int stage_bytes = shape.stage_bytes(layout_);
    const int room = gpu_.shared_per_multiprocessor / resident - kReservedSharedBytes - fixed_bytes;
    const int stages = lesser(room / stage_bytes, kMaxWgmmaStages);
    const int sums_bytes = split == 1 ? 0 : round_up(shape.groups * shape.tokens / 2, split) * 512;
    if (clusters == 0 || stages < 3) return;

    const int64_t slots = int64_t{clusters} * resident;
    int64_t launched = s.items();
    if (split == 1)
      launched = experts_ > 0 ? lesser(launched, slots) : ceil_div(items, ceil_div(items, slots));

    // A second block fills some of the gaps that the first one leaves between its wgmmas.
    const double multiply = (225 + 3.65 * shape.tokens) * (resident == 1 ? 1 : 0.92);
    const double look_up = table_bytes_ == 0 ? 0 : resident == 1 ? 500 : 380;
    const double tile = overlapped(multiply, look_up);
    const double ending =
        split == 1 ? 500 + 4.5 * shape.tokens : 3500 + 33.0 * shape.tokens * (split - 1) / split;
    const double rounds = real(ceil_div(items, clusters));
    const double exposed_endings = resident > 1 ? 0.6 + 0.4 * rounds : split > 1 ? 2 * rounds - 1 : rounds;
    const double cycles = overlapped(rounds * real(ceil_div(k_tiles_, split)) * tile, memory_cycles()) +
                          exposed_endings * ending + 2000 + (experts_ > 0 ? kFindExpertCycles : 0);
    offer(kernel, s,
          {.blocks = launched * split,
           .stages = stages,
           .shared_bytes = fixed_bytes + greater(stages * stage_bytes, sums_bytes)},
          cycles);
  }

  void consider_skinny(const Kernel& kernel, SkinnyShape shape) {
    if (table_bytes_ > 0 && layout_.blocks_per_tile > 1) return;
    for_each_split(32, 32, [&](int split) {
      const Schedule s = schedule(shape.rows(), shape.tokens, split);
      const int64_t blocks_each = ceil_div(likely_items(s) * split, gpu_.multiprocessors);
      const double chunks = layout_.code_tile_bytes / double{kChunkPlaneBytes};
      const double latency = kLoadCycles / std::ceil(shape.depth / chunks);
      // Four strips of 8-bit codes do not fit the registers.
      const double spills = shape.strips * chunks > 4 ? 2 : 1;
      const double wave_tile = spills * (shape.rows() * (0.8 * chunks + shape.tokens / 32.0) + shape.tokens);
      // Activations that every block reads again crowd the weights in L2.
      const double memory = memory_cycles() * (shape.tokens > 8 ? 1.08 : 1);
      // With room for two, the GPU would double blocks up even when each could have a multiprocessor.
      for (int waves = blocks_each == 1 ? SkinnyShape::kMaxWaves : 4; waves <= SkinnyShape::kMaxWaves;
           waves *= 2) {
        const int shared_bytes = table_bytes_ + waves * shape.wave_bytes();
        const int fit = lesser(SkinnyShape::kMaxWaves / waves,
                               gpu_.shared_per_multiprocessor / (shared_bytes + kReservedSharedBytes));
        if (fit == 0) continue;
        const int64_t resident = lesser<int64_t>(fit, blocks_each);
        const double loop =
            real(ceil_div(k_tiles_, split * waves)) * std::hypot(latency, real(resident * waves) * wave_tile);
        const double edges =
            2000 + table_bytes_ / 40.0 + (experts_ > 0 ? kFindExpertCycles * kPanelRows / shape.rows() : 0);
        const double cycles = overlapped(real(ceil_div(blocks_each, resident)) * (loop + edges), memory) +
                              (fit == 1 ? 1500 : 300) + summing_cycles(split);
        offer(kernel, s, {.blocks = s.items() * split, .teams = waves, .shared_bytes = shared_bytes}, cycles);
      }
    });
  }

  void consider_mma(const Kernel& kernel, MmaShape shape) {
    constexpr double kProductsPerCycle = 800;  // with eight waves at work
    const int ring_bytes = shape.stages * shape.stage_bytes(layout_);
    for_each_split(32, 8, [&](int split) {
      const Schedule s = schedule(shape.rows(), shape.tokens, split);
      const int64_t blocks_each = ceil_div(likely_items(s) * split, gpu_.multiprocessors);
      const int64_t tiles = ceil_div(k_tiles_, split);
      const int most_teams = lesser(shape.max_teams, (gpu_.shared_per_block - table_bytes_) / ring_bytes);
      const auto teams = static_cast<int>(
          lesser(lesser<int64_t>(most_teams, tiles), ceil_div(shape.max_teams, blocks_each)));
      if (teams == 0) return;
      const int shared_bytes = table_bytes_ + teams * ring_bytes;
      const int64_t resident = lesser<int64_t>(
          blocks_each, gpu_.shared_per_multiprocessor / (shared_bytes + kReservedSharedBytes));
      const double busy = std::sqrt(lesser(real(resident * teams * shape.row_waves) / 8, 1.0));
      const double tile = shape.rows() * kTileCols * (shape.tokens + 24) / (kProductsPerCycle * busy);
      const double cycles = overlapped(real(blocks_each) * (real(tiles) * tile + 2000), memory_cycles()) +
                            kLaunchCycles + summing_cycles(split);
      offer(kernel, s, {.blocks = s.items() * split, .teams = teams, .shared_bytes = shared_bytes}, cycles);
    });
  }

  /// No AMD GPU has been timed: these rates come from counting instructions.
  void consider_matrix(const Kernel& kernel, MatrixShape shape) {
    constexpr double kWavesAtOnce = 4;
    const double wave_tile = 400 + 8 * shape.tokens;
    for_each_split(32, 4 * shape.teams, [&](int split) {
      const Schedule s = schedule(shape.rows(), shape.tokens, split);
      const int64_t waves_each = ceil_div(likely_items(s) * split, gpu_.multiprocessors) * shape.waves();
      const double loop = real(ceil_div(k_tiles_, split * shape.teams)) *
                          overlapped(kLoadCycles, real(waves_each) / kWavesAtOnce * wave_tile);
      offer(kernel, s,
            {.blocks = s.items() * split, .shared_bytes = greater(table_bytes_, shape.sums_bytes())},
            overlapped(loop, memory_cycles()) + summing_cycles(split));
    });
  }

  void consider_fma(const Kernel& kernel) {
    constexpr int kResident = 4;
    constexpr double kTileCycles = 5000;
    for_each_split(32, 2, [&](int split) {
      const Schedule s = schedule(kPanelRows, kFmaTokens, split);
      const int64_t rounds = ceil_div(likely_items(s) * split, kResident * gpu_.multiprocessors);
      offer(kernel, s, {.blocks = s.items() * split},
            real(rounds * ceil_div(k_tiles_, split)) * kTileCycles + summing_cycles(split));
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

Choice choose(const Linear& problem, const TileLayout& layout, std::optional<Decoding> decoding,
              const Gpu& gpu, const detail::Overrides& overrides) {
  Chooser chooser(problem, layout, decoding ? table_bytes(*decoding) : 0, gpu, overrides.split_k);
  const Kernel& general = kernel_table().back();
  bool named = false;
  for (const Kernel& kernel : kernel_table()) {
    if (!kernel.runs_on(gpu) || !kernel.name.starts_with(overrides.kernel)) continue;
    named = true;
    if (decoding && &kernel != &general && (!overrides.kernel.empty() || chooser.is_plausible(kernel)))
      chooser.consider(kernel);
  }
  if (!named)
    fail("{} has no kernel named {:?}; `nybble info` lists its kernels", gpu.name, overrides.kernel);
  if (chooser.best().kernel == nullptr) chooser.consider(general);
  if (chooser.best().kernel == nullptr)
    fail("the result has too many tiles for one launch; multiply in pieces");
  return chooser.best();
}

}  // namespace nybble::gpu
