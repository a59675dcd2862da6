#pragma once

#include <cstddef>
#include <cstdint>

namespace nybble {

using std::int32_t;
using std::int64_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

template <class A, class B>
constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
constexpr auto round_up(A a, B multiple) {
  return ceil_div(a, multiple) * multiple;
}

// By value, unlike std::min and std::max, so that device code can pass constants.
template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace nybble
