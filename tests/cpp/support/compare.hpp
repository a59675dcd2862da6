#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "checks/difference.hpp"
#include "support/data.hpp"

namespace nybble::test {

inline testing::AssertionResult as_assertion(const Fault& fault) {
  return fault ? testing::AssertionFailure() << *fault : testing::AssertionSuccess();
}

template <class Either>
testing::AssertionResult same(const Either& found, const Either& wanted, Match match = Match::kBits) {
  return as_assertion(difference(found, wanted, match));
}

/// That `action` throws ArgumentError, with `words` in its message.
testing::AssertionResult refuses(std::string_view words, const std::function<void()>& action);

}  // namespace nybble::test

#define EXPECT_REFUSED(words, ...) EXPECT_TRUE(::nybble::test::refuses(words, [&] { (void)(__VA_ARGS__); }))
