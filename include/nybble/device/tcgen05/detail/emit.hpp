#pragma once

// All of the inline assembly: a function for each list of operands, which takes the instruction's name and
// raw bits. It decides nothing, so that the simulator can replace this file alone.

#include <utility>

#include "nybble/device/tcgen05/detail/common.hpp"

// Only nvcc's device pass knows the constraint "C", which pastes a constant array into the assembly.
#if defined(__CUDA_ARCH__) && defined(__NVCC__)
#define NYBBLE_DETAIL_ASM(...) asm volatile(__VA_ARGS__ : "memory")
#elif defined(__CUDACC__) && !defined(__CUDA_ARCH__)
#define NYBBLE_DETAIL_ASM(...) __builtin_trap()
#else
#define NYBBLE_DETAIL_ASM(...) static_assert(kName.size < 0, "tcgen05: the instructions need nvcc")
#endif

namespace nybble::experimental::tcgen05::detail {

template <Text kText, class = std::make_integer_sequence<int, kText.size>>
struct Paste;

template <Text kText, int... kIndex>
struct Paste<kText, std::integer_sequence<int, kIndex...>> {
  static constexpr char kChars[] = {kText.chars[kIndex]..., '\0'};
};

template <int kValue>
using Immediate = Paste<kValue == kAbsent ? Text() : ", " + decimal(kValue)>;

#ifdef __CUDACC__
NYBBLE_DETAIL_DEVICE std::uint32_t to_shared(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

NYBBLE_DETAIL_DEVICE int warp_index() {
  return static_cast<int>((threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x) / 32;
}

NYBBLE_DETAIL_DEVICE void sync_block() { __syncthreads(); }
#else
std::uint32_t to_shared(const void* pointer);
int warp_index();
void sync_block();
#endif

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"  // Only the device pass reads the operands.

template <Text kName>
NYBBLE_DETAIL_DEVICE void emit() {
  NYBBLE_DETAIL_ASM("%0;" : : "C"(Paste<kName>::kChars));
}

template <Text kName, int kImmediate = kAbsent>
NYBBLE_DETAIL_DEVICE void emit_at(std::uint32_t address) {
  NYBBLE_DETAIL_ASM("%1 [%0]%2;" : : "r"(address), "C"(Paste<kName>::kChars),
                    "C"(Immediate<kImmediate>::kChars));
}

template <Text kName>
NYBBLE_DETAIL_DEVICE void emit_dealloc(std::uint32_t address, int columns) {
  NYBBLE_DETAIL_ASM("%2 %0, %1;" : : "r"(address), "r"(columns), "C"(Paste<kName>::kChars));
}

template <Text kName>
NYBBLE_DETAIL_DEVICE void emit_multicast(std::uint32_t barrier, std::uint16_t blocks) {
  NYBBLE_DETAIL_ASM("%2 [%0], %1;" : : "r"(barrier), "h"(blocks), "C"(Paste<kName>::kChars));
}

template <Text kName>
NYBBLE_DETAIL_DEVICE void emit_cp(std::uint32_t to, std::uint64_t from) {
  NYBBLE_DETAIL_ASM("%2 [%0], %1;" : : "r"(to), "l"(from), "C"(Paste<kName>::kChars));
}

// `tail` is what follows the instruction descriptor. The operands in it start at %7.
#define NYBBLE_DETAIL_MMA_WITH(a_text, a_constraint, tail, ...)                               \
  NYBBLE_DETAIL_ASM("{.reg .pred p; setp.ne.b32 p, %4, 0; %5 [%0], " a_text ", %2, %3, " tail \
                    "%6;}" : : "r"(d),                                                        \
                    a_constraint(a), "l"(b), "r"(descriptor), "r"(accumulate ? 1 : 0),        \
                    "C"(Paste<kName>::kChars), "C"(Immediate<kScale>::kChars)__VA_OPT__(, ) __VA_ARGS__)
#define NYBBLE_DETAIL_MMA(...)                        \
  if constexpr (sizeof(A) == 8) {                     \
    NYBBLE_DETAIL_MMA_WITH("%1", "l", __VA_ARGS__);   \
  } else {                                            \
    NYBBLE_DETAIL_MMA_WITH("[%1]", "r", __VA_ARGS__); \
  }

/// `a` is a 64-bit descriptor or a 32-bit address. `extra` is nothing, a mask of zero columns, the addresses
/// of two sets of scales, or four or eight words of disabled lanes.
template <Text kName, int kScale, class A, class... Extra>
NYBBLE_DETAIL_DEVICE void emit_mma(std::uint32_t d, A a, std::uint64_t b, std::uint32_t descriptor,
                                   bool accumulate, Extra... extra) {
  [[maybe_unused]] const std::common_type_t<std::uint32_t, Extra...> r[] = {extra..., 0};
  if constexpr (sizeof...(Extra) == 0) {
    NYBBLE_DETAIL_MMA("p")
  } else if constexpr (sizeof...(Extra) == 1) {
    NYBBLE_DETAIL_MMA("p, %7", "l"(r[0]))
  } else if constexpr (sizeof...(Extra) == 2) {
    NYBBLE_DETAIL_MMA("[%7], [%8], p", "r"(r[0]), "r"(r[1]))
  } else if constexpr (sizeof...(Extra) == 4) {
    NYBBLE_DETAIL_MMA("{%7, %8, %9, %10}, p", "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]))
  } else {
    NYBBLE_DETAIL_MMA("{%7, %8, %9, %10, %11, %12, %13, %14}, p", "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]),
                      "r"(r[4]), "r"(r[5]), "r"(r[6]), "r"(r[7]))
  }
}

// Operand numbers are not replaced in pasted text, so each length of register list is spelled out.
#define NYBBLE_DETAIL_LIST_1 "%0"
#define NYBBLE_DETAIL_LIST_2 NYBBLE_DETAIL_LIST_1 ",%1"
#define NYBBLE_DETAIL_LIST_4 NYBBLE_DETAIL_LIST_2 ",%2,%3"
#define NYBBLE_DETAIL_LIST_8 NYBBLE_DETAIL_LIST_4 ",%4,%5,%6,%7"
#define NYBBLE_DETAIL_LIST_16 NYBBLE_DETAIL_LIST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NYBBLE_DETAIL_LIST_32 \
  NYBBLE_DETAIL_LIST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NYBBLE_DETAIL_LIST_64                                        \
  NYBBLE_DETAIL_LIST_32                                              \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define NYBBLE_DETAIL_LIST_128                                                   \
  NYBBLE_DETAIL_LIST_64                                                          \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"             \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"             \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

#define NYBBLE_DETAIL_BIND_1(c, i) c(r[i])
#define NYBBLE_DETAIL_BIND_2(c, i) NYBBLE_DETAIL_BIND_1(c, i), NYBBLE_DETAIL_BIND_1(c, (i) + 1)
#define NYBBLE_DETAIL_BIND_4(c, i) NYBBLE_DETAIL_BIND_2(c, i), NYBBLE_DETAIL_BIND_2(c, (i) + 2)
#define NYBBLE_DETAIL_BIND_8(c, i) NYBBLE_DETAIL_BIND_4(c, i), NYBBLE_DETAIL_BIND_4(c, (i) + 4)
#define NYBBLE_DETAIL_BIND_16(c, i) NYBBLE_DETAIL_BIND_8(c, i), NYBBLE_DETAIL_BIND_8(c, (i) + 8)
#define NYBBLE_DETAIL_BIND_32(c, i) NYBBLE_DETAIL_BIND_16(c, i), NYBBLE_DETAIL_BIND_16(c, (i) + 16)
#define NYBBLE_DETAIL_BIND_64(c, i) NYBBLE_DETAIL_BIND_32(c, i), NYBBLE_DETAIL_BIND_32(c, (i) + 32)
#define NYBBLE_DETAIL_BIND_128(c, i) NYBBLE_DETAIL_BIND_64(c, i), NYBBLE_DETAIL_BIND_64(c, (i) + 64)

#define NYBBLE_DETAIL_TRANSFERS(n, address_text, name_text, split_text)                         \
  template <Text kName, int kSplit>                                                             \
  NYBBLE_DETAIL_DEVICE void emit_ld(std::uint32_t (&r)[n], std::uint32_t address) {             \
    NYBBLE_DETAIL_ASM(name_text " {" NYBBLE_DETAIL_LIST_##n                                     \
                      "}, [" address_text "]" split_text                                        \
                      ";" : NYBBLE_DETAIL_BIND_##n("=r", 0) : "r"(address),                     \
                      "C"(Paste<kName>::kChars), "C"(Immediate<kSplit>::kChars));               \
  }                                                                                             \
  template <Text kName, int kSplit>                                                             \
  NYBBLE_DETAIL_DEVICE void emit_st(std::uint32_t address, const std::uint32_t (&r)[n]) {       \
    NYBBLE_DETAIL_ASM(name_text " [" address_text "]" split_text ", {" NYBBLE_DETAIL_LIST_##n   \
                      "};" : : NYBBLE_DETAIL_BIND_##n("r", 0),                                  \
                      "r"(address), "C"(Paste<kName>::kChars), "C"(Immediate<kSplit>::kChars)); \
  }

NYBBLE_DETAIL_TRANSFERS(1, "%1", "%2", "%3")
NYBBLE_DETAIL_TRANSFERS(2, "%2", "%3", "%4")
NYBBLE_DETAIL_TRANSFERS(4, "%4", "%5", "%6")
NYBBLE_DETAIL_TRANSFERS(8, "%8", "%9", "%10")
NYBBLE_DETAIL_TRANSFERS(16, "%16", "%17", "%18")
NYBBLE_DETAIL_TRANSFERS(32, "%32", "%33", "%34")
NYBBLE_DETAIL_TRANSFERS(64, "%64", "%65", "%66")
NYBBLE_DETAIL_TRANSFERS(128, "%128", "%129", "%130")

#pragma GCC diagnostic pop

}  // namespace nybble::experimental::tcgen05::detail
