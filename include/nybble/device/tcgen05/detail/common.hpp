#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define NYBBLE_DETAIL_CONSTEXPR __host__ __device__ constexpr
#define NYBBLE_DETAIL_DEVICE __device__ __forceinline__
#else
#define NYBBLE_DETAIL_CONSTEXPR constexpr
#define NYBBLE_DETAIL_DEVICE inline
#endif

namespace nybble::experimental::tcgen05::detail {

template <class T, class... Others>
NYBBLE_DETAIL_CONSTEXPR bool is_one_of(T value, Others... others) {
  return ((value == others) || ...);
}

NYBBLE_DETAIL_CONSTEXPR bool is_power_of_two(int n) { return n > 0 && (n & (n - 1)) == 0; }

/// An instruction's name and qualifiers, as a template argument.
struct Text {
  char chars[96] = {};
  int size = 0;

  NYBBLE_DETAIL_CONSTEXPR Text(const char* text = "") {
    while (*text != '\0') chars[size++] = *text++;
  }

  friend NYBBLE_DETAIL_CONSTEXPR Text operator+(Text left, const Text& right) {
    for (int i = 0; i < right.size; ++i) left.chars[left.size++] = right.chars[i];
    return left;
  }
};

NYBBLE_DETAIL_CONSTEXPR Text decimal(int number) {
  const char digit[] = {static_cast<char>('0' + number % 10), '\0'};
  return number < 10 ? Text(digit) : decimal(number / 10) + digit;
}

/// `names` are in the order of the enumeration.
template <class Enum, class... Names>
NYBBLE_DETAIL_CONSTEXPR Text choose(Enum which, Names... names) {
  const char* const all[] = {names...};
  return all[static_cast<int>(which)];
}

/// Stands for an immediate operand that is left out.
inline constexpr int kAbsent = -1;

}  // namespace nybble::experimental::tcgen05::detail
