#pragma once

#include "nybble/device/tcgen05/instructions.hpp"

namespace nybble::experimental::tcgen05 {

/// The smallest allocation that holds `columns`.
NYBBLE_DETAIL_CONSTEXPR int allocation_for(int columns) {
  return columns <= 32 ? 32 : 2 * allocation_for((columns + 1) / 2);
}

/// A block's one allocation of tensor memory, for the length of a scope.
///
/// Every thread of the block constructs it, and reaches the end of its scope; for a pair, every thread of the
/// cluster. Both ends are barriers, with the fences that hand tensor memory over. All work on the columns
/// must have finished by the end.
template <int kColumns, CtaGroup kGroup = CtaGroup::kOne>
class Allocation {
 public:
  /// `slot` is in shared memory.
  NYBBLE_DETAIL_DEVICE explicit Allocation(TensorAddress* slot) {
    if constexpr (kGroup == CtaGroup::kTwo) meet();  // The peer must have started.
    if (detail::warp_index() == 0) {
      alloc<kColumns, kGroup>(slot);
      relinquish_alloc_permit<kGroup>();
    }
    meet();
    address_ = *slot;
  }

  NYBBLE_DETAIL_DEVICE ~Allocation() {
    meet();
    if (detail::warp_index() == 0) dealloc<kColumns, kGroup>(address_);
  }

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;

  /// Lane 0 of the first column.
  [[nodiscard]] NYBBLE_DETAIL_DEVICE TensorAddress address() const { return address_; }

  /// The first column, in the first of the 32 lanes that this warp may load and store.
  [[nodiscard]] NYBBLE_DETAIL_DEVICE TensorAddress warp_address() const {
    return address_.plus_lanes(detail::warp_index() % 4 * 32);
  }

 private:
  static NYBBLE_DETAIL_DEVICE void meet() {
    fence_before_thread_sync<kColumns>();
    if constexpr (kGroup == CtaGroup::kOne) {
      detail::sync_block();
    } else {
      detail::emit<"barrier.cluster.arrive">();
      detail::emit<"barrier.cluster.wait">();
    }
    fence_after_thread_sync<kColumns>();
  }

  TensorAddress address_;
};

}  // namespace nybble::experimental::tcgen05
