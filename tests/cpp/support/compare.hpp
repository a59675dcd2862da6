#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string_view>

#include "nybble/quantized.hpp"

namespace nybble::test {

enum class Match : std::uint8_t {
  kBytes,
  kBits,    ///< All NaNs are alike.
  kValues,  ///< So are both zeros.
};

/// Of contiguous tensors on any device. Shapes may differ; a failure gives the first wrong index.
testing::AssertionResult same(const Tensor& found, const Tensor& wanted, Match match = Match::kBits);
testing::AssertionResult same(const QuantizedTensor& found, const QuantizedTensor& wanted,
                              Match match = Match::kBits);

/// That `action` throws ArgumentError, with `words` in its message.
testing::AssertionResult refuses(std::string_view words, const std::function<void()>& action);

}  // namespace nybble::test

#define EXPECT_REFUSED(words, ...) EXPECT_TRUE(::nybble::test::refuses(words, [&] { (void)(__VA_ARGS__); }))
