#pragma once

// The multiplies. One thread issues each, for its block or its pair, and learns of its end through commit().
// `a` is a SharedDescriptor or a TensorAddress. Without `accumulate`, D is overwritten.

#include <utility>

#include "nybble/device/tcgen05/instructions.hpp"

namespace nybble::experimental::tcgen05 {

template <class T>
concept LeftOperand = std::is_same_v<T, SharedDescriptor> || std::is_same_v<T, TensorAddress>;

/// A set bit leaves that lane of D as it was.
template <CtaGroup kGroup = CtaGroup::kOne>
struct DisabledLanes {
  std::uint32_t words[4 * static_cast<int>(kGroup)];
};

namespace detail {

/// The first two targets with tcgen05. They alone have kI8, and CUDA 12.8 knows no others.
inline constexpr bool kIsFirstTarget = kTarget.is_exactly(device::sm(100, device::Suffix::kArchitecture)) ||
                                       kTarget.is_exactly(device::sm(110, device::Suffix::kArchitecture));

template <Mma kMma>
NYBBLE_DETAIL_CONSTEXPR Text mma_name() {
  constexpr Mma kOwn = kMma;
  Text name = name_of<kOwn.group>(kOwn.weight_stationary ? "mma.ws" : "mma") +
              ".kind::" + choose(kOwn.kind, "f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4");
  if constexpr (kOwn.block > 0) {
    // Two spellings of one thing: CUDA 12.8 has only the first, and family targets only the second.
    name = name + ".block_scale" +
           (kIsFirstTarget ? ".scale_vec::" + decimal(kOwn.k() / kOwn.block) + "X"
                           : ".block" + decimal(kOwn.block));
  }
  if (kOwn.collector == Collector::kNone) return name;
  return name + ".collector::" + (kOwn.weight_stationary ? "b" + decimal(kOwn.collector_buffer) : "a") +
         choose(kOwn.collector, "", "::fill", "::use", "::lastuse", "::discard");
}

template <Mma kMma, class A, class... Extra>
NYBBLE_DETAIL_DEVICE void multiply(TensorAddress d, A a, SharedDescriptor b, std::uint32_t descriptor,
                                   bool accumulate, Extra... extra) {
  static_assert(!kMma.sparse, "tcgen05: mma.sp has no wrapper");
  static_assert(!kMma.transpose_a || std::is_same_v<A, SharedDescriptor>,
                "tcgen05: an A in tensor memory cannot be transposed");
  static_assert(kIsHost || kMma.kind != Kind::kI8 || kIsFirstTarget, "tcgen05: kI8 needs sm_100a or sm_110a");
  static_assert(kIsHost || kMma.halve_d == 0 || kTarget.number / 10 == 10,
                "tcgen05: halve_d needs sm_100 or sm_103");
  emit_mma<mma_name<kMma>(), kMma.halve_d <= 0 ? kAbsent : kMma.halve_d>(d.bits, a.bits, b.bits, descriptor,
                                                                         accumulate, extra...);
}

}  // namespace detail

template <Mma kMma, LeftOperand A>
NYBBLE_DETAIL_DEVICE void mma(TensorAddress d, A a, SharedDescriptor b, bool accumulate) {
  static_assert(!kMma.is_block_scaled(), "tcgen05: a block-scaled multiply takes the Scales of a and of b");
  detail::multiply<kMma>(d, a, b, instruction_descriptor<kMma>(), accumulate);
}

template <Mma kMma, LeftOperand A>
NYBBLE_DETAIL_DEVICE void mma(TensorAddress d, A a, SharedDescriptor b, Scales a_scales, Scales b_scales,
                              bool accumulate) {
  static_assert(kMma.is_block_scaled(), "tcgen05: only a block-scaled multiply takes Scales");
  detail::multiply<kMma>(d, a, b, instruction_descriptor<kMma>(a_scales.byte, b_scales.byte), accumulate,
                         a_scales.address.bits, b_scales.address.bits);
}

template <Mma kMma, LeftOperand A>
NYBBLE_DETAIL_DEVICE void mma(TensorAddress d, A a, SharedDescriptor b, bool accumulate,
                              DisabledLanes<kMma.group> lanes) {
  static_assert(!kMma.is_block_scaled() && !kMma.weight_stationary,
                "tcgen05: a block-scaled or weight-stationary multiply cannot disable lanes");
  [&]<int... kWord>(std::integer_sequence<int, kWord...>) {
    detail::multiply<kMma>(d, a, b, instruction_descriptor<kMma>(), accumulate, lanes.words[kWord]...);
  }(std::make_integer_sequence<int, 4 * static_cast<int>(kMma.group)>());
}

template <Mma kMma, LeftOperand A>
NYBBLE_DETAIL_DEVICE void mma(TensorAddress d, A a, SharedDescriptor b, bool accumulate,
                              ZeroColumns columns) {
  static_assert(kMma.weight_stationary, "tcgen05: only a weight-stationary multiply takes ZeroColumns");
  detail::multiply<kMma>(d, a, b, instruction_descriptor<kMma>(), accumulate,
                         zero_column_descriptor(columns));
}

}  // namespace nybble::experimental::tcgen05
