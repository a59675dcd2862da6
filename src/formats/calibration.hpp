#pragma once

// Rounding a matrix of 4-bit weights so that its outputs change least, given what its inputs are like.
//
// If the inputs have second moments H, a row whose weights are off by e has a squared error of e H e^T in its
// output. Two steps make that small:
//
//   1. Each block takes the scale, of those that the rule `search` tries, with the least squared error once
//      each column is weighted by its importance.
//   2. The columns are rounded one at a time, and the later ones make up for the earlier. Write H, in that
//      order, as (I + F) D (I + F)^T, with F zero on and below its diagonal. The output's error is then
//      sum_j D_j (e_j + sum_{i<j} e_i F_ij)^2, so column j aims at w_j + sum_{i<j} e_i F_ij.
//
// Scales are fixed before the second step, so a block's columns need not be rounded together, and the result
// is stored like any other. Every sum runs in the order written here: all back ends agree to the bit.

#include "formats/affine.hpp"
#include "formats/rounding.hpp"
#include "formats/search.hpp"

namespace nybble::calibration {

template <class F>
concept Calibrated = F::kBits == 4;

/// Columns are rounded in panels of so many, whose sums fit in registers.
inline constexpr int kPanel = 32;

/// One row of F, within one panel.
struct alignas(16) Shares {
  std::array<float, kPanel> of;
};

/// `q` is one matrix, and holds the scales that `absmax` gives `x`. All values are finite.
struct ScaleSearch {
  Source x;
  QuantizedView q;
  const float* importance = nullptr;  ///< [cols]

  /// A scale for a whole matrix is left as it is: it is no one row's to choose.
  [[nodiscard]] constexpr int64_t blocks() const {
    if (blocking_of(q.format) == Blocking::kFlat) return ceil_div(q.numel(), q.block_cols);
    return q.block_rows == 1 ? q.rows * q.blocks_per_row() : 0;
  }
};

/// `q` is one matrix, and holds its final scales.
struct Feedback {
  Source x;
  QuantizedView q;
  const int32_t* order = nullptr;  ///< [cols]: the column that has each turn.
  const Shares* shares = nullptr;  ///< [panels][cols]: F, padded with zeros to whole panels.
  float* errors = nullptr;         ///< Room for [rows][cols], in any layout.
  float* rounded = nullptr;        ///< [rows][cols]: the result, as values that codes stand for.
};

template <Calibrated F>
class Calibrator {
 public:
  /// Block `block` of `problem.blocks()`.
  constexpr void choose_scale(const ScaleSearch& problem, int64_t block) const {
    const QuantizedView& q = problem.q;
    const Run run = run_of(q, block);
    const int64_t index = q.scale_index<F>(run.row, run.col);
    affine::Extremes extremes;
    for_each_column(q, run, [&](int64_t row, int64_t col) { extremes.add(problem.x.at(row, col)); });
    if (extremes.absmax() == 0) return;

    const auto error_under = [&](float step, float zero) {
      const float unit = search::error_unit(extremes.absmax());
      float sum = 0;
      for_each_column(q, run, [&](int64_t row, int64_t col) {
        const float x = problem.x.at(row, col);
        sum += problem.importance[col] * search::squared_error(x, element(x, step, zero), step, unit);
      });
      return sum;
    };

    if constexpr (HasIntegerCodes<F>) {
      const affine::Encoder<F> encoder(q, q.scale_dtype);
      const affine::Fit first = encoder.fit(extremes);
      auto choice = search::Choice<int>::first(0, error_under(first.scale, first.zero));
      for (int candidate = 1; candidate < affine::kCandidates; ++candidate) {
        const affine::Fit fit = encoder.fit(extremes, candidate);
        choice.consider(candidate, error_under(fit.scale, fit.zero));
      }
      encoder.store(q, index, encoder.fit(extremes, choice.scale));
    } else {
      using Stored = std::conditional_t<F::facts().has_byte_scales(), uint8_t, float>;
      Stored& scale = static_cast<Stored*>(q.scales)[index];
      scale = static_cast<Stored>(search::best_scale<F>(scale, q.global.at(run.row),
                                                        [&](float step) { return error_under(step, 0); }));
    }
  }

  /// Rounds the columns of one row whose turns lie in `panel`, once all earlier panels are done. The row's
  /// error at turn i is kept in `errors[i * stride]`.
  constexpr void round_panel(const Feedback& problem, int64_t row, int64_t panel, float* errors,
                             int64_t stride) const {
    const QuantizedView& q = problem.q;
    const Shares* shares = problem.shares + panel * q.cols;
    const int64_t first = panel * kPanel;

    // Nearly all of the time goes here. Only constants index these sums, which keeps them in registers.
    std::array<float, kPanel> sums{};
    for (int64_t turn = 0; turn < first; ++turn) {
      const float error = errors[turn * stride];
      for (int j = 0; j < kPanel; ++j) sums[j] += error * shares[turn].of[j];
    }

    for (int64_t turn = first; turn < lesser(first + kPanel, q.cols); ++turn) {
      float owed = 0;
      for (int j = 0; j < kPanel; ++j) owed = first + j == turn ? sums[j] : owed;
      const int64_t col = problem.order[turn];
      const float weight = problem.x.at(row, col);
      const float step = q.step<F>(row, col);
      const float value = element(weight + owed, step, q.zero<F>(q.scale_index<F>(row, col))) * step;
      problem.rounded[row * q.cols + col] = value;
      const float error = errors[turn * stride] = weight - value;
      for (int j = 0; j < kPanel; ++j) sums[j] += error * shares[turn].of[j];
    }
  }

 private:
  /// The weights of a block. Those of nf4 and fp4 may go on into the next row.
  struct Run {
    int64_t row, col, count;
  };

  static constexpr Run run_of(const QuantizedView& q, int64_t block) {
    if constexpr (F::kBlocking == Blocking::kFlat) {
      const int64_t first = block * q.block_cols;
      return {first / q.cols, first % q.cols, lesser(q.block_cols, q.numel() - first)};
    } else {
      const int64_t col = block % q.blocks_per_row() * q.block_cols;
      return {block / q.blocks_per_row(), col, lesser(q.block_cols, q.cols - col)};
    }
  }

  template <class Visitor>
  static constexpr void for_each_column(const QuantizedView& q, Run run, Visitor visit) {
    for (; run.count > 0; --run.count) {
      visit(run.row, run.col);
      if (++run.col == q.cols) run = {run.row + 1, 0, run.count};
    }
  }

  /// The multiple of `step` that is nearest to `x`, of those that a code can stand for.
  [[nodiscard]] constexpr float element(float x, float step, [[maybe_unused]] float zero) const {
    const float quotient = step == 0 ? 0 : x / step;
    if constexpr (HasCodeBook<F>) {
      return book_.values[book_.nearest(quotient)];
    } else if constexpr (HasIntegerCodes<F>) {
      constexpr float kRounder = 0x1.8p23F;
      return lesser(greater(quotient, F::kLeast - zero), F::kMost - zero) + kRounder - kRounder;
    } else {
      return search::nearest<typename F::Element>(quotient);
    }
  }

  decltype(Rounder<F>::copy_of_book()) book_ = Rounder<F>::copy_of_book();
};

/// Calls `visitor` with the Calibrator of a 4-bit format.
template <class Visitor>
void visit_calibrator(Format format, Visitor&& visitor) {
  visit_format(format, [&]<class F>(F) {
    if constexpr (Calibrated<F>) visitor(Calibrator<F>{});
  });
}

}  // namespace nybble::calibration
