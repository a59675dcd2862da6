// The steps around a multiply. A thread takes a row at a time, in runs that it widens to float32.

#include "backend/blocks.hpp"

#include <cmath>
#include <cstring>
#include <numeric>

#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

constexpr int64_t kRun = 1024;
using Floats = std::array<float, kRun>;

void* address_of(const Rows& rows, int64_t row, int64_t col) {
  return static_cast<uint8_t*>(rows.data) + (row * rows.stride + col) * size_of(rows.dtype);
}

/// Some neighbouring columns.
struct Columns {
  const Codec& codec;
  int64_t first;
  int64_t count;

  void load(const Rows& rows, int64_t row, Floats& to) const {
    codec.load(address_of(rows, row, first), rows.dtype, count, to.data());
  }
  /// Does nothing if there are no such rows.
  void add(const Rows& rows, int64_t row, Floats& to) const {
    if (rows.data == nullptr) return;
    Floats more;
    load(rows, row, more);
    for (int64_t i = 0; i < count; ++i) to[i] += more[i];
  }
  void store(const Floats& from, const Rows& rows, int64_t row) const {
    codec.store(from.data(), count, address_of(rows, row, first), rows.dtype);
  }
};

template <class Body>
void for_each_run(const Codec& codec, int64_t cols, Body body) {
  for (int64_t first = 0; first < cols; first += kRun)
    body(Columns{codec, first, lesser(kRun, cols - first)});
}

/// Calls `body(row, columns)` for all of a matrix, on the call's threads.
template <class Body>
void for_each_run(const Call& call, int64_t rows, int64_t cols, Body body) {
  const Codec& codec = instruction_set_for(call).codec;
  Team(call, rows * cols).for_each(rows, [&](int64_t row, int) {
    for_each_run(codec, cols, [&](const Columns& columns) { body(row, columns); });
  });
}

void normalize(const Preparing& step, const Codec& codec, int64_t from, int64_t to) {
  Floats values;
  Floats weights;
  float squares = 0;
  for_each_run(codec, step.cols, [&](const Columns& columns) {
    columns.load(step.from, from, values);
    columns.add(step.residual, to, values);
    squares += std::transform_reduce(values.begin(), values.begin() + columns.count, values.begin(), 0.0F);
  });
  const float scale = 1 / std::sqrt(squares / static_cast<float>(step.cols) + step.norm.epsilon);
  for_each_run(codec, step.cols, [&](const Columns& columns) {
    columns.load(step.from, from, values);
    columns.add(step.residual, to, values);
    if (step.residual.data != nullptr) columns.store(values, step.sum, to);
    columns.load(step.norm.weight, 0, weights);
    for (int64_t i = 0; i < columns.count; ++i) values[i] = values[i] * scale * weights[i];
    columns.store(values, step.to, to);
  });
}

class CpuBlocks final : public Blocks {
 public:
  void prepare(const Preparing& step, const Call& call) const override {
    const Codec& codec = instruction_set_for(call).codec;
    Team(call, step.tokens * step.cols).for_each(step.tokens, [&](int64_t token, int) {
      const int64_t source = step.sources != nullptr ? step.sources[token] : token;
      if (step.norm.exists()) return normalize(step, codec, source, token);
      std::memcpy(address_of(step.to, token, 0), address_of(step.from, source, 0),
                  static_cast<size_t>(step.cols * size_of(step.from.dtype)));
    });
  }

  void finish(const Finishing& step, const Call& call) const override {
    for_each_run(call, step.tokens, step.outputs, [step](int64_t token, const Columns& columns) {
      const auto* sums = static_cast<const float*>(address_of(step.sums, token, 0));
      Floats values;
      for (int64_t i = 0; i < columns.count; ++i) values[i] = step.gated(sums, columns.first + i);
      columns.add(step.residual, token, values);
      columns.store(values, step.y, token);
    });
  }

  void sort(const Routing& routing, const SortedVisits& sorted, const Call& /*call*/) const override {
    std::vector<int32_t> next(routing.experts + 1);
    for (int64_t visit = 0; visit < routing.visits(); ++visit) ++next[routing.expert_of(visit)];
    std::inclusive_scan(next.begin(), next.end() - 1, sorted.offsets);
    std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
    for (int64_t visit = 0; visit < routing.visits(); ++visit) {
      const int expert = routing.expert_of(visit);
      const int32_t place = next[expert]++;
      sorted.sources[place] = static_cast<int32_t>(visit / routing.top_k);
      sorted.places[visit] = expert < routing.experts ? place : -1;
    }
  }

  void mix(const Mixing& step, const Call& call) const override {
    const Routing& routing = step.routing;
    for_each_run(call, routing.tokens, step.cols, [&](int64_t token, const Columns& columns) {
      Floats sums{};
      Floats values;
      for (int64_t visit = token * routing.top_k; visit < (token + 1) * routing.top_k; ++visit) {
        if (step.places[visit] < 0) continue;
        const float weight = routing.weight_of(visit);
        columns.load(step.rows, step.places[visit], values);
        for (int64_t i = 0; i < columns.count; ++i) sums[i] += weight * values[i];
      }
      columns.store(sums, step.y, token);
    });
  }
};

}  // namespace

const Blocks& blocks() {
  static const CpuBlocks instance;
  return instance;
}

}  // namespace nybble::cpu
