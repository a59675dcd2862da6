#pragma once

// Every tcgen05 instruction but the multiplies, under its name in PTX. Each is a template, so that a target
// without it refuses a use and not the header.

#include "nybble/device/target.hpp"
#include "nybble/device/tcgen05/detail/emit.hpp"
#include "nybble/device/tcgen05/layouts.hpp"

namespace nybble::experimental::tcgen05 {

/// 32x128b goes to all four quarters of the lanes, and 64x128b to two, paired as named.
enum class CopyShape : std::uint8_t {
  k128x256b,
  k4x256b,
  k128x128b,
  k64x128bWarps02And13,
  k64x128bWarps01And23,
  k32x128b
};

/// Widens each padded run of 16 elements to a byte apiece.
enum class Widen : std::uint8_t { kNone, kFrom6Bits, kFrom4Bits };

/// Whether a register holds one column, or the low halves of two.
enum class Packing : std::uint8_t { kNone, k16Bits };

namespace detail {

/// The host's pass also reads kernels, and must refuse none.
inline constexpr device::Target kTarget = device::compile_target();
inline constexpr bool kIsHost = kTarget.is_host();

/// Puts off a static_assert until the template around it is used.
template <auto kUse, bool kHolds>
inline constexpr bool kOnUse = kIsHost || kHolds;

template <auto kUse>
NYBBLE_DETAIL_CONSTEXPR void check_target() {
  static_assert(
      kOnUse<kUse, kTarget.has(device::Feature::kTcgen05)>,
      "tcgen05: this target has none. Compile for sm_100, sm_103 or sm_110 with the suffix a or f, or "
      "guard the use with compile_target().has(Feature::kTcgen05)");
}

template <int kColumns>
NYBBLE_DETAIL_CONSTEXPR void check_columns() {
  static_assert(is_power_of_two(kColumns) && kColumns >= 32 && kColumns <= 512,
                "tcgen05: an allocation is 32, 64, 128, 256 or 512 columns");
}

template <CtaGroup kGroup>
NYBBLE_DETAIL_CONSTEXPR Text name_of(const char* family) {
  check_target<kGroup>();
  return Text("tcgen05.") + family + ".cta_group::" + decimal(static_cast<int>(kGroup));
}

template <Shape kShape, int kSplit, class T, int kCount>
NYBBLE_DETAIL_CONSTEXPR Text transfer_name(const char* family) {
  constexpr int kLeast = kShape == Shape::k16x256b ? 4 : kShape == Shape::k16x128b ? 2 : 1;
  check_target<kShape>();
  static_assert(sizeof(T) == 4 && std::is_trivially_copyable_v<T>, "tcgen05: ld and st move 32-bit values");
  static_assert(
      is_power_of_two(kCount) && kCount >= kLeast && kCount <= 128,
      "tcgen05: ld and st move a power of two of registers up to 128: at least 2 for 16x128b and 4 for "
      "16x256b");
  static_assert(kShape == Shape::k16x32bx2 ? kSplit >= 0 && kSplit < 512 : kSplit == kAbsent,
                "tcgen05: 16x32bx2, and no other shape, takes the distance in columns between its halves");
  return Text("tcgen05.") + family + ".sync.aligned." +
         choose(kShape, "32x32b", "16x64b", "16x128b", "16x256b", "16x32bx2") + ".x" +
         decimal(kCount / kLeast);
}

}  // namespace detail

/// What descriptors take in place of a pointer to shared memory.
template <class T>
NYBBLE_DETAIL_DEVICE std::uint32_t shared_address(const T* pointer) {
  return detail::to_shared(pointer);
}

// A whole warp calls each of the next three; in a pair, one warp of each block. Allocation does it for you.

/// Waits for room, and writes the address to `slot`, in shared memory. No allocation may be larger than the
/// block's previous one.
template <int kColumns, CtaGroup kGroup = CtaGroup::kOne>
NYBBLE_DETAIL_DEVICE void alloc(TensorAddress* slot) {
  detail::check_columns<kColumns>();
  detail::emit_at<detail::name_of<kGroup>("alloc") + ".sync.aligned.shared::cta.b32", kColumns>(
      shared_address(slot));
}

template <int kColumns, CtaGroup kGroup = CtaGroup::kOne>
NYBBLE_DETAIL_DEVICE void dealloc(TensorAddress address) {
  detail::check_columns<kColumns>();
  detail::emit_dealloc<detail::name_of<kGroup>("dealloc") + ".sync.aligned.b32">(address.bits, kColumns);
}

/// Promises that the block will allocate no more.
template <CtaGroup kGroup = CtaGroup::kOne>
NYBBLE_DETAIL_DEVICE void relinquish_alloc_permit() {
  detail::emit<detail::name_of<kGroup>("relinquish_alloc_permit") + ".sync.aligned">();
}

// One thread calls each of the next five.

/// Arrives once on an mbarrier when every mma, cp and shift that this thread has issued is done.
template <CtaGroup kGroup = CtaGroup::kOne>
NYBBLE_DETAIL_DEVICE void commit(std::uint64_t* barrier) {
  detail::emit_at<detail::name_of<kGroup>("commit") + ".mbarrier::arrive::one.shared::cluster.b64">(
      shared_address(barrier));
}

/// The same, on that barrier in each block whose rank in the cluster is a set bit of `blocks`.
template <CtaGroup kGroup = CtaGroup::kOne>
NYBBLE_DETAIL_DEVICE void commit(std::uint64_t* barrier, std::uint16_t blocks) {
  constexpr detail::Text kName =
      detail::name_of<kGroup>("commit") + ".mbarrier::arrive::one.shared::cluster.multicast::cluster.b64";
  detail::emit_multicast<kName>(shared_address(barrier), blocks);
}

template <CopyShape kShape, CtaGroup kGroup = CtaGroup::kOne, Widen kWiden = Widen::kNone>
NYBBLE_DETAIL_DEVICE void cp(TensorAddress to, SharedDescriptor from) {
  constexpr detail::Text kName =
      detail::name_of<kGroup>("cp") +
      detail::choose(kShape, ".128x256b", ".4x256b", ".128x128b", ".64x128b.warpx2::02_13",
                     ".64x128b.warpx2::01_23", ".32x128b.warpx4") +
      detail::choose(kWiden, "", ".b8x16.b6x16_p32", ".b8x16.b4x16_p64");
  detail::emit_cp<kName>(to.bits, from.bits);
}

/// A whole ScaleTile, from the shared address `from`.
template <Mma kMma, int kRows, int kK>
NYBBLE_DETAIL_DEVICE void cp(ScaleTile<kMma, kRows, kK> tile, TensorAddress to, std::uint32_t from) {
  for (int atom = 0; atom < tile.kAtoms; ++atom) {
    cp<CopyShape::k32x128b, kMma.group>(to.plus_columns(4 * atom), tile.descriptor(from, atom));
  }
}

/// Moves eight columns down by one lane. The address's lane is a multiple of 32.
template <CtaGroup kGroup = CtaGroup::kOne>
NYBBLE_DETAIL_DEVICE void shift_down(TensorAddress address) {
  static_assert(detail::kOnUse<kGroup, detail::kTarget.suffix == device::Suffix::kArchitecture>,
                "tcgen05: shift needs a target with the suffix a");
  detail::emit_at<detail::name_of<kGroup>("shift") + ".down">(address.bits);
}

// A whole warp calls each of the next four, with one address. Warp w reaches lanes 32 * (w % 4) and the
// next 31.

/// The registers may be used at once. Their source may be overwritten only after wait_ld().
template <Shape kShape = Shape::k32x32b, Packing kPacking = Packing::kNone, int kSplit = detail::kAbsent,
          class T, int kCount>
NYBBLE_DETAIL_DEVICE void ld(T (&registers)[kCount], TensorAddress from) {
  constexpr detail::Text kName = detail::transfer_name<kShape, kSplit, T, kCount>("ld") +
                                 detail::choose(kPacking, ".b32", ".pack::16b.b32");
  std::uint32_t words[kCount];
  detail::emit_ld<kName, kSplit>(words, from.bits);
  for (int i = 0; i < kCount; ++i) registers[i] = __builtin_bit_cast(T, words[i]);
}

template <Shape kShape = Shape::k32x32b, Packing kPacking = Packing::kNone, int kSplit = detail::kAbsent,
          class T, int kCount>
NYBBLE_DETAIL_DEVICE void st(TensorAddress to, const T (&registers)[kCount]) {
  constexpr detail::Text kName = detail::transfer_name<kShape, kSplit, T, kCount>("st") +
                                 detail::choose(kPacking, ".b32", ".unpack::16b.b32");
  std::uint32_t words[kCount];
  for (int i = 0; i < kCount; ++i) words[i] = __builtin_bit_cast(std::uint32_t, registers[i]);
  detail::emit_st<kName, kSplit>(to.bits, words);
}

template <int kUse = 0>
NYBBLE_DETAIL_DEVICE void wait_ld() {
  detail::check_target<kUse>();
  detail::emit<"tcgen05.wait::ld.sync.aligned">();
}

template <int kUse = 0>
NYBBLE_DETAIL_DEVICE void wait_st() {
  detail::check_target<kUse>();
  detail::emit<"tcgen05.wait::st.sync.aligned">();
}

// Tensor memory passes between threads in four steps: the first finishes its work and fences before a
// barrier, and the second waits at the barrier and fences after it. commit() does the first thread's part.

template <int kUse = 0>
NYBBLE_DETAIL_DEVICE void fence_before_thread_sync() {
  detail::check_target<kUse>();
  detail::emit<"tcgen05.fence::before_thread_sync">();
}

template <int kUse = 0>
NYBBLE_DETAIL_DEVICE void fence_after_thread_sync() {
  detail::check_target<kUse>();
  detail::emit<"tcgen05.fence::after_thread_sync">();
}

/// Shows this thread's ordinary stores to shared memory to mma and cp. It goes before the barrier that the
/// issuing thread waits at. Bulk copies need none.
template <int kUse = 0>
NYBBLE_DETAIL_DEVICE void fence_shared_stores() {
  detail::check_target<kUse>();
  detail::emit<"fence.proxy.async.shared::cta">();
}

}  // namespace nybble::experimental::tcgen05
