#pragma once

// What only some kernels do beside multiplying. Each says which, with `Kernel::fuses`.

#include "backend/blocks.hpp"
#include "gpu/linear/problem.hpp"

namespace nybble::gpu {

inline constexpr int kMaxPieces = 3;

/// A row of one of the joined weights. It may lie past the end.
struct Spot {
  int piece;
  int row;
};

/// Up to three weights that one launch multiplies. They decode alike and have the same columns, but each
/// keeps its own memory. Kernels cut *joint rows* into tiles, and `locate` says what those stand for:
///
///   side by side   | q ........ | k ... | v ... |      each from a multiple of a panel's rows
///   in halves      | gate | up | gate | up | ...       by turns, `unit` rows at a time
///
/// A kernel chooses its unit so that a row's gate and up meet in one tile.
struct Joint {
  std::array<int, kMaxPieces> first_rows{0, std::numeric_limits<int>::max(), std::numeric_limits<int>::max()};
  int count = 1;
  int rows = 0;  ///< Joint ones.
  Pairing pairing = Pairing::kNone;
  int up_row = 0;  ///< In halves: where the up begins in the last piece.
  GateFormula gate;
  std::array<Piece, kMaxPieces> pieces;

  [[nodiscard]] constexpr bool is_gated() const { return pairing != Pairing::kNone; }
  [[nodiscard]] constexpr bool is_plain() const { return count == 1 && !is_gated(); }
  /// Joint rows from a gate to its up.
  [[nodiscard]] constexpr int to_up(int unit) const { return pairing == Pairing::kHalves ? unit : 1; }

  /// `body` of a piece. A lone one is the problem's own, which spares a kernel's start some misses in its
  /// arguments.
  template <class Body>
  constexpr auto visit(const Problem& p, int piece, Body&& body) const {
    if (count == 1) [[likely]]
      return body(p);
    return body(pieces[piece]);
  }

  /// `kUnit` is a power of two.
  template <int kUnit>
  [[nodiscard]] constexpr Spot locate(int joint_row) const {
    if (pairing == Pairing::kHalves) {
      const int row = (joint_row >> 1 & -kUnit) + (joint_row & (kUnit - 1));
      return (joint_row & kUnit) != 0 ? Spot{count - 1, row + up_row} : Spot{0, row};
    }
    const int piece = (joint_row >= first_rows[1] ? 1 : 0) + (joint_row >= first_rows[2] ? 1 : 0);
    return {piece, joint_row - first_rows[piece]};
  }
};

/// How a block of experts runs without sorting, when it has only a few visits.
enum class Visiting : uint8_t {
  kNo,
  kSpreads,  ///< The first multiply: `x` has a row for each token, and `y` one for each visit.
  kMixes,    ///< The second: the reverse, under the router's weights.
};

struct Fusion {
  Joint joint;  ///< But for its first piece, which `joint_of` takes from the Problem at the launch.
  Norm norm;
  Visiting visiting = Visiting::kNo;
  Routing routing;

  [[nodiscard]] int visits_per_output() const { return visiting == Visiting::kMixes ? routing.top_k : 1; }
};

/// A kernel's argument.
inline Joint joint_of(const Problem& p) {
  Joint joint = p.fusion->joint;
  joint.pieces[0] = static_cast<const Piece&>(p);
  return joint;
}

}  // namespace nybble::gpu
