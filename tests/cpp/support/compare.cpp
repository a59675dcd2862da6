#include "support/compare.hpp"

namespace nybble::test {

testing::AssertionResult refuses(std::string_view words, const std::function<void()>& action) {
  try {
    action();
  } catch (const ArgumentError& error) {
    if (std::string_view(error.what()).find(words) != std::string_view::npos)
      return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message lacks \"" << words << "\": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace nybble::test
