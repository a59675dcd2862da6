// quantize for int4 and int8. A block takes three passes: for its extremes, for the errors of the fits that
// `search` tries, and for its codes.

#include <array>
#include <mutex>

#include "cpu/instruction_sets.hpp"
#include "cpu/operations.hpp"
#include "cpu/threads.hpp"

namespace nybble::cpu {
namespace {

template <class F>
class IntegerEncoder {
 public:
  IntegerEncoder(const Source& x, const QuantizedView& q, std::optional<ScaleRule> rule, const Codec& codec)
      : x_(x), q_(q), rule_(rule), codec_(codec), encoder_(q, x.dtype) {}

  /// Blocks that fit a run are read once, several at a time.
  void encode_short_blocks(const Team& team) const {
    const int64_t length = kMaxRun / q_.block_cols * q_.block_cols;
    const int64_t across = ceil_div(q_.cols, length);
    team.for_each(q_.total_rows() * across, [&](int64_t task, int /*worker*/) {
      const int64_t first = task % across * length;
      const Run whole{task / across, first, static_cast<int>(lesser(length, q_.cols - first))};
      alignas(64) float values[kMaxRun];
      codec_.read(x_, whole, values);
      int64_t index = q_.scale_index<F>(whole.row, first);
      for (int64_t at = 0; at < whole.count; at += q_.block_cols) {
        const Run run{whole.row, first + at, static_cast<int>(lesser(q_.block_cols, whole.count - at))};
        encode_block(index++, run.count, [&](auto measure, auto keep) { keep(measure(values + at, run)); });
      }
    });
  }

  /// Threads share out the blocks or, if those are few, the runs of each.
  void encode_long_blocks(const Team& team) const {
    const int64_t across = q_.blocks_per_row();
    const int64_t blocks = q_.total_rows() / q_.block_rows * across;
    const bool few = blocks < 4 * int64_t{team.size()};
    const Team within = few ? team : Team();
    (few ? Team() : team).for_each(blocks, [&](int64_t index, int /*worker*/) {
      const int64_t first = index % across * q_.block_cols;
      const int64_t cols = lesser(q_.block_cols, q_.cols - first);
      const int64_t runs = ceil_div(cols, kMaxRun);
      std::mutex mutex;
      encode_block(index, q_.block_rows * cols, [&](auto measure, auto keep) {
        within.for_each(q_.block_rows * runs, [&](int64_t task, int /*worker*/) {
          const int64_t col = task % runs * kMaxRun;
          const Run run{index / across * q_.block_rows + task / runs, first + col,
                        static_cast<int>(lesser<int64_t>(kMaxRun, cols - col))};
          alignas(64) float values[kMaxRun];
          codec_.read(x_, run, values);
          const auto result = measure(values, run);
          const std::scoped_lock lock(mutex);
          keep(result);
        });
      });
    });
  }

 private:
  /// `pass(measure, keep)` calls `keep(measure(values, run))` for each run of the block, one `keep` at a
  /// time.
  template <class Pass>
  void encode_block(int64_t index, int64_t count, Pass pass) const {
    affine::Extremes extremes;
    pass([&](const float* values, Run run) { return codec_.extremes(values, run.count); },
         [&](affine::Extremes found) { extremes.add(found); });
    affine::Fit fit = rule_ ? encoder_.fit(extremes) : encoder_.given(q_, index, extremes);
    if (rule_ == ScaleRule::kSearch && !fit.is_blank()) fit = search(extremes, count, pass);
    if (rule_ || !is_finite(extremes.absmax())) encoder_.store(q_, index, fit);
    pass(
        [&](const float* values, Run run) {
          codec_.encode_integers(values, run, q_, x_.dtype, fit);
          return true;
        },
        [](bool) {});
  }

  template <class Pass>
  [[nodiscard]] affine::Fit search(affine::Extremes extremes, int64_t count, Pass pass) const {
    using Errors = std::array<uint64_t, affine::kCandidates>;
    std::array<affine::Fit, affine::kCandidates> fits;
    for (int i = 0; i < affine::kCandidates; ++i) fits[i] = encoder_.fit(extremes, i);
    Errors totals{};
    pass(
        [&](const float* values, Run run) {
          Errors errors;
          for (int i = 0; i < affine::kCandidates; ++i)
            errors[i] = codec_.integer_error(values, run.count, q_, x_.dtype, fits[i], 1 / fits[0].scale);
          return errors;
        },
        [&](const Errors& errors) {
          for (int i = 0; i < affine::kCandidates; ++i) totals[i] += errors[i];
        });
    return fits[affine::best_candidate(count, [&](int i) { return totals[i]; })];
  }

  const Source& x_;
  const QuantizedView& q_;
  std::optional<ScaleRule> rule_;
  const Codec& codec_;
  affine::Encoder<F> encoder_;
};

}  // namespace

void encode_integers(const Source& x, const QuantizedView& q, std::optional<ScaleRule> rule,
                     const Call& call) {
  visit_integers(q.format, [&]<class F>(F) {
    const IntegerEncoder<F> encoder(x, q, rule, instruction_set_for(call).codec);
    const Team team(call, q.numel());
    if (q.block_rows == 1 && q.block_cols <= kMaxRun)
      encoder.encode_short_blocks(team);
    else
      encoder.encode_long_blocks(team);
  });
}

}  // namespace nybble::cpu
