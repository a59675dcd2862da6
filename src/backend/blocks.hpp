#pragma once

// What ops/ asks of a back end for the steps around a multiply. Each step exists by itself, so any block can
// be put together from them. A back end may also do several at once. Arguments are as in backend.hpp, and no
// output overlaps an input.

#include <span>

#include "backend/backend.hpp"
#include "formats/gates.hpp"

namespace nybble {

constexpr float value_at(const Rows& rows, int64_t row, int64_t col) {
  return load_float(rows.data, rows.dtype, row * rows.stride + col);
}

/// RmsNorm, if it has a weight.
struct Norm {
  Rows weight;
  float epsilon = 0;

  [[nodiscard]] constexpr bool exists() const { return weight.data != nullptr; }
};

/// to[i] = norm(from[sources[i]] + residual[i]), for rows of one type.
struct Preparing {
  Rows from;
  Rows to;
  int64_t tokens = 0;
  int64_t cols = 0;
  const int32_t* sources = nullptr;  ///< Null stands for 0, 1, 2...
  Norm norm;
  Rows residual;  ///< Optional, and only with a norm...
  Rows sum;       ///< ...in which case this gets what was normalized.
};

/// y = gate(sums) + residual, where the last two are optional.
struct Finishing {
  Rows sums;  ///< float32
  int64_t tokens = 0;
  int64_t outputs = 0;
  Pairing pairing = Pairing::kNone;
  GateFormula gate;
  bool squares = false;
  Rows residual;
  Rows y;

  /// An output before the residual is added. `row` is its token's sums.
  [[nodiscard]] constexpr float gated(const float* row, int64_t col) const {
    if (pairing == Pairing::kHalves) return gate.apply(row[col], row[outputs + col]);
    if (pairing == Pairing::kNeighbours) return gate.apply(row[2 * col], row[2 * col + 1]);
    return squares ? squared_relu(row[col]) : row[col];
  }
};

/// A router's choices. Visit `token * top_k + i` is that token's visit to its i-th expert.
struct Routing {
  const void* chosen = nullptr;  ///< For each visit, as are the weights.
  bool is_64_bit = false;
  Rows weights;
  int64_t tokens = 0;
  int top_k = 1;
  int experts = 0;

  [[nodiscard]] constexpr int64_t visits() const { return tokens * top_k; }

  /// `experts` if the index names none.
  [[nodiscard]] constexpr int expert_of(int64_t visit) const {
    const int64_t index =
        is_64_bit ? static_cast<const int64_t*>(chosen)[visit] : static_cast<const int32_t*>(chosen)[visit];
    return index >= 0 && index < experts ? static_cast<int>(index) : experts;
  }

  [[nodiscard]] constexpr float weight_of(int64_t visit) const { return value_at(weights, 0, visit); }
};

/// The visits in the order of their experts, and last those that have none.
struct SortedVisits {
  int32_t* offsets = nullptr;  ///< For each expert, as grouped_linear takes them.
  int32_t* sources = nullptr;  ///< The token of each sorted visit.
  int32_t* places = nullptr;   ///< Where each visit went, or -1 if it has no expert.
};

/// y[token] = the sum, in order, of each of its visits' weight times rows[place].
struct Mixing {
  Routing routing;
  const int32_t* places = nullptr;
  Rows rows;
  int64_t cols = 0;
  Rows y;
};

struct PackedLayer {
  PackedView w;
  const void* bias = nullptr;
  DType bias_dtype = DType::kFloat32;
};

/// A Preparing, a Linear for each layer, side by side, and a Finishing.
struct FusedLinear {
  std::span<const PackedLayer> layers;
  int64_t tokens = 0;
  Rows x;
  const int32_t* sources = nullptr;
  Norm norm;
  Groups groups;
  std::optional<Gate> gate;
  Rows residual;
  Rows y;
  Activations activations = Activations::kExact;
};

/// See expert_block.
struct ExpertBlock {
  PackedLayer up;
  Gate gate = Gate::kSilu;
  PackedLayer down;
  Routing routing;
  Rows x;
  Rows y;
  Activations activations = Activations::kExact;
};

class Blocks {
 public:
  virtual ~Blocks() = default;

  virtual void prepare(const Preparing& step, const Call& call) const = 0;
  virtual void finish(const Finishing& step, const Call& call) const = 0;
  virtual void sort(const Routing& routing, const SortedVisits& sorted, const Call& call) const = 0;
  virtual void mix(const Mixing& step, const Call& call) const = 0;

  // Each of these does all that it is given and returns true, or does nothing, if single steps are as good.

  [[nodiscard]] virtual bool try_fused(const FusedLinear& /*problem*/, const Call& /*call*/) const {
    return false;
  }
  [[nodiscard]] virtual bool try_unsorted(const ExpertBlock& /*block*/, const Call& /*call*/) const {
    return false;
  }
};

}  // namespace nybble
