// Windows' own matchers ignore case and have no sets. This one gives the answers of POSIX's fnmatch.

#include "os/glob.hpp"

#include <optional>
#include <string_view>

namespace nybble::os {
namespace {

/// Takes the first character off `pattern`, or the second if the first is a backslash.
unsigned char take_literal(std::string_view& pattern) {
  if (pattern.size() > 1 && pattern[0] == '\\') pattern.remove_prefix(1);
  const auto literal = static_cast<unsigned char>(pattern[0]);
  pattern.remove_prefix(1);
  return literal;
}

/// Takes `[...]` off `pattern`, and says whether it holds `character`. Nothing if the bracket never closes.
std::optional<bool> take_set(std::string_view& pattern, unsigned char character) {
  std::string_view rest = pattern.substr(1);
  const bool is_negated = rest.starts_with('!') || rest.starts_with('^');
  rest.remove_prefix(is_negated ? 1 : 0);
  bool holds = false;
  while (!rest.empty()) {
    const unsigned char first = take_literal(rest);
    unsigned char last = first;
    if (rest.size() > 1 && rest[0] == '-' && rest[1] != ']') {
      rest.remove_prefix(1);
      last = take_literal(rest);
    }
    holds = holds || (first <= character && character <= last);
    if (rest.starts_with(']')) {
      pattern = rest.substr(1);
      return holds != is_negated;
    }
  }
  return {};
}

/// Takes off `pattern` what stands for one character, and says whether that matches.
bool take_one(std::string_view& pattern, unsigned char character) {
  if (pattern.empty()) return false;
  if (const auto holds = pattern[0] == '[' ? take_set(pattern, character) : std::nullopt) return *holds;
  const bool is_any = pattern[0] == '?';
  return take_literal(pattern) == character || is_any;
}

}  // namespace

bool matches_glob(const std::string& pattern, const std::string& name) {
  std::string_view rest = pattern;
  // After a mismatch, only the last star need take one more character.
  std::optional<std::string_view> after_star;
  size_t star_end = 0;
  for (size_t place = 0; place < name.size();) {
    if (rest.starts_with('*')) {
      after_star = rest = rest.substr(1);
      star_end = place;
    } else if (take_one(rest, static_cast<unsigned char>(name[place]))) {
      ++place;
    } else if (after_star) {
      rest = *after_star;
      place = ++star_end;
    } else {
      return false;
    }
  }
  return rest.find_first_not_of('*') == std::string_view::npos;
}

}  // namespace nybble::os
