// An optimizer's step, for many parameters in two launches. The first counts the step and works out each
// parameter's Coefficients; the second reads and writes every element once.
//
// Table    The parameters travel in the kernels' arguments, so nothing is copied from the host and a graph
//          can hold the launches.
// Block    kBlockElements of one parameter.
// Thread   A run of 8 neighbouring elements in each pass, so 32 lanes share their moments' scales.
// Memory   What each code of each moment stands for. Arithmetic, not bandwidth, is the nearer limit.

#include "gpu/primitives.hpp"
#include "gpu/training/training.hpp"

namespace nybble::gpu {
namespace {

constexpr int kRunElements = 8;
constexpr int kSharingLanes = kMomentBlock / kRunElements;
constexpr int kUpdateThreads = 256;
constexpr int kPassElements = kUpdateThreads * kRunElements;
constexpr int kBlockElements = 4 * kPassElements;
static_assert(kSharingLanes <= kMinWaveSize);

struct Table {
  static constexpr int kCapacity = 60;  // as many as 4 KiB of arguments hold

  Trainable parameters[kCapacity];
  uint32_t first_blocks[kCapacity + 1];  ///< Rising. The one after the last parameter's is the grid's size.
  int count;
  Coefficients* coefficients;

  void add(const Trainable& parameter) {
    parameters[count] = parameter;
    first_blocks[count + 1] =
        first_blocks[count] + static_cast<uint32_t>(ceil_div(parameter.numel, kBlockElements));
    ++count;
  }

  [[nodiscard]] NYBBLE_DEVICE int owner_of(uint32_t block) const {
    int owner = 0;
    NYBBLE_UNROLL
    for (int stride = std::bit_floor(uint32_t{kCapacity}); stride > 0; stride /= 2) {
      if (owner + stride < count && first_blocks[owner + stride] <= block) owner += stride;
    }
    return owner;
  }
};

struct CountStep {
  static constexpr int kThreads = 64;
  [[maybe_unused]] static constexpr int kBlocksPerMultiprocessor = 1;
  static_assert(kThreads >= Table::kCapacity);

  Table table;
  Hyperparameters hyperparameters;

  NYBBLE_DEVICE void operator()() const {
    const auto index = static_cast<int>(thread_index());
    if (index >= table.count) return;
    const Trainable& parameter = table.parameters[index];
    table.coefficients[index] = Coefficients::of(hyperparameters, ++*parameter.steps, parameter.stream);
  }
};

/// A thread's items of one array. Those past the array's end read as zero.
template <class Item>
struct alignas(lesser(kRunElements * sizeof(Item), sizeof(Chunk))) ItemRun {
  static constexpr int kPerWord = 4 / sizeof(Item);

  uint32_t word[kRunElements / kPerWord];

  [[nodiscard]] NYBBLE_DEVICE uint32_t get(int i) const {
    return static_cast<Item>(word[i / kPerWord] >> shift(i));
  }
  /// Into a place that holds zero.
  NYBBLE_DEVICE void put(int i, uint32_t item) { word[i / kPerWord] |= item << shift(i); }

  static NYBBLE_DEVICE ItemRun load(const void* array, int64_t first, int count) {
    const Item* items = static_cast<const Item*>(array) + first;
    if (is_whole(items, count)) return at<ItemRun>(items);
    ItemRun run{};
    NYBBLE_UNROLL
    for (int i = 0; i < kRunElements; ++i) run.put(i, i < count ? items[i] : 0);
    return run;
  }

  NYBBLE_DEVICE void store(void* array, int64_t first, int count) const {
    Item* items = static_cast<Item*>(array) + first;
    if (is_whole(items, count)) {
      at<ItemRun>(items) = *this;
      return;
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kRunElements; ++i) {
      if (i < count) items[i] = static_cast<Item>(get(i));
    }
  }

 private:
  static constexpr int shift(int i) { return i % kPerWord * (32 / kPerWord); }

  /// A gradient that is a view of a bucket may start anywhere.
  static NYBBLE_DEVICE bool is_whole(const Item* items, int count) {
    return count >= kRunElements && reinterpret_cast<std::uintptr_t>(items) % alignof(ItemRun) == 0;
  }
};

template <class Rule, DType kType>
struct Update {
  static constexpr int kThreads = kUpdateThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kMoments = kMomentCount<Rule>;
  static constexpr int kSharedBytes = kMoments * 256 * sizeof(float);
  static_assert(kThreads == 256, "a thread fills one entry of each table");
  using Moments = typename Rule::Moments;
  using Values = ItemRun<BitsOf<kType>>;
  using Codes = ItemRun<typename Rule::Codes>;

  Table table;

  static NYBBLE_DEVICE float& decoded(int moment, uint32_t byte) {
    return at<float>(shared_memory(), (moment * 256 + byte) * sizeof(float));
  }

  NYBBLE_DEVICE void operator()() const {
    NYBBLE_UNROLL
    for (int m = 0; m < kMoments; ++m) decoded(m, thread_index()) = Rule::decode(m, thread_index());
    sync_block();
    const int owner = table.owner_of(block_index());
    const Trainable& parameter = table.parameters[owner];
    const Coefficients c = table.coefficients[owner];
    const int64_t start = int64_t{block_index() - table.first_blocks[owner]} * kBlockElements;
    const auto elements = static_cast<int>(lesser<int64_t>(parameter.numel - start, kBlockElements));
    NYBBLE_NO_UNROLL
    for (int pass = 0; pass < elements; pass += kPassElements) {
      const int own = pass + static_cast<int>(thread_index()) * kRunElements;
      update_run(parameter, c, start + own, elements - own);
    }
  }

  /// `count` is what is left of the block from `first` on, and may be negative: every lane must take part.
  static NYBBLE_DEVICE void update_run(const Trainable& parameter, const Coefficients& c, int64_t first,
                                       int count) {
    const Values values = Values::load(parameter.values, first, count);
    const Values gradients = Values::load(parameter.gradients, first, count);
    const Codes codes = Codes::load(parameter.codes, first, count);
    float* stored_scales = parameter.scales + static_cast<uint64_t>(first) / kMomentBlock * kMoments;
    Moments scales;
    NYBBLE_UNROLL
    for (int m = 0; m < kMoments; ++m) scales[m] = count > 0 ? stored_scales[m] : 0;

    Values new_values{};
    Moments moments[kRunElements];
    uint32_t noise[kRunElements];
    Moments largest{};
    NYBBLE_UNROLL
    for (int i = 0; i < kRunElements; ++i) {
      float value = widened(values, i);
      NYBBLE_UNROLL
      for (int m = 0; m < kMoments; ++m) moments[i][m] = decoded(m, codes.get(i) >> 8 * m & 0xFF);
      moments[i] = Rule::advance(value, widened(gradients, i), moments[i], scales, c);
      noise[i] = c.noise(first >> 3, i);
      new_values.put(i, round_at_random<kType>(value, noise[i] & 0xFFFF));
      NYBBLE_UNROLL
      for (int m = 0; m < kMoments; ++m) largest[m] = maximum(largest[m], absolute(moments[i][m]));
    }
    new_values.store(parameter.values, first, count);

    Moments normalizers;
    NYBBLE_UNROLL
    for (int m = 0; m < kMoments; ++m) {
      const float scale = float_of(wave_max(bits_of(largest[m]), kSharingLanes));
      if (thread_index() % kSharingLanes == 0 && count > 0) stored_scales[m] = scale;
      normalizers[m] = normalizer(scale);
    }
    Codes new_codes{};
    NYBBLE_UNROLL
    for (int i = 0; i < kRunElements; ++i) new_codes.put(i, Rule::encode(moments[i], normalizers, noise[i]));
    new_codes.store(parameter.codes, first, count);
  }

  static NYBBLE_DEVICE float widened(const Values& run, int i) {
    if constexpr (kType == DType::kFloat32) {
      return float_of(run.word[i]);
    } else {
      using T = std::conditional_t<kType == DType::kFloat16, Float16, BFloat16>;
      return widen<T>(run.word[i / 2], static_cast<Half>(i % 2));
    }
  }
};

/// The table's parameters have one type.
void launch_table(const Table& table, const Hyperparameters& hyperparameters, const Stream& stream) {
  launch(CountStep{table, hyperparameters}, {}, stream);
  const int64_t blocks = table.first_blocks[table.count];
  if (blocks == 0) return;
  visit_update(hyperparameters.rule, table.parameters[0].dtype, [&]<class Rule, DType kType>() {
    launch(Update<Rule, kType>{table}, {blocks, Update<Rule, kType>::kSharedBytes}, stream);
  });
}

}  // namespace

void update(std::span<const Trainable> parameters, const Hyperparameters& hyperparameters,
            const Stream& stream) {
  const std::shared_ptr<void> coefficients = stream.scratch(Table::kCapacity * sizeof(Coefficients));
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    Table table{.coefficients = static_cast<Coefficients*>(coefficients.get())};
    for (const Trainable& parameter : parameters) {
      if (parameter.dtype == dtype) table.add(parameter);
      if (table.count < Table::kCapacity) continue;
      launch_table(table, hyperparameters, stream);
      table.count = 0;
    }
    if (table.count > 0) launch_table(table, hyperparameters, stream);
  }
}

}  // namespace nybble::gpu
