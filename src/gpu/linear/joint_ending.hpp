#pragma once

// The ending of NVIDIA's kernels that take joined weights, and so may have a gate.

#include <numbers>

#include "gpu/linear/fusion.hpp"
#include "gpu/linear/mend.hpp"

namespace nybble::gpu {

/// For GateFormula: two special-function instructions, each good to about two units in the last place.
struct RoughMath {
  static NYBBLE_DEVICE float multiply_add(float a, float b, float c) { return fused_multiply_add(a, b, c); }
  static NYBBLE_DEVICE float least(float a, float b) { return minimum(a, b); }
  static NYBBLE_DEVICE float logistic(float x) {
    return reciprocal_roughly(1 + power_of_two_roughly(x * -std::numbers::log2e_v<float>));
  }
};

/// Hints that a row's RowTerms will be read.
NYBBLE_DEVICE void prefetch_terms(const Piece& piece, int matrix, int row) {
  const int index = RowTerms::index_of(piece, matrix, row);
  const Ending& ending = piece.ending;
  prefetch_line(piece.rescaling);
  if (piece.w.quantized.global.data != nullptr) prefetch_line(scale_at(piece.w.quantized.global, index));
  if (ending.bias != nullptr)
    prefetch_line(&at<uint8_t>(ending.bias, int64_t{index} * (ending.bias_dtype == DType::kFloat32 ? 4 : 2)));
}

/// All that it takes to end one output. A kernel that lasts microseconds works this out while its weights
/// are on their way.
struct alignas(16) Destination {
  void* y = nullptr;  ///< Null if there is no such output.
  int row = 0;        ///< In the tile: its own, or its gate's.
  float residual = 0;

  /// `value_of(row)` is the finished sum of a row of the tile. Returns whether the output is finite.
  template <int kUnit, class ValueOf>
  NYBBLE_DEVICE bool store(const Problem& p, const Joint& joint, ValueOf&& value_of) const {
    if (y == nullptr) return true;
    float value = value_of(row);
    if (joint.is_gated()) value = joint.gate.apply<RoughMath>(value, value_of(row + joint.to_up(kUnit)));
    value = (p.squares ? squared_relu(value) : value) + residual;
    store_output({in_global(y), p.ending.y.dtype}, 0, value);
    return is_finite(value);
  }
};

/// The `index`-th column of `y` that a tile makes. With a gate, a tile has half as many as it has rows.
template <int kUnit>
class JointOutput {
 public:
  NYBBLE_DEVICE JointOutput(const Problem& p, const Joint& joint, int first_row, int index)
      : p_(p), joint_(joint), first_row_(first_row) {
    if (joint.is_gated()) {
      to_up_ = joint.to_up(kUnit);
      row_ = (index & -to_up_) + index;
      spot_ = {0, first_row / 2 + index};
      exists_ = spot_.row * 2 < joint.rows;
    } else {
      row_ = index;
      spot_ = joint.locate<kUnit>(first_row + index);
      exists_ = spot_.row < joint.pieces[spot_.piece].w.quantized.rows;
    }
  }

  [[nodiscard]] NYBBLE_DEVICE bool exists() const { return exists_; }

  /// It reads the residual.
  [[nodiscard]] NYBBLE_DEVICE Destination destination(int64_t y_row) const {
    if (!exists_) return {};
    const int bytes = p_.ending.y.dtype == DType::kFloat32 ? 4 : 2;
    return {&at<uint8_t>(y().data, (y_row * y().stride + spot_.row) * bytes), row_,
            p_.residual.data != nullptr ? value_at(p_.residual, y_row, spot_.row) : -0.0F};
  }

  /// See mend_output.
  template <class F, class VisitOf>
  NYBBLE_DEVICE void mend(int64_t y_row, int visits, VisitOf&& visit_of) const {
    const auto row_of = [&](int side) {
      const Spot spot = joint_.locate<kUnit>(first_row_ + row_ + side * to_up_);
      return ExactRow<F>(p_, joint_.pieces[spot.piece], spot.row);
    };
    mend_output(p_, y(), y_row, spot_.row, joint_.is_gated() ? 2 : 1, row_of, visits, visit_of,
                [&](float first, float up) {
                  return joint_.is_gated() ? joint_.gate.apply<RoughMath>(first, up) : first;
                });
  }

  /// `token` counts from the item's first.
  template <class F, Activations kRounded = Activations::kExact, bool kHasXBlocks = false>
  NYBBLE_DEVICE void mend(const Work& work, int token) const {
    mend<F>(output_row(p_, work, token), 1, [&](int) {
      return kHasXBlocks ? Visit::in_x_blocks(p_, work, token) : Visit::of(p_, work, token, kRounded);
    });
  }

 private:
  [[nodiscard]] NYBBLE_DEVICE const Rows& y() const { return joint_.pieces[spot_.piece].ending.y; }

  const Problem& p_;
  const Joint& joint_;
  int first_row_;
  int row_ = 0;    ///< In the tile: its own, or its gate's...
  int to_up_ = 0;  ///< ...and from there to its up's.
  Spot spot_{};    ///< Whose `y` it lies in, and where.
  bool exists_ = false;
};

/// A PairEnding for a gate. It needs `stores_pairs`.
///
/// Lanes l and l ^ 4, the *lower* and the *upper*, have the same two tokens of two rows each. Between them,
/// those are the gates and ups of two neighbouring outputs. They swap half of their sums, and each ends one
/// token.
///
///                 lower's rows       upper's rows
///   halves        gate 0, gate 1     up 0, up 1
///   neighbours    gate 0, up 0       gate 1, up 1
template <class T>
class GateEnding {
 public:
  /// `col` is the first of the two outputs.
  NYBBLE_DEVICE GateEnding(const Joint& joint, const Work& work, int col, RowTerms first, RowTerms second)
      : joint_(joint), work_(work), col_(col), first_(first), second_(second) {}

  static NYBBLE_DEVICE int own_token() { return lane_index() / 4 % 2; }

  /// Every lane of the wave must call it.
  template <int kUnits>
  NYBBLE_DEVICE SpoiledUnits store_pairs(int token, const float* sums) const {
    const bool is_upper = own_token() == 1;
    const bool are_halves = joint_.pairing == Pairing::kHalves;
    token += own_token();
    PairWriter<T> y(joint_.pieces[0].ending.y, work_.first_token + token, col_,
                    col_ * 2 < joint_.rows ? work_.tokens - token : 0);
    NYBBLE_UNROLL
    for (int unit = 0; unit < kUnits; ++unit) {
      float lower[2];
      float upper[2];
      NYBBLE_UNROLL
      for (int row = 0; row < 2; ++row) {
        const RowTerms& terms = row == 0 ? first_ : second_;
        const float even = terms.finish(sums[unit * 4 + row * 2]);
        const float odd = terms.finish(sums[unit * 4 + row * 2 + 1]);
        const float received = shuffle_xor(is_upper ? even : odd, 4);
        lower[row] = is_upper ? received : even;
        upper[row] = is_upper ? odd : received;
      }
      y.write(unit * 8, joint_.gate.apply<RoughMath>(lower[0], are_halves ? upper[0] : lower[1]),
              joint_.gate.apply<RoughMath>(are_halves ? lower[1] : upper[0], upper[1]));
    }
    return y.spoiled(token, kUnits);
  }

 private:
  const Joint& joint_;
  Work work_;
  int col_;
  RowTerms first_;
  RowTerms second_;
};

}  // namespace nybble::gpu
