#pragma once

// One batch of a multiply's tokens. Their activations are laid out for their multipliers once, then threads
// share out the products of a segment of tokens and a strip of weight rows. Segments depend on the shapes
// alone, and one thread sums over all of K in order, so the thread count changes no bit.
//
// Each token goes to the multiplier that is faster for its own values, so no token affects another's bits.

#include <atomic>
#include <vector>

#include "cpu/instruction_sets.hpp"

namespace nybble::cpu {

/// Sums leave out the global scales, so they can overflow where the result would not. Below this magnitude,
/// an activation does that only if it has a global scale of its own.
inline constexpr float kHugeActivation = 0x1p64F;

/// Adjacent tokens that use one matrix.
struct Segment {
  int64_t matrix;
  int64_t first;
  int64_t tokens;
};

/// Those that a problem may use. The set's float32 multiplier gets the tokens that `narrow` does not take.
struct Multipliers {
  const InstructionSet& set;
  const Multiplier* narrow = nullptr;
  bool narrow_at_any_cost = false;
};

class Batch {
 public:
  /// The segments are adjacent.
  Batch(const Linear& problem, std::span<const Segment> segments, const Multipliers& multipliers,
        const Call& call);

  void run();

  /// Whether one of this token's sums may have overflowed before its scales were applied.
  [[nodiscard]] bool may_overflow(int64_t token) const { return overflows_[token - first_]; }
  /// Whether two multipliers each decode the weights, for too few tokens to hide that.
  [[nodiscard]] bool splits_few_tokens() const;
  /// The set, and the multipliers that have tokens: "avx2/fixed_point+float32".
  [[nodiscard]] std::string kernel_name() const;

 private:
  /// The tokens of one segment that one multiplier takes. They are adjacent in `order_`.
  struct Part {
    const Multiplier* multiplier;
    int64_t first_slot;
    int tokens;
    int peers;            ///< In its segment.
    int64_t token_bytes;  ///< Of one token in one chunk.
    int64_t x_offset;     ///< Of its activations, [chunk][token].
    int64_t sums_offset;  ///< Within a strip's.
  };

  void deal_tokens(const Multipliers& multipliers);
  [[nodiscard]] std::span<const Part> parts_of(int64_t segment) const { return {&parts_[2 * segment], 2}; }
  [[nodiscard]] const uint8_t* activations_of(int64_t token) const;
  [[nodiscard]] int64_t slab_chunks(int64_t segment) const;
  void lay_out(int64_t slot);
  void multiply(int64_t segment, int64_t first_row, int64_t end_row, void* memory);
  void finish(int64_t segment, int64_t first_row, float* strip_sums);

  const Linear& p_;
  const QuantizedView& q_;
  std::span<const Segment> segments_;
  const InstructionSet& set_;
  const Call& call_;
  int64_t first_;
  int64_t tokens_;
  int64_t chunks_;
  std::vector<int64_t> order_;  ///< The token in each slot.
  std::vector<Part> parts_;     ///< For each segment, the narrow multiplier's and then the other's.
  int64_t x_bytes_ = 0;
  int64_t strip_sums_ = 0;  ///< Room for the sums of one strip.
  uint8_t* x_ = nullptr;
  std::vector<std::atomic<bool>> overflows_;
};

}  // namespace nybble::cpu
