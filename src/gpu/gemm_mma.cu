// c[M, N] = a[M, K] * b[K, N] on mma.sync, where one operand has the 16-bit type T and the other has T or 8
// bits.
//
// Tile     kShape.rows x kShape.cols, kShape.depth of K at a time, among four waves.
// Stages   The next tile of each operand waits in registers while this one is multiplied. It then goes to
// shared
//          memory, widened to T but not transposed: the load of a fragment transposes if it must. So one
//          kernel serves all four layouts.
// Needs    Each run of adjacent elements aligned to a unit of 8, and padded to whole units with zeros.

#include "gpu/gemm.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

constexpr int kGemmThreads = 4 * kWaveSize;
constexpr int kUnit = 8;

// Bound by the traffic of b: keep many bytes in flight.
constexpr GemmShape kFewRows{.rows = 16, .cols = 128, .depth = 128, .resident = 3};
// Bound by shared memory: each wave takes 64 x 64, to use every fragment four times.
constexpr GemmShape kManyRows{.rows = 128, .cols = 128, .depth = 32, .resident = 2};

/// An 8-bit float's fields, moved into those of T, are worth it but for a power of two. That fails only for
/// the rare bytes that are not finite in one of the two types.
struct Widening {
  struct Pattern {
    uint32_t mask, bits;  ///< In each of four bytes.
  };

  uint32_t shift_multiplier = 0;
  uint32_t field_mask = 0;
  uint32_t factor = 0;  ///< A pair.
  int patterns = 0;
  std::array<Pattern, 2> rare{};

  template <class Element, class T>
  static Widening of() {
    constexpr bool kIsHalf = std::is_same_v<T, Float16>;
    constexpr int kShift = (kIsHalf ? 10 : 7) - Element::kMantissaBits;
    constexpr bool kIsFnuz = Element::kNanCode == Element::kSignBit;
    Widening result{1U << kShift, (0x8000U | 0x7FU << kShift) * 0x10001U,
                    T::encode(power_of_two((kIsHalf ? 15 : 127) - Element::kBias)) * 0x10001U};
    const auto add = [&](uint32_t mask, uint32_t bits) {
      result.rare.at(result.patterns++) = {mask * 0x01010101U, bits * 0x01010101U};
    };
    if (kIsFnuz) add(0xFF, 0x80);
    if (std::is_same_v<Element, E4M3>) add(0x7F, 0x7F);
    // E5M2 is float16's upper byte, infinity and NaN included.
    if (Element::kExponentBits == 5 && kIsFnuz == kIsHalf) add(0x7C, 0x7C);
    return result;
  }

  template <class T>
  [[nodiscard]] NYBBLE_DEVICE Chunk apply(uint64_t bytes) const {
    const auto place = [&](uint32_t pair) {
      return multiply_pairs<T>(pair * shift_multiplier & field_mask, factor);
    };
    const auto low = static_cast<uint32_t>(bytes);
    const auto high = static_cast<uint32_t>(bytes >> 32);
    return {{place(widen_signed_bytes<0>(low)), place(widen_signed_bytes<1>(low)),
             place(widen_signed_bytes<0>(high)), place(widen_signed_bytes<1>(high))}};
  }

  template <int kCount>
  [[nodiscard]] NYBBLE_DEVICE bool meets_rare_byte(const uint64_t (&units)[kCount]) const {
    uint32_t zero_bytes = 0;
    NYBBLE_NO_UNROLL
    for (int p = 0; p < patterns; ++p) {
      const Pattern pattern = rare[p];
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kCount; ++i) {
        const uint32_t distance =
            (static_cast<uint32_t>(units[i / 2] >> i % 2 * 32) & pattern.mask) ^ pattern.bits;
        zero_bytes |= (distance - 0x01010101) & ~distance;
      }
    }
    return (zero_bytes & 0x80808080) != 0;
  }
};

/// Moves one operand's tiles to shared memory, and from there to fragments. A tile is runs of adjacent
/// elements. A thread holds the same unit of every so many runs.
template <class T, int kElementBytes, int kLines, int kDepth>
class Stager {
 public:
  static constexpr int kUnits = kLines * kDepth / kUnit / kGemmThreads;
  /// One unit of padding puts eight neighbouring runs in different banks.
  static constexpr int kBytes = (kLines * kDepth + greater(kLines, kDepth) * kUnit) * 2;

  NYBBLE_DEVICE Stager(const Operand& operand, int64_t depth, int64_t first_line)
      : o_(operand), depth_(depth), first_line_(first_line) {}

  NYBBLE_DEVICE void fetch(int64_t first_k) {
    const Place place = place_at(first_k);
    const auto* from = static_cast<const uint8_t*>(o_.data) + place.index * kElementBytes;
    NYBBLE_UNROLL
    for (int i = 0; i < kUnits; ++i, from += run_step() * o_.stride * kElementBytes) {
      units_[i] = i * run_step() < place.runs_left ? at<Unit>(from) : Unit{};
    }
  }

  /// What `fetch(first_k)` loaded.
  NYBBLE_DEVICE void stage(uint8_t* tile, int64_t first_k, const Widening& widening) const {
    uint8_t* to = tile + first_run() * pitch() + unit_in_run() * sizeof(Chunk);
    NYBBLE_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      if constexpr (kElementBytes == 2) {
        at<Chunk>(to, i * run_step() * pitch()) = units_[i];
      } else {
        at<Chunk>(to, i * run_step() * pitch()) = widening.apply<T>(units_[i]);
      }
    }
    if constexpr (kElementBytes == 1) {
      if (widening.meets_rare_byte(units_)) stage_one_by_one(to, place_at(first_k));
    }
  }

  /// kCount times 16 lines x 16 of K, each as mma's left operand.
  template <int kCount>
  NYBBLE_DEVICE void load_fragments(const uint8_t* tile, int line, int k, Chunk (&fragments)[kCount]) const {
    const int lane = lane_index();
    line += lane / 8 % 2 * 8;
    k += lane / 16 * 8;
    if (o_.k_is_adjacent) {
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i)
        fragments[i] = load_matrices(tile + ((line + i * 16 + lane % 8) * (kDepth + kUnit) + k) * 2);
    } else {
      NYBBLE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        fragments[i] =
            load_transposed_matrices(tile + ((k + lane % 8) * (kLines + kUnit) + line + i * 16) * 2);
      }
    }
  }

 private:
  using Unit = std::conditional_t<kElementBytes == 2, Chunk, uint64_t>;

  /// Of a thread's first unit.
  struct Place {
    int64_t index;
    int runs_left;
  };

  /// `value` for runs along K, or else for runs across lines.
  template <class Value>
  [[nodiscard]] NYBBLE_DEVICE int by_run_units(Value value) const {
    return static_cast<int>(o_.k_is_adjacent ? value(kDepth / kUnit) : value(kLines / kUnit));
  }
  [[nodiscard]] NYBBLE_DEVICE int first_run() const {
    return by_run_units([](int units) { return thread_index() / units; });
  }
  [[nodiscard]] NYBBLE_DEVICE int unit_in_run() const {
    return by_run_units([](int units) { return thread_index() % units; });
  }
  [[nodiscard]] NYBBLE_DEVICE int run_step() const {
    return by_run_units([](int units) { return kGemmThreads / units; });
  }
  [[nodiscard]] NYBBLE_DEVICE int pitch() const {
    return by_run_units([](int units) { return (units + 1) * sizeof(Chunk); });
  }

  [[nodiscard]] NYBBLE_DEVICE Place place_at(int64_t first_k) const {
    const int64_t run = (o_.k_is_adjacent ? first_line_ : first_k) + first_run();
    const int64_t in_run = (o_.k_is_adjacent ? first_k : first_line_) + unit_in_run() * kUnit;
    const int64_t runs_left = (o_.k_is_adjacent ? o_.lines : depth_) - run;
    const bool exists = in_run < (o_.k_is_adjacent ? depth_ : o_.lines);
    return {run * o_.stride + in_run,
            exists ? static_cast<int>(lesser<int64_t>(runs_left, kLines + kDepth)) : 0};
  }

  NYBBLE_DEVICE void stage_one_by_one(uint8_t* to, Place place) const {
    NYBBLE_NO_UNROLL
    for (int i = 0; i < kUnits * kUnit && i / kUnit * run_step() < place.runs_left; ++i) {
      const int run = i / kUnit * run_step();
      const float value = o_.value(place.index + run * o_.stride + i % kUnit);
      at<uint16_t>(to, run * pitch() + i % kUnit * 2) = static_cast<uint16_t>(round_pair<T>(value, 0));
    }
  }

  const Operand& o_;
  int64_t depth_;
  int64_t first_line_;
  Unit units_[kUnits];
};

template <class T, int kBytesOfA, int kBytesOfB, GemmShape kShape>
struct MmaGemm {
  using A = Stager<T, kBytesOfA, kShape.rows, kShape.depth>;
  using B = Stager<T, kBytesOfB, kShape.cols, kShape.depth>;

  static constexpr int kThreads = kGemmThreads;
  static constexpr int kBlocksPerMultiprocessor = kShape.resident;
  static constexpr int kRowWaves = kShape.rows > 16 ? 2 : 1;
  static constexpr int kRowFragments = kShape.rows / kRowWaves / 16;
  static constexpr int kColFragments = kShape.cols / (4 / kRowWaves) / 16;
  static constexpr int kProducts = kRowFragments * kColFragments * 2;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;
  static constexpr int kStages = kShape.rows > 16 ? 2 : 1;
  static constexpr int kSharedBytes = kStages * kStageBytes;

  GemmGrid p;
  Widening widening;

  NYBBLE_DEVICE void operator()() const {
    const GemmTile tile = p.tile({kShape.rows, kShape.cols});
    const int wave = static_cast<int>(thread_index()) / kWaveSize;
    const int row = wave % kRowWaves * kRowFragments * 16;
    const int col = wave / kRowWaves * kColFragments * 16;
    A a(p.a, p.depth, tile.first_row);
    B b(p.b, p.depth, tile.first_col);
    release_successor();
    wait_for_predecessor();
    a.fetch(tile.first_k);
    b.fetch(tile.first_k);

    float sums[kProducts][4] = {};
    int stage = 0;
    for (int64_t first_k = tile.first_k; first_k < tile.end_k;
         first_k += kShape.depth, stage = (stage + 1) % kStages) {
      uint8_t* staged_a = shared_memory() + stage * kStageBytes;
      uint8_t* staged_b = staged_a + A::kBytes;
      if (kStages == 1) sync_block();
      a.stage(staged_a, first_k, widening);
      b.stage(staged_b, first_k, widening);
      if (first_k + kShape.depth < tile.end_k) {
        a.fetch(first_k + kShape.depth);
        b.fetch(first_k + kShape.depth);
      }
      sync_block();
      NYBBLE_UNROLL
      for (int k = 0; k < kShape.depth; k += 16) {
        Chunk left[kRowFragments];
        Chunk right[kColFragments];
        a.load_fragments(staged_a, row, k, left);
        b.load_fragments(staged_b, col, k, right);
        NYBBLE_UNROLL
        for (int i = 0; i < kProducts; ++i) {
          const uint32_t* words = right[i / 2 % kColFragments].word + i % 2;
          mma_16x8x16<T>(sums[i], left[i / 2 / kColFragments], words[0], words[2]);
        }
      }
    }

    // Through local memory, so that one copy of the code for every output type serves all the sums.
    float spilled[kProducts * 2][2];
    NYBBLE_UNROLL
    for (int i = 0; i < kProducts * 4; ++i) spilled[i / 2][i % 2] = sums[i / 4][i % 4];
    NYBBLE_NO_UNROLL
    for (int i = 0; i < kProducts * 2; ++i) {
      p.store(tile.part, tile.first_row + row + i / 4 / kColFragments * 16 + i % 2 * 8 + lane_index() / 4,
              tile.first_col + col + i / 2 % (2 * kColFragments) * 8 + lane_index() % 4 * 2, spilled[i][0],
              spilled[i][1]);
    }
  }
};

/// Points `operand` at a padded copy, unless it is already in whole, aligned units.
std::shared_ptr<void> make_whole_units(Operand& operand, int64_t depth, const Stream& stream) {
  const int64_t runs = operand.k_is_adjacent ? operand.lines : depth;
  const int64_t length = operand.k_is_adjacent ? depth : operand.lines;
  const int64_t size = size_of(operand.dtype);
  if (length % kUnit == 0 && operand.stride % kUnit == 0 && is_aligned(operand.data, kUnit * size)) return {};
  const int64_t stride = round_up(length, kUnit);
  std::shared_ptr<void> memory = stream.zeroed_scratch(runs * stride * size);
  copy(Tensor(operand.data, operand.dtype, {runs, length}, {}, {operand.stride, 1}),
       Tensor(memory.get(), operand.dtype, {runs, length}, {}, {stride, 1}), stream);
  operand.data = memory.get();
  operand.stride = stride;
  return memory;
}

template <class T, int kBytesOfA, int kBytesOfB>
void run_with_sizes(const Gemm& problem, const Widening& widening, const Stream& stream) {
  const auto run = [&]<class Kernel>(std::type_identity<Kernel>, GemmShape shape) {
    run_gemm(problem, shape, stream, [&](const GemmGrid& grid, int64_t blocks) {
      launch(Kernel{grid, widening},
             {.blocks = blocks, .shared_bytes = Kernel::kSharedBytes, .overlaps = true}, stream);
    });
  };
  // The tiles of a few rows each read all of b, but find it in the cache.
  if (problem.a.lines <= 3 * kFewRows.rows)
    return run(std::type_identity<MmaGemm<T, kBytesOfA, kBytesOfB, kFewRows>>(), kFewRows);
  run(std::type_identity<MmaGemm<T, kBytesOfA, kBytesOfB, kManyRows>>(), kManyRows);
}

template <class T>
void run_with_type(const Gemm& problem, const Stream& stream) {
  const auto widening = [](DType dtype) {
    return visit_float8(dtype, [](auto element) { return Widening::of<decltype(element), T>(); });
  };
  if (is_float8(problem.a.dtype)) return run_with_sizes<T, 1, 2>(problem, widening(problem.a.dtype), stream);
  if (is_float8(problem.b.dtype)) return run_with_sizes<T, 2, 1>(problem, widening(problem.b.dtype), stream);
  run_with_sizes<T, 2, 2>(problem, {}, stream);
}

}  // namespace

bool gemm_mma(const Gemm& problem, const Stream& stream) {
  const DType wide = is_float8(problem.a.dtype) ? problem.b.dtype : problem.a.dtype;
  if (size_of(wide) != 2 || (problem.b.dtype != wide && !is_float8(problem.b.dtype)) || problem.depth == 0)
    return false;
  Gemm padded = problem;
  const std::shared_ptr<void> a = make_whole_units(padded.a, problem.depth, stream);
  const std::shared_ptr<void> b = make_whole_units(padded.b, problem.depth, stream);
  wide == DType::kBFloat16 ? run_with_type<BFloat16>(padded, stream) : run_with_type<Float16>(padded, stream);
  return true;
}

}  // namespace nybble::gpu
