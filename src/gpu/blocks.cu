// The steps around a multiply, each by itself. With few tokens their latency is all that counts, so they
// overlap their neighbours in the stream as the multiplies do.

#include <algorithm>

#include "backend/blocks.hpp"
#include "gpu/eight.hpp"
#include "gpu/operations.hpp"

namespace nybble::gpu {
namespace {

// A kernel moves columns in one of two ways. `load` only fetches, so that many loads can be under way.

/// A chunk at a time, for aligned rows of whole chunks of `T`.
template <class T>
struct InChunks {
  static constexpr int kWidth = 8;

  static NYBBLE_DEVICE Chunk& load(const Rows& rows, int64_t row, int64_t col) {
    return at<Chunk>(rows.data, (row * rows.stride + col) * 2);
  }
  static NYBBLE_DEVICE Eight<T> widened(const Chunk& chunk) { return Eight<T>::of(chunk); }
  static NYBBLE_DEVICE void store(const Rows& rows, int64_t row, int64_t col, const Eight<T>& values) {
    load(rows, row, col) = values.rounded();
  }
};

/// An element at a time, for anything.
struct OneByOne {
  static constexpr int kWidth = 1;

  struct One {
    float values[1];
  };

  static NYBBLE_DEVICE One load(const Rows& rows, int64_t row, int64_t col) {
    return {value_at(rows, row, col)};
  }
  static NYBBLE_DEVICE One widened(One one) { return one; }
  static NYBBLE_DEVICE void store(const Rows& rows, int64_t row, int64_t col, One one) {
    store_float(rows.data, rows.dtype, row * rows.stride + col, one.values[0]);
  }
};

/// Calls `body` with the widest way that suits all of the rows. All but the first may be absent.
template <class Body>
void with_way(std::initializer_list<Rows> all, int64_t cols, Body body) {
  const DType dtype = all.begin()->dtype;
  const bool suits =
      cols % 8 == 0 && std::ranges::all_of(all, [&](const Rows& rows) {
        return rows.data == nullptr ||
               (rows.dtype == dtype && is_aligned(rows.data, sizeof(Chunk)) && rows.stride % 8 == 0);
      });
  if (suits && dtype == DType::kBFloat16) return body(InChunks<BFloat16>{});
  if (suits && dtype == DType::kFloat16) return body(InChunks<Float16>{});
  body(OneByOne{});
}

/// A block for each row.
template <class Way>
struct PrepareRows {
  static constexpr int kThreads = 512;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kSharedBytes = kThreads / kMinWaveSize * sizeof(float);

  Preparing step;
  bool weights_are_alike;  ///< Whether the norm's can be loaded as the rows are.

  NYBBLE_DEVICE void operator()() const {
    const int64_t first = thread_index() * Way::kWidth;
    const int64_t stride = block_threads() * Way::kWidth;
    release_successor();
    if (weights_are_alike && first < step.cols)
      prefetch_line(&at<uint16_t>(step.norm.weight.data, first * 2));
    wait_for_predecessor();
    const int64_t source = step.sources != nullptr ? step.sources[block_index()] : block_index();
    const float scale = step.norm.exists() ? scale_of(source, first, stride) : 1;
    NYBBLE_NO_UNROLL
    for (int64_t col = first; col < step.cols; col += stride) {
      auto run = run_at(source, col);
      if (step.residual.data != nullptr) Way::store(step.sum, block_index(), col, run);
      if (step.norm.exists()) {
        const auto weights = weights_at(col);
        NYBBLE_UNROLL
        for (int i = 0; i < Way::kWidth; ++i) run.values[i] = run.values[i] * scale * weights.values[i];
      }
      Way::store(step.to, block_index(), col, run);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE auto run_at(int64_t source, int64_t col) const {
    const auto own = Way::load(step.from, source, col);
    if (step.residual.data == nullptr) return Way::widened(own);
    auto sum = Way::widened(Way::load(step.residual, block_index(), col));
    NYBBLE_UNROLL
    for (int i = 0; i < Way::kWidth; ++i) sum.values[i] += Way::widened(own).values[i];
    return sum;
  }

  [[nodiscard]] NYBBLE_DEVICE auto weights_at(int64_t col) const {
    if (weights_are_alike) return Way::widened(Way::load(step.norm.weight, 0, col));
    decltype(Way::widened({})) run;
    NYBBLE_UNROLL
    for (int i = 0; i < Way::kWidth; ++i) run.values[i] = value_at(step.norm.weight, 0, col + i);
    return run;
  }

  [[nodiscard]] NYBBLE_DEVICE float scale_of(int64_t source, int64_t first, int64_t stride) const {
    float squares = 0;
    for (int64_t col = first; col < step.cols; col += stride) {
      const auto run = run_at(source, col);
      NYBBLE_UNROLL
      for (const float value : run.values) squares = fused_multiply_add(value, value, squares);
    }
    auto* totals = &at<float>(shared_memory());
    squares = wave_sum(squares);
    if (lane_index() == 0) totals[thread_index() / kWaveSize] = squares;
    sync_block();
    squares =
        wave_sum(lane_index() * kWaveSize < static_cast<int>(block_threads()) ? totals[lane_index()] : 0);
    return inverse_root(squares / static_cast<float>(step.cols) + step.norm.epsilon);
  }
};

/// A block for each stretch of each row.
struct Stretches {
  uint32_t per_row;

  [[nodiscard]] NYBBLE_DEVICE int64_t row() const { return block_index() / per_row; }
  [[nodiscard]] NYBBLE_DEVICE int64_t col(int width) const {
    return (int64_t{block_index() % per_row} * block_threads() + thread_index()) * width;
  }
};

struct FinishSums {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 4;

  Finishing step;
  Stretches stretches;

  NYBBLE_DEVICE void operator()() const {
    const int64_t token = stretches.row();
    const int64_t col = stretches.col(1);
    release_successor();
    wait_for_predecessor();
    if (col >= step.outputs) return;
    float value = step.gated(&at<float>(step.sums.data, token * step.sums.stride * 4), col);
    if (step.residual.data != nullptr) value += value_at(step.residual, token, col);
    OneByOne::store(step.y, token, col, {value});
  }
};

/// A block for each expert, and one for the visits that have none. Each reads all visits twice: to count, and
/// to place its own. That is little beside the multiplies, and needs neither atomics nor a second launch.
struct SortVisits {
  static constexpr int kThreads = 1024;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Counts {
    int earlier;  ///< Visits to experts before this block's.
    int own;
  };
  static constexpr int kSharedBytes = kThreads / kMinWaveSize * sizeof(Counts);

  Routing routing;
  SortedVisits sorted;

  NYBBLE_DEVICE void operator()() const {
    const auto expert = static_cast<int>(block_index());
    const auto visits = static_cast<int>(routing.visits());
    const auto thread = static_cast<int>(thread_index());
    const auto threads = static_cast<int>(block_threads());
    release_successor();
    wait_for_predecessor();
    Counts counts{};
    for (int visit = thread; visit < visits; visit += threads) {
      const int chosen = routing.expert_of(visit);
      counts.earlier += chosen < expert ? 1 : 0;
      counts.own += chosen == expert ? 1 : 0;
    }

    // An expert's visits are placed by thread, and each thread's in order.
    const int through_lane = wave_running_sum(counts.own);
    const int earlier = wave_sum(counts.earlier);
    auto* of_waves = &at<Counts>(shared_memory());
    if (lane_index() == kWaveSize - 1) of_waves[thread / kWaveSize] = {earlier, through_lane};
    sync_block();
    const Counts of_wave = lane_index() * kWaveSize < threads ? of_waves[lane_index()] : Counts{};
    int place = wave_sum(of_wave.earlier + (lane_index() < thread / kWaveSize ? of_wave.own : 0)) +
                through_lane - counts.own;
    const int end = place + counts.own;
    if (thread == threads - 1 && expert < routing.experts) sorted.offsets[expert] = end;
    for (int visit = thread; place < end && visit < visits; visit += threads) {
      if (routing.expert_of(visit) != expert) continue;
      sorted.sources[place] = visit / routing.top_k;
      sorted.places[visit] = expert < routing.experts ? place : -1;
      ++place;
    }
  }
};

template <class Way>
struct MixVisits {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kAtOnce = 8;

  Mixing step;
  Stretches stretches;

  NYBBLE_DEVICE void operator()() const {
    const int64_t token = stretches.row();
    const int64_t col = stretches.col(Way::kWidth);
    const int top_k = step.routing.top_k;
    release_successor();
    wait_for_predecessor();
    if (col >= step.cols) return;
    decltype(Way::widened({})) sums{};
    NYBBLE_NO_UNROLL
    for (int first = 0; first < top_k; first += kAtOnce) {
      const auto visit_of = [&](int i) { return token * top_k + lesser(first + i, top_k - 1); };
      int places[kAtOnce];
      std::remove_reference_t<decltype(Way::load(step.rows, 0, 0))> loaded[kAtOnce]{};
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) places[i] = first + i < top_k ? step.places[visit_of(i)] : -1;
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (places[i] >= 0) loaded[i] = Way::load(step.rows, places[i], col);
      }
      float weights[kAtOnce];
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) weights[i] = step.routing.weight_of(visit_of(i));
      NYBBLE_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = places[i] >= 0 ? weights[i] : 0;
        const auto run = Way::widened(loaded[i]);
        NYBBLE_UNROLL
        for (int j = 0; j < Way::kWidth; ++j)
          sums.values[j] = fused_multiply_add(weight, run.values[j], sums.values[j]);
      }
    }
    Way::store(step.y, token, col, sums);
  }
};

/// Whole waves, for `items` of which each thread takes at least one.
int threads_for(const Gpu& gpu, int64_t items, int most) {
  return static_cast<int>(lesser<int64_t>(round_up(items, gpu.wave_size), lesser(most, gpu.max_threads)));
}

template <class Kernel, class Step>
void launch_stretches(const Step& step, int64_t rows, int64_t items, const Stream& stream) {
  const int64_t per_row = ceil_div(items, Kernel::kThreads);
  launch(Kernel{step, {static_cast<uint32_t>(per_row)}}, {.blocks = rows * per_row, .overlaps = true},
         stream);
}

}  // namespace

void prepare(const Preparing& step, const Stream& stream) {
  with_way({step.from, step.to, step.residual, step.sum}, step.cols, [&]<class Way>(Way) {
    const Rows& weight = step.norm.weight;
    const bool are_alike = Way::kWidth > 1 && step.norm.exists() && weight.dtype == step.from.dtype &&
                           is_aligned(weight.data, sizeof(Chunk));
    // With many rows, smaller blocks leave fewer threads waiting at the barrier.
    const int most = PrepareRows<Way>::kThreads / (step.tokens > 2 * stream.gpu().multiprocessors ? 4 : 1);
    launch(PrepareRows<Way>{step, are_alike},
           {.blocks = step.tokens,
            .shared_bytes = PrepareRows<Way>::kSharedBytes,
            .threads = threads_for(stream.gpu(), step.cols / Way::kWidth, most),
            .overlaps = true},
           stream);
  });
}

void finish(const Finishing& step, const Stream& stream) {
  launch_stretches<FinishSums>(step, step.tokens, step.outputs, stream);
}

void sort(const Routing& routing, const SortedVisits& sorted, const Stream& stream) {
  launch(SortVisits{routing, sorted},
         {.blocks = routing.experts + 1,
          .shared_bytes = SortVisits::kSharedBytes,
          .threads = threads_for(stream.gpu(), ceil_div(routing.visits(), 4), SortVisits::kThreads),
          .overlaps = true},
         stream);
}

void mix(const Mixing& step, const Stream& stream) {
  with_way({step.rows, step.y}, step.cols, [&]<class Way>(Way) {
    launch_stretches<MixVisits<Way>>(step, step.routing.tokens, step.cols / Way::kWidth, stream);
  });
}

}  // namespace nybble::gpu
