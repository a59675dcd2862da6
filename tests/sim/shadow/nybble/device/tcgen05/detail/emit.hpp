#pragma once

// Stands in for the header of the same name under include/, which says what each function does.

#include "nybble/device/tcgen05/detail/common.hpp"
#include "sim/machine.hpp"
#include "sim/tcgen05.hpp"

namespace nybble::experimental::tcgen05::detail {

inline uint32_t to_shared(const void* pointer) {
  return static_cast<uint32_t>(static_cast<const uint8_t*>(pointer) - sim::current->block->shared);
}

inline int warp_index() { return static_cast<int>(sim::current->index / 32); }
inline void sync_block() { sim::current->block->meeting.arrive("the rest of its block"); }

template <Text kName>
void emit() {
  sim::execute(kName.chars);
}

template <Text kName, int kImmediate = kAbsent>
void emit_at(uint32_t address) {
  sim::execute(kName.chars, address, kImmediate);
}

template <Text kName>
void emit_dealloc(uint32_t address, int columns) {
  sim::execute(kName.chars, address, columns);
}

template <Text kName>
void emit_multicast(uint32_t barrier, uint16_t blocks) {
  sim::execute(kName.chars, barrier, blocks);
}

template <Text kName>
void emit_cp(uint32_t to, uint64_t from) {
  sim::execute(kName.chars, to, from);
}

template <Text kName, int kScale, class A, class... Extra>
void emit_mma(uint32_t d, A a, uint64_t b, uint32_t descriptor, bool accumulate, Extra... extra) {
  sim::execute_mma(kName.chars,
                   {d, a, sizeof(A) == 4, b, descriptor, accumulate, {extra...}, kScale != kAbsent});
}

template <Text kName, int kSplit, int kCount>
void emit_ld(uint32_t (&registers)[kCount], uint32_t address) {
  sim::execute_transfer(kName.chars, registers, address, kSplit);
}

template <Text kName, int kSplit, int kCount>
void emit_st(uint32_t address, const uint32_t (&registers)[kCount]) {
  std::array copy = std::to_array(registers);
  sim::execute_transfer(kName.chars, copy, address, kSplit);
}

}  // namespace nybble::experimental::tcgen05::detail
